import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import trimtab
from benchmarks.random_models import save_tiny
from tests.runs_support import summary


@pytest.fixture
def model(tiny):
    return Path(shutil.copytree(tiny(), "model")).absolute()


def test_a_cached_hub_model_starts_when_the_hub_does_not_answer(tiny, recipe, tmp_path, monkeypatch):
    repository, commit = tmp_path / "cache/models--some--tiny", "ab" * 20
    shutil.copytree(tiny(), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("It was downloaded again."))
    trimtab.train(recipe(model="some/tiny"))
    assert summary()["revision"] == commit
    adapter = json.loads(Path("run/model/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("some/tiny", commit)


def test_sharded_weights_load_and_a_missing_shard_is_named(tiny, model, recipe):
    (model / "model.safetensors").unlink()
    AutoModelForCausalLM.from_pretrained(tiny()).save_pretrained(model, max_shard_size="40KB")
    assert trimtab.train(recipe(model=model)).steps == 2
    next(model.glob("model-00002*")).unlink()
    with pytest.raises(trimtab.InputError, match="lacks a shard"):
        trimtab.train(recipe(model=model), restart=True)


def drop_a_weight(model):
    weights = load_file(model / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, model / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda model: (model / "config.json").unlink(), "has no config.json"),
        (lambda model: (model / "config.json").write_text("{"), "config.json is not readable"),
        (lambda model: (model / "config.json").write_text('{"model_type": "t5"}'), "causal language model"),
        (lambda model: [path.unlink() for path in model.glob("tokenizer*")], "has no tokenizer"),
        (lambda model: (model / "model.safetensors").write_bytes(b"version https://git-lfs"), "cannot load"),
        (drop_a_weight, "lacks 1 of its weights, such as model.norm.weight"),
        (lambda model: save_tiny(model, vocab_size=100), "has no embedding for the token"),
        (shutil.rmtree, "is not a folder"),
    ],
)
def test_a_damaged_model_is_refused_and_leaves_no_run(model, recipe, damage, message):
    damage(model)
    with pytest.raises(trimtab.InputError, match=message):
        trimtab.train(recipe(model=model))
    assert not Path("run").exists()


def test_a_models_own_code_runs_only_when_trusted(model, recipe):
    (model / "own.py").write_text("open('ran', 'w')\n")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (model / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(trimtab.InputError, match="set trust_remote_code: true"):
        trimtab.train(recipe(model=model))
    assert not Path("ran").exists()


class MakesAFile:
    def __reduce__(self):
        return open, ("ran", "w")


def test_pickled_weights_run_no_code(model, recipe):
    (model / "model.safetensors").unlink()
    torch.save({"model.norm.weight": MakesAFile()}, model / "pytorch_model.bin", pickle_module=pickle)
    with pytest.raises(trimtab.InputError, match="cannot load"):
        trimtab.train(recipe(model=model))
    assert not Path("ran").exists()


def test_a_misspelt_target_is_refused_before_weights_are_needed(model, recipe):
    (model / "model.safetensors").unlink()
    with pytest.raises(trimtab.InputError, match=r"no module named v_prj\. Did you mean v_proj\?"):
        trimtab.train(recipe(model=model, tuning={"targets": ["q_proj", "v_prj"]}))
