"""What a GGUF export holds and refuses. `test_llama_cpp.py` runs the files."""

import json
import re
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, normalizers, pre_tokenizers
from transformers import AutoModelForCausalLM

from tests.export.gguf_support import BYTE_LEVEL, MODELS, gguf_file, read_gguf, save_model
from tests.export.saved_run_support import export, make_run, status_of
from tests.runs_support import snapshot
from trimtab.export.gguf.quantize import TensorType, decode_rows, encode_rows
from trimtab.export.merge import MergedWeights


def edit_tokenizer(**changes):
    core = Tokenizer.from_file("base/tokenizer.json")
    for name, value in changes.items():
        setattr(core, name, value)
    core.save("base/tokenizer.json")


@pytest.mark.parametrize(("kind", "most"), [(TensorType.Q4_K, 0.073), (TensorType.Q6_K, 0.018)])
def test_k_quants_are_close_to_the_weights_whatever_their_spread(kind, most):
    weights = torch.randn(32, 512, generator=torch.Generator().manual_seed(0))
    weights *= torch.logspace(-2, 2, 32)[:, None]
    assert ((decode_rows(encode_rows(weights, kind), kind) - weights) / weights.std(1, keepdim=True)).std() < most
    awkward = torch.stack([torch.zeros(256), torch.ones(256), -torch.ones(256), torch.eye(256)[7], torch.rand(256) + 1])
    assert (decode_rows(encode_rows(awkward, kind), kind) - awkward).abs().max() < 0.1


@pytest.mark.parametrize("kind", BYTE_LEVEL)
def test_the_pre_tokenizer_is_named_from_what_it_does(kind, monkeypatch):
    monkeypatch.setitem(MODELS, "own", ("llama", kind, {}))
    make_run(save_model("own"))
    assert export("gguf") == 0
    assert read_gguf(gguf_file())[0]["tokenizer.ggml.pre"] == kind


@pytest.mark.parametrize(
    ("name", "tuning"),
    [
        ("llama", {"train_modules": ["embed_tokens"]}),
        ("llama", {"method": "full"}),
        ("llama3", {"dtype": "bfloat16", "targets": ["lm_head", "q_proj"]}),
        ("qwen3_moe", {"method": "qlora"}),
        ("qwen3_moe", {"method": "full"}),
    ],
)
def test_the_weights_are_those_of_the_hf_export(name, tuning):
    make_run(save_model(name), **tuning)
    assert export("gguf", "--quantize", "f32") == export("hf", "--dtype", "float32", out="merged") == 0
    tensors = read_gguf(gguf_file())[1]
    tensors.pop("rope_freqs.weight", None)
    merged = AutoModelForCausalLM.from_pretrained("merged")
    values = [
        torch.cat([t.flatten() for t in group]).sort().values for group in (tensors.values(), merged.parameters())
    ]
    assert torch.equal(*values)
    assert torch.equal(tensors["token_embd.weight"], merged.get_input_embeddings().weight)
    assert torch.equal(tensors.get("output.weight", tensors["token_embd.weight"]), merged.lm_head.weight)


@pytest.mark.parametrize("quantize", ["f16", "q4_k_m"])
def test_the_report_says_how_much_rounding_changed_the_update(capsys, quantize):
    make_run(save_model("llama3", hidden_size=256, intermediate_size=256), size=0.003)
    make_run("base", "untrained", size=0)
    assert export("gguf", out="exact.gguf") == export("gguf", run="untrained", out="base.gguf") == 0
    capsys.readouterr()
    assert export("gguf", "--quantize", quantize.upper()) == 0
    saved, exact, base = (read_gguf(path)[1] for path in (gguf_file(), "exact.gguf", "base.gguf"))
    changed = {key: exact[key] != base[key] for key in exact}
    error, update = (torch.cat([(other[key] - exact[key])[changed[key]] for key in exact]) for other in (saved, base))
    report = capsys.readouterr().out
    kept = float(1 - error @ update / (update @ update))  # `update` points from the trained weights to the base.
    noise = float((error - (1 - kept) * update).norm() / update.norm())
    pattern, unit = (r"noise of ([\d.]+)% of", 100) if quantize == "f16" else (r"noise of ([\d.]+) times", 1)
    assert float(re.search(pattern, report)[1]) == pytest.approx(unit * noise, abs=0.06)
    assert float(re.search(r"keeps ([\d.]+)% of", report)[1]) == pytest.approx(100 * min(1, kept), abs=0.06)
    assert kept > 0.9 and "Warning" not in report
    assert ("To check it" in report) == (quantize == "q4_k_m")


