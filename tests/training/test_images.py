"""Pictures from the row to the user: training, the run folder, chat and export."""

import io
import json
import re
from pathlib import Path

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

import trimtab
from benchmarks.random_models import FAST, save_tiny, tiny_tokenizer
from tests.export.gguf_support import read_gguf
from tests.export.saved_run_support import export, make_run, status_of
from tests.images_support import asking, claiming, noise, saved, stock_inputs
from tests.runs_support import lines, small_recipe, summary, write_rows
from trimtab.core.text import printable
from trimtab.planner.presets import PRESETS, Preset
from trimtab.runs.folder import RunFolder
from trimtab.runs.transactions import rewind
from trimtab.tokenization import image_tokens

A, B = saved(noise(24, 16, seed=1)), saved(noise(10, 30, seed=2))
SAMPLED = {"grpo": {"reward": "exact", "sampling": {"max_new_tokens": 2}}}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _files(_alone):
    Path("a.png").write_bytes(A)
    Path("b b.png").write_bytes(B)


def lessons(model, rows, name, **changes):
    data = {"train": write_rows("lessons.jsonl", rows), "eval": "lessons.jsonl"}
    recipe = {"model": str(model), "data": data, "algorithm": {"name": name, "rows_per_step": len(rows)}}
    return recipe | {"run": {"dir": "run", "steps": 1}, "resources": {"device": "cpu"}} | changes


def logits(model, inputs):
    with torch.no_grad():
        return model(**inputs).logits[0]


def answer_logprobs(model, folder, asked, answer):
    """By the stock processor and the stock forward. The template's last token is a line break after the turn."""
    start = stock_inputs(folder, [asked])["input_ids"].shape[1]
    inputs = stock_inputs(folder, [asked, {"role": "assistant", "content": answer}], add_generation_prompt=False)
    return logits(model, inputs)[start - 1 : -2].log_softmax(-1).gather(1, inputs["input_ids"][0, start:-1, None])


@pytest.mark.parametrize("family", ["smolvlm", pytest.param("qwen2_5_vl", marks=slow)])
def test_the_sft_loss_is_the_stock_models_on_the_answers(tiny, family):
    rows = [
        {"prompt": "Q", "completion": "one", "image": "a.png"},
        {"prompt": "Q", "completion": "two", "images": ["b b.png", "a.png"]},
    ]
    result = trimtab.train(lessons(tiny(family), rows, "sft"))
    base, tuned = (AutoModelForImageTextToText.from_pretrained(folder) for folder in (tiny(family), "run/model"))
    cases = [(asking("Q", A), "one"), (asking("Q", B, A), "two")]
    before, after = (
        -torch.cat([answer_logprobs(m, "run/model", *case) for case in cases]).mean() for m in (base, tuned)
    )
    assert [lines("metrics")[0]["loss"], result.eval_before] == pytest.approx([before.item()] * 2, abs=1e-4)
    assert result.eval_after == pytest.approx(after.item(), abs=1e-4)
    assert after < before


@slow
def test_the_lines_that_end_a_run_load_a_model_that_sees(tiny, capsys):
    rows = [{"prompt": "Q", "completion": "A", "image": "a.png"}]
    Path("recipe.json").write_text(json.dumps(lessons(tiny("idefics3"), rows, "sft")))
    assert status_of("train", "recipe.json") == 0
    shown = capsys.readouterr().out.partition("Load the result:")[2]
    exec("\n".join(line.strip() for line in shown.splitlines()), names := {})
    assert names["processor"].image_seq_len == 4
    loss = -answer_logprobs(names["model"], "run/model", asking("Q", A), "A").mean()
    assert summary()["eval_after"] == pytest.approx(loss.item(), abs=1e-4)


