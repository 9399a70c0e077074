"""Which commit and which files of a hub model are used, when the cache has some of them."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import trimtab
from tests.runs_support import summary
from trimtab.models.files import locate_model

OLD, NEW = "ab" * 20, "cd" * 20


class Hub:
    """Stands in for the two calls that reach the hub."""

    def __init__(self):
        self.repositories, self.answers, self.downloads = {}, True, []

    def cache(self, name, commit, source, *patterns):
        repository = Path("cache", f"models--{name.replace('/', '--')}").absolute()
        (folder := repository / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
        for path in (path for pattern in patterns for path in Path(source).glob(pattern)):
            shutil.copy(path, folder)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)
        return folder

    def model_info(self, name, *, revision, timeout):
        if not self.answers:
            raise TimeoutError
        commit, source = self.repositories[name]
        files = [SimpleNamespace(rfilename=path.name) for path in Path(source).iterdir()]
        return SimpleNamespace(sha=commit if revision == "main" else revision, siblings=files)

    def snapshot_download(self, name, *, allow_patterns, **_):
        self.downloads.append(name)
        return self.cache(name, *self.repositories[name], *allow_patterns)


@pytest.fixture
def hub(monkeypatch, tiny):
    hub = Hub()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("cache").absolute()))
    monkeypatch.setattr("huggingface_hub.model_info", hub.model_info)
    monkeypatch.setattr("huggingface_hub.snapshot_download", hub.snapshot_download)
    hub.repositories["some/base"] = OLD, tiny()
    hub.cache("some/base", OLD, tiny(), "*")
    return hub


@pytest.mark.slow
def test_a_new_run_takes_the_present_commit_and_a_begun_or_pinned_one_keeps_its_own(hub, tiny, recipe):
    trimtab.train(recipe(model="some/base", run={"steps": 1}))
    assert (summary()["revision"], hub.downloads) == (OLD, [])
    hub.repositories["some/base"] = NEW, tiny()
    hub.answers = False
    assert locate_model("some/base", None, refresh=True).commit == OLD
    hub.answers = True
    assert locate_model("some/base", OLD, refresh=True).commit == OLD
    trimtab.train(recipe(model="some/base", run={"steps": 1, "dir": "new"}))
    trimtab.train(recipe(model="some/base", run={"steps": 2}))
    assert (summary("new")["revision"], summary()["revision"], summary()["steps"]) == (NEW, OLD, 2)


def test_an_adapter_that_peft_has_cached_gets_its_own_tokenizer(hub, tiny, caplog):
    Path("adapter").mkdir()
    config = {"peft_type": "LORA", "base_model_name_or_path": "some/base"}
    Path("adapter/adapter_config.json").write_text(json.dumps(config))
    Path("adapter/adapter_model.safetensors").touch()
    shutil.copy(tiny() / "tokenizer.json", "adapter")
    hub.repositories["some/adapter"] = OLD, "adapter"
    folder = hub.cache("some/adapter", OLD, "adapter", "adapter_*")
    hub.answers = False
    assert locate_model("some/adapter", None, refresh=True).tokenizer_folder != folder
    assert "its base's is used" in caplog.text
    hub.answers = True
    assert locate_model("some/adapter", None, refresh=True).tokenizer_folder == folder
    locate_model("some/adapter", None, refresh=True)
    assert hub.downloads == ["some/adapter"]
