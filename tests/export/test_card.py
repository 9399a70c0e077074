"""The model card's metadata, as huggingface_hub reads it."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from tests.export.saved_run_support import export, make_run
from tests.runs_support import snapshot
from trimtab.export import trained_model
from trimtab.models.files import ModelFiles

HUB_DATA = {
    "train": [
        {"path": "owner/sums:train[:100]"},
        {"path": "/home/someone/private.csv"},
        {"path": "demo:train"},
        {"path": "C:/someone/rows"},
    ],
    "eval": [{"path": "owner/sums", "subset": "main"}],
}


@pytest.fixture
def run_from_hub(tiny, monkeypatch):
    """Make a scored run whose base model is owner/base, with the given card."""

    def make(card, **recipe):
        base = Path(shutil.copytree(tiny(), "base")).absolute()
        (base / "README.md").write_bytes(card)
        summary = {"revision": "abc123", "fingerprints": {}}
        make_run(base, summary=summary, recipe={"model": "owner/base", "data": HUB_DATA} | recipe)
        lines = [
            {"step": step, "score": score, "metric": "reward", "count": 40} for step, score in ((0, 0.25), (2, 0.75))
        ]
        Path("run/evals.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        monkeypatch.setattr(trained_model, "locate_model", lambda name, *_: ModelFiles(name, base, "abc123"))

    return make


@pytest.mark.parametrize(
    ("to", "library", "relation"),
    [
        ("hf", "transformers", "finetune"),
        ("adapter", "peft", "adapter"),
        ("gguf", "gguf", "finetune"),
        ("ollama", "gguf", "finetune"),
    ],
)
def test_a_folder_can_be_uploaded_as_it_is(run_from_hub, to, library, relation):
    run_from_hub(b"\xef\xbb\xbf---\r\nlicense: apache-2.0\r\nlicense_link: LICENSE\r\n---\r\n# Base\r\n")
    assert export(to) == 0
    data = ModelCard.load("out/README.md").data
    assert (data.base_model, data["base_model_relation"], data.library_name) == ("owner/base", relation, library)
    assert (data.license, data.license_link, data.pipeline_tag) == ("apache-2.0", None, "text-generation")
    assert (data.datasets, data.tags[:2]) == (["owner/sums"], ["trimtab", "sft"])
    (result,) = data.eval_results
    assert (result.dataset_type, result.dataset_config, result.dataset_split) == ("owner/sums", "main", "test")
    assert (result.metric_type, result.metric_value) == ("reward", 0.75)
    for path, content in snapshot("out").items():
        assert (path.parent.name, path.name.startswith(".")) == ("out", False)
        assert str(Path.cwd()).encode() not in content
        assert b"someone" not in content


@pytest.mark.parametrize(
    ("options", "recipe"),
    [(["--quantize", "q8_0"], {}), ([], {"eval": {"limit": 10}}), ([], {"data": HUB_DATA | {"eval": 0.2}})],
)
def test_a_score_that_a_reader_could_not_repeat_is_not_indexed(run_from_hub, options, recipe):
    run_from_hub(b"---\nlicense: [unclosed\n---\n", **recipe)
    assert export("gguf", *options) == 0
    card = ModelCard.load("out/README.md")
    assert (card.data.eval_results, card.data.license) == (None, None)
    assert "0.750 at this step" in card.text


def test_the_score_has_its_rewards_and_its_number_of_rows(run_from_hub):
    run_from_hub(b"", reward=[{"use": "exact"}, {"use": "/home/someone/own.py:polite"}])
    assert export() == 0
    row = "| Held-out score | Mean reward (`exact`, `polite`) on 40 rows: 0.250 before training, 0.750 at this step |"
    assert row in ModelCard.load("out/README.md").text


def test_a_local_base_model_is_not_named_as_a_hub_id(tiny):
    make_run(tiny())
    assert export() == 0
    assert ModelCard.load("out/README.md").data.to_dict().keys() == {"library_name", "pipeline_tag", "tags"}


def test_a_base_model_in_a_hub_cache_is_named_by_its_id_and_commit(tiny, capsys):
    commit = "a1" * 20
    make_run(shutil.copytree(tiny(), f"cache/models--owner--base-1.5b/snapshots/{commit}"))
    assert export("adapter") == 0
    config = json.loads(Path("out/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("owner/base-1.5b", commit)
    assert ModelCard.load("out/README.md").data.base_model == "owner/base-1.5b"
    assert "as this machine knows it" not in "".join(capsys.readouterr())