@slow
def test_dpo_sees_the_image_on_both_sides(tiny):
    rows = [{"prompt": "Q", "chosen": "yes", "rejected": "no", "image": "a.png"}]
    result = trimtab.train(lessons(tiny("gemma3"), rows, "dpo", optimizer={"lr": 0.01}))
    models = [AutoModelForImageTextToText.from_pretrained(folder) for folder in ("run/model", tiny("gemma3"))]
    tuned, base = (
        [answer_logprobs(m, "run/model", asking("Q", A), text).sum() for text in ("yes", "no")] for m in models
    )
    margin = (tuned[0] - base[0]) - (tuned[1] - base[1])
    assert margin > 0.1
    assert result.eval_after == pytest.approx(-torch.nn.functional.logsigmoid(0.1 * margin).item(), abs=1e-4)


@slow
@pytest.mark.parametrize(
    ("family", "tuning", "changed"),
    [
        ("qwen3_vl", {"train_modules": ["merger"]}, "visual.merger."),
        ("qwen2_5_vl", {"targets": ["qkv", "q_proj"]}, "attn.qkv."),
        ("gemma3", {"train_modules": ["multi_modal_projector"]}, "multi_modal_projector."),
        ("smolvlm", {"method": "full"}, None),
    ],
)
def test_training_changes_only_the_part_of_the_vision_encoder_that_is_named(tiny, family, tuning, changed):
    rows = [{"prompt": "Q", "completion": "one", "image": "a.png"}]
    result = trimtab.train(lessons(tiny(family), rows, "sft", tuning=tuning, optimizer={"lr": 0.01}))
    assert export("hf") == 0
    base, tuned = (AutoModelForImageTextToText.from_pretrained(folder) for folder in (tiny(family), "out"))
    vision_encoder = {
        name: weight for name, weight in base.named_parameters() if not re.search("language_|text_|lm_", name)
    }
    moved = {name for name, weight in vision_encoder.items() if not torch.equal(weight, tuned.get_parameter(name))}
    assert bool(moved) == bool(changed) and all(changed in name for name in moved)
    loss = -answer_logprobs(tuned, "out", asking("Q", A), "one").mean()
    assert result.eval_after == pytest.approx(loss.item(), abs=1e-3)


def test_rl_stores_each_image_once_and_restart_removes_only_those(tiny, monkeypatch):
    write_rows("seen.jsonl", [{"prompt": f"Q{n}", "image": ("a.png", "b b.png")[n % 2]} for n in range(40)])
    recipe = small_recipe(tiny("qwen3_vl"), data={"train": "seen.jsonl"}, chat={"max_pixels": 256})
    decodings, decode = [], image_tokens.decode_image
    monkeypatch.setattr(image_tokens, "decode_image", lambda content: decodings.append(content) or decode(content))
    trimtab.train(recipe)
    assert len(decodings) <= 2  # The vision encoder's output is kept, so each image is decoded once.
    assert max(line["logprob_gap"] for line in lines("metrics")) < 1e-3
    for line in lines("samples"):
        part = line["messages"][0]["content"][0]
        assert part == line["prompt"][0]["content"][0] == {"type": "image", "path": part["path"]}
        original = Image.open(io.BytesIO((A, B)[int(line["task_id"]) % 2]))
        assert Image.open(Path("run", part["path"])).tobytes() == original.tobytes()
    stored = {path.name for path in Path("run/images").iterdir()}
    assert 1 <= len(stored) <= 2
    assert "preprocessor_config.json" in summary()["model_files"]

    (folder := RunFolder(Path("run"))).inspect()
    assert {path.name for path in (rewind(folder, 1) / "images").iterdir()} == stored
    Path("run/images/mine.png").write_bytes(A)
    folder.clear()
    assert [path.name for path in Path("run/images").iterdir()] == ["mine.png"]


@pytest.mark.parametrize("name", ["grpo", "sft"])
def test_an_image_for_a_model_of_text_names_its_row(tiny, name):
    rows = [{"prompt": "Q", "answer": "A"}, {"prompt": "Q", "answer": "A", "image": "a.png"}]
    with pytest.raises(trimtab.InputError, match=r"lessons.jsonl line 2: it has an image, and .* takes none"):
        trimtab.train(lessons(tiny(), rows, name, **SAMPLED.get(name, {})))
    assert not Path("run").exists()


