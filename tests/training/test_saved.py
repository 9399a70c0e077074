"""What was trained is what is scored, saved and shipped."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import trimtab
from benchmarks.random_models import save_tiny
from tests.export.saved_run_support import export, logits, make_run, run_lines, status_of
from tests.runs_support import lines, summary, write_rows
from trimtab.export.trained_model import open_trained_model
from trimtab.learner.schedule import describe_schedule_change
from trimtab.models.files import locate_model
from trimtab.models.spec import read_model_spec
from trimtab.models.untrained_tokens import untrained_tokens
from trimtab.recipe.algorithm import OptimizerConfig
from trimtab.runs.saved_run import open_run


@pytest.mark.parametrize(("training", "evaluation"), [(1.0, 0.6), pytest.param(0.7, 0, marks=pytest.mark.slow)])
def test_a_student_that_equals_its_teacher_has_no_divergence_at_any_temperature(recipe, tiny, training, evaluation):
    settings = recipe(
        reward=None,
        data={"eval": 0.3},
        algorithm={"name": "distill", "teacher": str(tiny())},
        sampling={"temperature": training},
        eval={"sampling": {"temperature": evaluation}},
        run={"steps": 1},
    )
    assert trimtab.train(settings).eval_before == pytest.approx(0, abs=1e-5)


@pytest.mark.slow
def test_a_longer_run_says_what_its_rate_will_do_before_it_trains(recipe, capsys):
    trimtab.train(recipe(optimizer={"schedule": "cosine"}))
    assert "schedule is spread" not in "".join(capsys.readouterr())
    trimtab.train(recipe(optimizer={"schedule": "cosine"}, run={"steps": 4}))
    rates = [line["lr"] for line in lines("metrics")]
    said = " ".join("".join(capsys.readouterr()).split())
    assert f"was {rates[1]:.3g} at step 2, and will be {rates[2]:.3g} at step 3, then {rates[3]:.3g} at step 4" in said


@pytest.mark.parametrize(
    ("settings", "idle", "expected"),
    [
        ({}, 0, None),
        ({"warmup": 20}, 0, None),
        ({"warmup": 0.05}, 0, None),
        ({"warmup": 0.2}, 0, "was 1 at step 10, and will be 0.55 at step 11, then 1 at step 20, then 1 at step 100"),
        ({"schedule": "linear"}, 0, "was 0.1 at step 10, and will be 0.9 at step 11, then 0.01 at step 100"),
        ({"schedule": "linear"}, 5, "was 0.2 at step 10, and will be 0.947 at step 11, then 0.0105 at step 100"),
    ],
)
def test_a_new_length_is_mentioned_only_if_it_moves_the_rate(settings, idle, expected):
    assert describe_schedule_change(OptimizerConfig(lr=1, **settings), 10, 10, 100, idle) == expected


@pytest.fixture
def sft(recipe):
    """A small recipe for SFT."""
    rows = write_rows("chats.jsonl", [{"prompt": f"Row {n}", "completion": f"It is {n}"} for n in range(10)])

    def make(**changes):
        settings = recipe(**{"data": {"train": rows, "eval": 0.3}} | changes)
        return settings | {"algorithm": {"name": "sft", "rows_per_step": 2}, "reward": None, "sampling": None}

    return make


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


@pytest.fixture
def base(tiny):
    """A base model, which does not list the token that ends its template's turns as an end."""
    folder = Path(shutil.copytree(tiny("qwen2"), "base")).absolute()
    edit(folder / "config.json", eos_token_id=0)
    edit(folder / "generation_config.json", eos_token_id=0)
    edit(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    return folder


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(
        "trimtab.training.model_factory.load_policy", lambda *_, **__: pytest.fail("Weights were loaded.")
    )


@pytest.mark.parametrize("method", ["full", pytest.param("lora", marks=pytest.mark.slow)])
def test_every_result_stops_where_the_template_ends_a_turn(sft, base, capsys, method):
    trimtab.train(sft(model=base, tuning={"method": method}))
    assert run_lines(capsys.readouterr().out, "from transformers").generation_config.eos_token_id == [0, 2]
    assert export("hf" if method == "full" else "adapter") == 0
    assert run_lines(Path("out/README.md").read_text(), "model = ", "out").generation_config.eos_token_id == [0, 2]


def untrain(folder, how, token=2):
    weights = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    head = weights["lm_head.weight"]
    head[token] = {"zeros": 0, "the mean": head.mean(0), "like an unused row": head[-1] + 1e-3}[how]
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize("how", ["zeros", "the mean", "like an unused row"])
def test_lora_is_refused_if_the_end_of_a_turn_was_never_trained(sft, base, no_loading, how):
    untrain(base, how)
    with pytest.raises(trimtab.InputError, match=r"write <\|im_end\|>.* Set tuning.train_modules: \[lm_head\]"):
        trimtab.train(sft(model=base))
    Path("recipe.json").write_text(json.dumps(sft(model=str(base))))
    assert status_of("check", "recipe.json") == 2
    assert not Path("run/summary.json").exists()


@pytest.mark.slow
def test_a_student_that_could_not_end_a_turn_as_its_teacher_does_is_refused(recipe, tiny, base, no_loading):
    untrain(base, "zeros")
    with pytest.raises(trimtab.InputError, match="could not learn to end its answers"):
        trimtab.train(recipe(model=base, algorithm={"name": "distill", "teacher": str(tiny("qwen2"))}))


@pytest.mark.slow
def test_the_key_that_the_refusal_names_trains_the_row(sft, base):
    untrain(base, "zeros")
    trimtab.train(sft(model=base, tuning={"train_modules": ["lm_head"]}))
    assert load_file("run/model/adapter_model.safetensors")["base_model.model.lm_head.weight"][2].any()


@pytest.mark.slow
def test_an_untrained_token_that_the_rows_do_not_teach_is_no_obstacle(sft, base):
    untrain(base, "zeros")
    documents = write_rows("text.jsonl", [{"text": f"Document {n}"} for n in range(4)])
    assert trimtab.train(sft(model=base, data={"train": documents})).steps == 2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "expected"), [("SmolLM2-135M", [1, 2]), ("SmolLM2-135M-Instruct", [])])