@pytest.mark.parametrize(
    ("name", "changes", "tokenizer", "words"),
    [
        ("llama", {"hidden_act": "gelu"}, {}, "hidden_act = gelu"),
        ("qwen3_moe", {"norm_topk_prob": False}, {}, "norm_topk_prob = False"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, {}, "mlp_only_layers"),
        ("qwen2", {"rope_parameters": MODELS["llama3"][2]["rope_parameters"]}, {}, "llama3 RoPE scaling"),
        ("gemma2", {"tie_word_embeddings": False}, {}, "LM head tied"),
        ("llama", {}, {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)}, "none of the rules"),
        ("llama", {}, {"normalizer": normalizers.Lowercase()}, "other tokens than its tokenizer"),
        ("mistral", {}, {"normalizer": normalizers.NFKC()}, "other tokens than its tokenizer"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused_before_any_work(
    monkeypatch, capsys, name, changes, tokenizer, words
):
    save_model(name, **changes)
    edit_tokenizer(**tokenizer)
    make_run("base")
    monkeypatch.delattr(MergedWeights, "parameters")
    assert export("gguf") == export("ollama") == 2
    message = " ".join(capsys.readouterr().err.split())
    assert words in message
    assert "Use --to hf" in message
    assert not list(Path().glob("*out*"))


def test_another_family_is_refused_with_the_families_that_work(tiny, capsys):
    make_run(tiny("gpt2"))
    assert export("gguf") == 2
    assert "its type is gpt2, and trimtab writes gemma2," in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(("value", "quantize", "words"), [(1e5, "f16", "too large"), (torch.nan, "f32", "not finite")])
def test_a_weight_that_cannot_be_stored_is_refused(capsys, value, quantize, words):
    weights = load_file(path := Path(save_model("llama"), "model.safetensors"))
    weights["model.embed_tokens.weight"][3, 3] = value
    save_file(weights, path, {"format": "pt"})
    make_run("base")
    assert export("gguf", "--quantize", quantize) == 2
    assert words in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_window_that_llama_cpp_ignores_limits_the_context(tiny, capsys):
    make_run(tiny("mistral", sliding_window=100))
    assert export("gguf", "--dtype", "bfloat16") == 0
    metadata, _ = read_gguf("out/model-BF16.gguf")
    assert (metadata["llama.context_length"], metadata["general.file_type"]) == (100, gguf.LlamaFileType.MOSTLY_BF16)
    assert "--ctx-size 100" in capsys.readouterr().out


@pytest.mark.parametrize(("longest", "context"), [(100, 256), (300, 300)])
def test_the_printed_context_selects_the_longrope_table_of_training(capsys, longest, context):
    make_run(save_model("longrope"), summary={"rotary_length": longest}, recipe={"data": {"max_tokens": 500}})
    assert export("gguf") == 0
    assert f"--ctx-size {context}" in capsys.readouterr().out


def test_out_may_name_the_file_and_force_replaces_only_an_export(tiny):
    make_run(tiny())
    Path("mine.gguf").write_bytes(b"GGUF of my own")
    assert export("gguf", "--force", out="mine.gguf") == 2
    assert export("gguf", out="new/model.gguf") == 0
    before = snapshot(".")
    assert export("gguf", "--quantize", "f16", out="new/model.gguf") == 2
    assert snapshot(".") == before
    assert export("gguf", "--quantize", "f16", "--force", out="new/model.gguf") == 0
    assert [path.name for path in Path("new").iterdir()] == ["model.gguf"]
    assert read_gguf("new/model.gguf")[0]["general.file_type"] == gguf.LlamaFileType.MOSTLY_F16
    assert Path("mine.gguf").read_bytes() == b"GGUF of my own"


def test_without_out_the_export_is_named_for_the_run(tiny):
    make_run(tiny(), "runs/first")
    assert status_of("export", "runs/first/recipe.yaml", "--to", "gguf") == 0
    files = json.loads(Path("exports/first-gguf/trimtab_export.json").read_text())["files"]
    assert sorted(files) == ["README.md", "model-F32.gguf", "trimtab_stages.json"]
