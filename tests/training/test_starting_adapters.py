"""Runs that start from an adapter that peft wrote."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import trimtab
from tests.export.saved_run_support import export, run_lines
from tests.model_support import make_policy
from tests.runs_support import lines
from trimtab.export.trained_model import open_trained_model
from trimtab.learner.scoring import LocalTeacher
from trimtab.runs.saved_run import open_run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def make_adapter(base, size=None, **config):
    """Saves it to `start`, and gives peft's own model. With a `size`, tokens are added to fill it."""
    torch.manual_seed(0)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    if size:
        tokenizer.add_tokens([f"<new{number}>" for number in range(size - len(tokenizer))])
        model.resize_token_embeddings(size, mean_resizing=False)
    config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, "target_modules": ["q_proj", "v_proj"]} | config)
    model = peft.get_peft_model(model, config)
    for weight in model.parameters():
        weight.data += weight.requires_grad * 0.05 * torch.randn_like(weight)
    model.save_pretrained("start")
    tokenizer.save_pretrained("start")
    return model.eval()


@torch.no_grad()
def agree(one, other):
    ids = torch.arange(one.config.vocab_size - 20, one.config.vocab_size)[None]
    return torch.allclose(one(input_ids=ids).logits, other(input_ids=ids).logits, atol=2e-4)


def renamed(weights):
    return {key.replace(".layers.", ".blocks."): tensor for key, tensor in weights.items()}


DAMAGE = {
    "other names": renamed,
    "a layer missing": lambda weights: {key: tensor for key, tensor in weights.items() if ".1." not in key},
    "a layer too many": lambda weights: (
        weights | {key.replace("q_proj", "k_proj"): tensor.clone() for key, tensor in weights.items()}
    ),
    "another rank": lambda weights: {key: tensor[:2, :2].clone() for key, tensor in weights.items()},
    "no saved module": lambda weights: {key: tensor for key, tensor in weights.items() if "lora_" in key},
    "a weight of the base": lambda weights: (
        weights | {"base_model.model.model.layers.0.mlp.up_proj.weight": torch.zeros(48, 32)}
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_adapter_whose_weights_do_not_match_is_refused(tiny, damage):
    make_adapter(tiny(), modules_to_save=["lm_head"])
    path = "start/adapter_model.safetensors"
    save_file(DAMAGE[damage]({key: tensor.clone() for key, tensor in load_file(path).items()}), path)
    with pytest.raises(trimtab.InputError, match=r"do not match .*: .*base_model\.model"):
        make_policy(Path("start").absolute())


@pytest.mark.parametrize("config", [{"target_modules": ["lm_head"]}, {"target_modules": ["embed_tokens"]}], ids=str)
def test_full_tuning_starts_where_an_adapter_on_tied_embeddings_left_off(tiny, config):
    start = make_adapter(tiny(), **config)
    policy = make_policy(Path("start").absolute(), method="full")
    policy.model.save_pretrained("saved")
    assert agree(AutoModelForCausalLM.from_pretrained("saved"), start)


WHOLE = {"modules_to_save": ["embed_tokens", "lm_head"]}
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "size", "config", "method"),
    [
        ("qwen2", 280, {}, "lora"),
        pytest.param("llama", 280, {}, "lora", marks=SLOW),
        pytest.param("qwen2", 268, {}, "lora", marks=SLOW),
        pytest.param("qwen2", 280, WHOLE, "lora", marks=SLOW),
        pytest.param("llama", 280, WHOLE, "lora", marks=SLOW),
        pytest.param("llama", 280, {"modules_to_save": ["embed_tokens"]}, "lora", marks=SLOW),
        pytest.param("qwen2", 280, {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}, "lora", marks=SLOW),
        pytest.param("llama", 280, {"trainable_token_indices": [278, 279]}, "lora", marks=SLOW),
        pytest.param("qwen2", 280, {"trainable_token_indices": [278, 279]}, "lora", marks=SLOW),
        pytest.param("qwen2", 280, WHOLE, "full", marks=SLOW),
        pytest.param("llama", 280, WHOLE, "full", marks=SLOW),
    ],
    ids=str,
)
def test_an_adapters_embeddings_reach_training_and_every_result(tiny, recipe, capsys, family, size, config, method):
    start = make_adapter(tiny(family), size, **config)
    policy = make_policy(Path("start").absolute(), trained=False, method=method)
    assert torch.allclose(policy.model.get_input_embeddings().weight, start.get_input_embeddings().weight, atol=1e-6)
    assert torch.allclose(policy.model.get_output_embeddings().weight, start.get_output_embeddings().weight, atol=1e-6)
    trimtab.train(recipe(model="start", tuning={"method": method}, optimizer={"lr": 1e-3}))
    assert max(line["logprob_gap"] for line in lines("metrics")) < 1e-3
    saved = run_lines(capsys.readouterr().out, "from peft" if method == "lora" else "from transformers")
    assert not agree(saved, start)
    assert agree(saved, open_trained_model(open_run("run")).load("cpu"))
    assert export() == 0
    assert agree(saved, AutoModelForCausalLM.from_pretrained("out"))
    card = Path("out/README.md").read_text()
    assert "| Starting adapter | `start` |" in card
    if method == "lora":
        assert export("adapter", out="adapter") == 0
        assert agree(saved, run_lines(Path("adapter/README.md").read_text(), "config = ", "adapter"))
    shutil.rmtree("start")
    shutil.rmtree("run/checkpoints")
    assert export(out="again") == 0
    assert agree(saved, AutoModelForCausalLM.from_pretrained("again"))
    assert json.loads(Path("again/config.json").read_text())["vocab_size"] == size


@SLOW
def test_a_teacher_that_is_an_adapter_keeps_all_of_it_in_bfloat16(tiny, recipe):
    make_adapter(tiny())
    settings = recipe(
        model="start",
        algorithm={"name": "distill", "teacher": "start"},
        tuning={"dtype": "bfloat16"},
        run={"steps": 1},
    )
    seen = []
    score = LocalTeacher._score

    def watch(teacher, *arguments):
        seen.append(teacher._policy.has_adapter and not teacher._policy.trainable())
        return score(teacher, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalTeacher, "_score", watch)
        trimtab.train(settings)
    assert seen
    assert all(seen)
    assert lines("metrics")[0]["teacher_kl"] == pytest.approx(0, abs=0.01)


@SLOW
def test_a_job_for_trl_loads_an_adapter_with_added_tokens(tiny):
    trl_train = pytest.importorskip("trimtab.export.trainers.wrappers.trl_train")
    start = make_adapter(tiny("qwen2"), 280)
    job = {"adapter_base": str(tiny("qwen2")), "revision": None, "dtype": "float32", "method": "lora"}
    assert agree(trl_train.load_model(job, "start", SimpleNamespace(trust_remote_code=False)).eval(), start)


def test_the_printed_code_loads_a_dora_adapter_with_its_magnitudes(tiny, recipe, capsys):
    make_adapter(tiny(), use_dora=True)
    result, names = trimtab.train(recipe(model="start", run={"steps": 1})), {}
    printed = capsys.readouterr().out.partition("Load the result:")[2]
    exec("\n".join(map(str.strip, printed.splitlines())), names)
    assert agree(names["model"].eval(), peft.AutoPeftModelForCausalLM.from_pretrained(result.model_dir).eval())
