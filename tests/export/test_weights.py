import json
import pickle
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import trimtab
from tests.export.saved_run_support import export, logits, make_run, same


def tensors(folder):
    return {key: tensor for path in Path(folder).glob("*.safetensors") for key, tensor in load_file(path).items()}


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    ("family", "tuning"),
    [
        ("llama", {}),
        ("llama", {"method": "full"}),
        ("llama", {"train_modules": ["lm_head"]}),
        ("llama", {"train_modules": ["embed_tokens", "norm"]}),
        ("llama", {"targets": ["embed_tokens", "q_proj"]}),
        ("llama", {"dtype": "float16"}),
        ("gpt2", {}),
        ("gemma3", {"train_modules": ["lm_head"]}),
        ("phimoe", {"train_modules": ["router"]}),
        ("phimoe", {"method": "full"}),
    ],
    ids=str,
)
def test_a_merged_export_equals_base_plus_update_and_keeps_the_bases_keys(tiny, family, tuning):
    stock = make_run(tiny(family), **tuning)
    assert export("hf", "--dtype", "float32") == 0
    assert same("out", stock)
    assert not same("out", tiny(family))
    assert [key for key in tensors("out").keys() ^ tensors(tiny(family)).keys() if "lm_head" not in key] == []


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_qlora_merges_into_the_dequantized_base(tiny, family):
    stock = make_run(tiny(family), method="qlora")
    assert export() == 0
    assert same("out", stock)


@pytest.mark.parametrize(
    "variant", [{"use_dora": True}, {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "lora_bias": True}], ids=str
)
def test_a_run_that_started_from_an_adapter_keeps_that_adapters_arithmetic(tiny, variant):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj", "v_proj"], **variant)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny("qwen2")), config).save_pretrained("start")
    stock = make_run("start")
    assert export() == export("adapter", out="adapter") == 0
    assert same("out", stock)
    assert same("adapter", stock)


@pytest.mark.parametrize("layout", ["no prefix", "pickle", "old pickle", "old pickle from a GPU"])
def test_older_checkpoint_layouts_merge(tiny, layout, monkeypatch):
    base = Path(shutil.copytree(tiny("gpt2"), "base"))
    weights = {key.removeprefix("transformer."): tensor.clone() for key, tensor in tensors(base).items()}
    (base / "model.safetensors").unlink()
    if "pickle" in layout:
        weights = {key: torch.nn.Parameter(tensor) for key, tensor in weights.items()}
        weights["h.0.attn.bias"] = torch.ones(1, 1, 4, 4, dtype=torch.uint8)
        with monkeypatch.context() as patch:
            if "GPU" in layout:
                patch.setattr("torch.serialization.location_tag", lambda _: "cuda:0")
            torch.save(weights, base / "pytorch_model.bin", _use_new_zipfile_serialization="old" not in layout)
        try:
            torch.load(base / "pytorch_model.bin", map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            pytest.skip("this torch cannot read the format from before 1.6 safely, so no such model trains")
    else:
        save_file(weights, base / "model.safetensors")
    stock = make_run(base)
    assert export() == 0
    assert same("out", stock)


def test_an_adapter_export_of_a_chosen_step_loads_in_peft(tiny):
    earlier = make_run(tiny(), "other", steps=(2,), train_modules=["norm"])
    last = make_run(tiny(), steps=(2, 4), summary={"best_step": 2}, train_modules=["norm"])
    assert export("adapter") == export("adapter", "--step", "best", out="best") == 0
    assert same("out", last)
    assert same("best", earlier)
    assert not same("best", last)


def test_one_big_file_is_written_as_several(tiny, monkeypatch):
    monkeypatch.setattr("trimtab.models.safetensors_io.MIN_SHARD_BYTES", 1)
    stock = make_run(tiny())
    assert export() == 0
    sizes = [path.stat().st_size for path in Path("out").glob("*.safetensors")]
    assert max(sizes) < sum(sizes) / 2
    assert same("out", stock)


def test_rounding_is_reported_as_measured_against_the_exact_merge(tiny, capsys):
    stock = make_run(tiny(), dtype="bfloat16", size=0.0003)
    base = {key: tensor.bfloat16().float() for key, tensor in tensors(tiny()).items()}
    exact = stock.merge_and_unload().state_dict()
    assert export("hf", "--dtype", "bfloat16") == 0
    saved, printed = tensors("out"), capsys.readouterr().out
    assert {tensor.dtype for tensor in saved.values()} == {torch.bfloat16}
    assert json.loads(Path("out/config.json").read_text())["dtype"] == "bfloat16"
    moved, update = (torch.cat([(each[key] - base[key]).flatten() for key in saved]) for each in (saved, exact))
    kept = moved @ update / (update @ update)
    noise = (moved - kept * update).norm() / update.norm()
    figures = re.search(r"keeps ([\d.]+)% of the update, and adds noise of ([\d.]+)%", printed).groups()
    assert list(map(float, figures)) == pytest.approx([100 * float(kept), 100 * float(noise)], abs=0.06)
    assert kept < 0.9
    assert "--dtype float32 keeps all" in printed


@pytest.mark.parametrize(
    ("family", "trained", "size", "expected"),
    [
        ("llama", "bfloat16", 0.1, "bfloat16"),
        ("llama", "bfloat16", 0.004, "float16"),
        ("llama", "bfloat16", 0.0001, "float32"),
        ("gemma2", "bfloat16", 0.004, "float32"),
        ("llama", "float16", 0.0001, "float32"),
        ("llama", "float32", 0.1, "float32"),
    ],
)
def test_the_default_dtype_is_the_narrowest_that_keeps_the_update(tiny, capsys, family, trained, size, expected):
    exact = make_run(tiny(family), dtype=trained, size=size).merge_and_unload().state_dict()
    base = {key: tensor.to(getattr(torch, trained)).float() for key, tensor in tensors(tiny(family)).items()}
    assert export() == 0
    saved = tensors("out")
    assert {tensor.dtype for tensor in saved.values()} == {getattr(torch, expected)}
    assert AutoModelForCausalLM.from_pretrained("out").dtype == getattr(torch, expected)
    error = torch.cat([(saved[key].float() - exact[key]).flatten() for key in saved]).norm()
    assert error <= 0.1 * torch.cat([(exact[key] - base[key]).flatten() for key in saved]).norm()
    assert "The update is small" not in capsys.readouterr().out


def test_weights_that_overflow_float16_are_refused(tiny, capsys):
    make_run(tiny(), method="full", size=1e5)
    assert export("hf", "--dtype", "float16") == 2
    assert "too large for float16" in capsys.readouterr().err
    assert not Path("out").exists()


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_trained_run_exports_without_its_rows_its_template_file_or_its_checkpoints(recipe, tiny, method):
    Path("chat.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}")
    settings = recipe(tuning={"method": method}, chat={"template": "chat.jinja", "system": "Be brief."})
    Path("job.json").write_text(json.dumps(settings))
    trimtab.train("job.json")
    for name in ("chat.jinja", "rows.jsonl", "score.py"):
        Path(name).unlink()
    assert export(run="job.json") == 0
    shutil.rmtree("run/checkpoints")
    assert export(out="again") == 0
    assert same("out", "run/model")
    assert torch.equal(logits("again"), logits("out"))
    assert not same("out", tiny())
    assert Path("out/chat_template.jinja").read_text() == Path("run/model/chat_template.jinja").read_text()