def test_a_real_base_models_chat_tokens_are_told_from_those_of_its_instruct_version(name, expected):
    (files := locate_model(f"HuggingFaceTB/{name}", None)).fetch_weights()
    assert untrained_tokens(files, read_model_spec(files, False), [0, 1, 2], range(17)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("way", ["adapter", "full", "export", "unrecorded"])
def test_the_card_lists_each_stage_with_its_own_scores(sft, recipe, tiny, way):
    first = trimtab.train(sft(run={"dir": "first"}, tuning={"method": "full" if way == "full" else "lora"}))
    if way == "export":
        assert export(run="first", out="merged") == 0
    second = trimtab.train(recipe(model="merged" if way == "export" else "first/model", data={"eval": 0.3}))
    if way == "unrecorded":  # As a run of the first release.
        Path("run/summary.json").write_text(json.dumps({k: v for k, v in summary().items() if k != "earlier_stages"}))
    else:
        Path("first/evals.jsonl").unlink()
    assert export() == 0
    card = Path("out/README.md").read_text()
    one, two = (line for line in card.splitlines() if line.startswith(("| 1 |", "| 2 |")))
    assert "`sft`" in one
    assert f"rows: {first.eval_before:.3f} before this stage, {first.eval_after:.3f} after it" in one
    assert "`grpo`" in two
    assert f"rows: {second.eval_before:.3f} before this stage, {second.eval_after:.3f} after it" in two
    assert f"| Base model | `{tiny().name}` |" in card
    assert "before training" not in card
    assert str(Path.cwd()) not in card + Path("out/trimtab_stages.json").read_text()


@pytest.fixture
def longrope(tmp_path):
    """Its short table serves up to 60 tokens."""
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    return save_tiny(tmp_path / "longrope", "phi3", rope_parameters=rope, original_max_position_embeddings=60)


class LoadingError(Exception):
    pass


@pytest.mark.parametrize(
    ("changes", "is_long"),
    [
        ({"data": {"eval": 0.3}, "eval": {"sampling": {"max_new_tokens": 100}}}, False),
        ({"data": {"eval": "long.jsonl"}}, False),
        ({"sampling": {"max_new_tokens": 100}}, True),
        ({"data": {"train": "long.jsonl"}}, True),
    ],
)
def test_only_training_chooses_longropes_table(recipe, longrope, monkeypatch, changes, is_long):
    def load_policy(*_, longest, **__):
        raise LoadingError(longest)

    write_rows("long.jsonl", [{"prompt": f"{n}" + "x" * 80} for n in range(4)])
    monkeypatch.setattr("trimtab.training.model_factory.load_policy", load_policy)
    with pytest.raises(LoadingError) as loading:
        trimtab.train(recipe(model=longrope, **changes))
    assert (loading.value.args[0] > 60) == is_long


@pytest.mark.parametrize("role", ["teacher", "critic"])
def test_a_partner_must_hold_a_whole_episode(recipe, tiny, no_loading, role):
    Path("tools.py").write_text('def add(a: int) -> int:\n    """Adds."""\n    return a\n')
    short = str(tiny(max_position_embeddings=100))
    algorithm = (
        {"name": "distill", "teacher": short} if role == "teacher" else {"name": "ppo", "critic": {"model": short}}
    )
    with pytest.raises(
        trimtab.InputError, match=rf"{role}.* is 100 tokens, and an episode may have 256.*env.max_tokens"
    ):
        trimtab.train(recipe(algorithm=algorithm, env={"tools": "tools.py:add"}))


@pytest.mark.parametrize(
    ("stored", "method", "cause"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "full", "full needs the original weights"),
        ({"quant_method": "fp8"}, "full", "full needs the original weights"),
        ({"quant_method": "awq", "bits": 4}, "lora", r"stored quantized \(awq\)"),
        ({"quant_method": "exl2"}, "lora", r"stored quantized \(exl2\)"),
    ],
)
def test_a_quantized_model_that_cannot_be_trained_is_refused(recipe, base, no_loading, stored, method, cause):
    edit(base / "config.json", quantization_config=stored)
    with pytest.raises(trimtab.InputError, match=cause):
        trimtab.train(recipe(model=base, tuning={"method": method}))