@pytest.mark.parametrize("name", ["grpo", "sft"])
def test_a_png_that_fails_only_when_decoded_names_its_row(tiny, name):
    Path("bad.png").write_bytes(claiming(30, 30))
    rows = [{"id": "seventh", "prompt": "Q", "answer": "A", "image": "bad.png"}]
    with pytest.raises(trimtab.InputError, match="seventh: an image is broken"):
        trimtab.train(lessons(tiny("idefics3"), rows, name, **SAMPLED.get(name, {})))


def test_a_teacher_must_see_the_images_as_the_model_does(tiny):
    rows = [{"prompt": "Q", "image": "a.png"}]
    recipe = lessons(tiny("qwen3_vl"), rows, "distill", sampling={"max_new_tokens": 2})
    blind = save_tiny(Path("blind"), "qwen3")
    tiny_tokenizer("qwen3_vl").save_pretrained(blind)
    coarse = save_tiny(Path("coarse"), "qwen3_vl", vision_config=FAST["qwen3_vl"]["vision_config"] | {"patch_size": 8})
    for teacher in (blind, coarse):
        recipe["algorithm"]["teacher"] = str(teacher.resolve())
        with pytest.raises(trimtab.InputError, match=r"algorithm.teacher: the rows have images"):
            trimtab.train(recipe)


@slow
@pytest.mark.parametrize("name", ["distill", "ppo"])
def test_a_second_model_is_shown_the_images_too(tiny, name):
    write_rows("seen.jsonl", [{"prompt": "Q", "image": image} for image in ("a.png", "b b.png")])
    recipe = small_recipe(tiny("qwen3_vl"), data={"train": "seen.jsonl"}, tuning={"method": "qlora"}, run={"steps": 1})
    recipe["algorithm"]["name"] = name
    if name == "distill":
        recipe["algorithm"]["teacher"] = str(save_tiny(Path("teacher").resolve(), "qwen3_vl", seed=1))
        del recipe["reward"]
    trimtab.train(recipe)
    [line] = lines("metrics")
    assert line["logprob_gap"] < 1e-3 < line["grad_norm"]


@pytest.mark.parametrize("name", ["sft", "grpo"])
def test_check_counts_image_tokens_and_says_what_would_shorten_a_row(tiny, capsys, name):
    rows = [{"prompt": "Q", "answer": "A", "images": ["a.png"] * count} for count in (1, 9)]
    Path("recipe.json").write_text(json.dumps(lessons(tiny("idefics3"), rows, name, **SAMPLED.get(name, {}))))
    assert status_of("check", "recipe.json") == 0
    shown = " ".join("".join(capsys.readouterr()).split())
    assert "<global-img><image>×4<fake" in shown
    assert re.search(r"Dropped 1 row for .* \(the model's context.*\), images included; chat.max_pixels", shown)
    assert ("[image] Q" in shown) == (name == "grpo")


@slow
def test_init_leaves_room_for_the_images(tiny, monkeypatch):
    for name in PRESETS:
        monkeypatch.setitem(PRESETS, name, Preset(600, (1, 1), epochs=1, eval_rows=2, rl=(2, 8), supervised=(2, 64)))
    write_rows("seen.jsonl", [{"prompt": "Q", "completion": "A", "image": "a.png"}] * 4)
    assert status_of("init", "--model", str(tiny("idefics3")), "--data", "seen.jsonl", "--machine", "cpu") == 0
    assert trimtab.Recipe.load("recipe.yaml").chat.max_pixels == 896**2
    assert status_of("check", "recipe.yaml") == 0  # An image alone has more than 64 tokens.