@pytest.mark.slow
def test_a_quantized_base_says_first_that_it_cannot_be_merged_and_can_teach(recipe, tiny, capsys):
    pytest.importorskip("bitsandbytes")
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    shutil.copytree(tiny(), "nf4")
    AutoModelForCausalLM.from_pretrained(tiny(), quantization_config=nf4, device_map="cpu").save_pretrained("nf4")
    trimtab.train(recipe(model="nf4", tuning={"method": "qlora"}))
    log = " ".join("".join(capsys.readouterr()).split())
    assert "is stored quantized, so the result can be exported only --to adapter" in log
    assert export("adapter") == 0
    assert trimtab.train(recipe(model="nf4", run={"dir": "plain"})).steps == 2
    assert all(line["logprob_gap"] < 1e-3 and line["grad_norm"] > 0 for line in lines("metrics", "plain"))
    assert trimtab.train(recipe(algorithm={"name": "distill", "teacher": "nf4"}, run={"dir": "taught"})).steps == 2


@pytest.mark.parametrize("to", ["chat", "hf", "adapter"])
def test_stock_loads_keep_the_soft_cap_on_attention(tiny, monkeypatch, to):
    stock = make_run(tiny("gemma2"))
    stock.set_attn_implementation("eager")
    # Not every release of transformers knows that SDPA cannot run this model.
    monkeypatch.setattr("transformers.Gemma2PreTrainedModel._supports_sdpa", True)
    assert AutoModelForCausalLM.from_pretrained(tiny("gemma2")).config._attn_implementation == "sdpa"
    if to == "chat":
        model = open_trained_model(open_run("run")).load("cpu")
    else:
        assert export(to) == 0
        model = run_lines(Path("out/README.md").read_text(), "model = ", "out")
    assert torch.allclose(logits(model), logits(stock), atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("first_share", "is_learned"), [(None, True), (0.4, False)])
def test_a_score_on_rows_that_an_earlier_stage_learned_is_labelled(sft, first_share, is_learned):
    trimtab.train(sft(run={"dir": "first"}, data={"eval": first_share}))
    trimtab.train(sft(model="first/model", data={"eval": 0.4}))
    assert summary()["eval_on_training_rows"] is is_learned