@pytest.fixture
def chat(monkeypatch, capsys):
    def piped(text):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        capsys.readouterr()
        return status_of("chat", "run"), *capsys.readouterr()

    return piped


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("idefics3", "lora"),
        ("qwen3_vl", "qlora"),
        ("gemma3", "full"),
        *(pytest.param(family, "lora", marks=slow) for family in ("gemma4", "qwen3_5")),
    ],
)
def test_chat_answers_about_attached_images_as_the_stock_model_does(tiny, chat, family, method):
    model = tiny(family, seed=1)  # With seed 0 and torch 2.11, Gemma gives one answer whatever it is shown.
    stock = make_run(model, recipe={"sampling": {"top_k": 1, "max_new_tokens": 4}}, method=method)
    messages, expected = [], ""
    for asked in (asking("One", A), asking("Two", B, A)):
        inputs = stock_inputs(model, [*messages, asked])
        ids = stock.generate(**inputs, do_sample=False, max_new_tokens=4, eos_token_id=2)
        answer = tiny_tokenizer(family).decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        messages, expected = [*messages, asked, {"role": "assistant", "content": answer}], f"{expected}{answer}\n"
    assert chat("/image a.png\nOne\n/image 'b b.png'\n /image a.png\nTwo\n")[:2] == (0, printable(expected))
    assert chat("One\nTwo\n")[1] != printable(expected)


def test_chat_refuses_an_image_that_it_cannot_send(tiny, chat):
    make_run(tiny("gemma3"))
    for text, cause in [
        ("/image c.png\n", "no image file"),
        ("/image\n", "needs the path"),
        ("/image a.png\n", "ends"),
    ]:
        status, _, err = chat(text)
        assert (status, cause in err) == (2, True)


@pytest.mark.parametrize(
    ("family", "tuning"),
    [
        ("idefics3", {}),
        ("qwen2_5_vl", {"method": "full"}),
        pytest.param("gemma3", {}, marks=slow),
        pytest.param("gemma4", {}, marks=slow),
        pytest.param("qwen3_5", {}, marks=slow),
        pytest.param("qwen3_5_moe", {"method": "full"}, marks=slow),
        pytest.param("qwen3_vl_moe", {"method": "full"}, marks=slow),
        pytest.param("qwen3_vl", {"method": "qlora"}, marks=slow),
        pytest.param("gemma3", {"method": "full", "train_modules": ["vision_tower"]}, marks=slow),
    ],
    ids=str,
)
def test_exports_see_as_the_run_did(tiny, family, tuning):
    stock = make_run(tiny(family), recipe={"chat": {"max_pixels": 256}}, **tuning)
    unlimited = stock_inputs(tiny(family), [asking("Q", A)])
    for target in ["hf", "adapter"] if "method" not in tuning else ["hf"]:
        assert export(target, out=target) == 0
        inputs = stock_inputs(target, [asking("Q", A)])
        assert inputs["input_ids"].shape[1] < unlimited["input_ids"].shape[1] or "gemma" in family
        dtype = ', dtype="float32"' if target == "adapter" else ""
        assert f'AutoModelForImageTextToText.from_pretrained("."{dtype})' in Path(target, "README.md").read_text()
        exported, base = (AutoModelForImageTextToText.from_pretrained(folder) for folder in (target, tiny(family)))
        assert torch.allclose(logits(exported, inputs), logits(stock, inputs), atol=2e-4)
        assert not torch.allclose(logits(exported, inputs), logits(base, inputs), atol=2e-4)


def test_ollama_is_refused_a_model_that_would_be_blind_there(tiny, capsys):
    make_run(tiny("idefics3"))
    assert export("ollama") == 2
    assert "Use --to hf" in " ".join(capsys.readouterr().err.split())
    assert not Path("out").exists()


@slow
def test_ollama_gets_gemma_with_its_vision_encoder_and_a_warning(tiny, capsys):
    make_run(tiny("gemma3"))
    assert export("ollama") == 0
    assert "not as in training" in " ".join("".join(capsys.readouterr()).split())
    assert {"v.blk.0.attn_q.weight", "mm.mm_input_projection.weight"} <= read_gguf("out/model.gguf")[1].keys()
