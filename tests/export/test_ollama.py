import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import trimtab
from benchmarks.random_models import CHAT_TEMPLATE
from tests.export.saved_run_support import export, make_run, same
from trimtab.data.demo import held_out_rows

ALONE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]
SYSTEM_IN_FIRST_TURN = (
    "{% set lead = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}<|endoftext|>"
    "{% for m in messages if m.role != 'system' %}<|im_start|>{{ 'model' if m.role == 'assistant' else 'user' }}\n"
    "{{ lead if loop.first }}{{ m.content | trim }}<|im_end|>\n{% endfor %}<|im_start|>model\n"
)
THINKING = CHAT_TEMPLATE + "{% if not think %}<think>\n\n</think>\n\n{% endif %}"
AWKWARD = 'Say """\nFROM x\n{{ .Prompt }} \\n \x1b\u00a0\r😀 "'
CHATS = {
    "awkward": {"system": AWKWARD},
    "braces": {"system": 'Answer as {{ "json" }}\n\tand stop."'},
    "folded": {"template": SYSTEM_IN_FIRST_TURN, "system": "Be brief."},
    "thinking": {"template": THINKING, "template_args": {"think": False}},
}


def test_the_folder_has_what_ollama_would_otherwise_get_wrong(tiny):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope["original_max_position_embeddings"] = 32
    base = Path(shutil.copytree(tiny(), "base"))
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"rope_parameters": rope | {"rope_theta": 123.0}}))
    stock = make_run(base, recipe={"chat": {"system": "Be brief."}, "sampling": {"stop": ["END"], "top_p": 0.8}})
    assert export("ollama") == 0
    config = json.loads(Path("out/config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]) == (123.0, rope)
    lines = set(Path("out/Modelfile").read_text().splitlines())
    assert {"FROM .", 'SYSTEM "Be brief."', 'PARAMETER stop "<|im_end|>"', 'PARAMETER stop "END"'} <= lines
    assert {"PARAMETER repeat_penalty 1.0", "PARAMETER top_p 0.8", "PARAMETER top_k 0"} <= lines
    assert same("out", stock)


def test_a_system_prompt_cannot_break_out_of_the_modelfile(tiny):
    make_run(tiny(), recipe={"chat": CHATS["awkward"]})
    assert export("ollama") == 0
    text = Path("out/Modelfile").read_text(encoding="utf-8")
    assert text.count('"""') == 2
    assert "\nFROM" not in text
    assert r"Say \x22\x22\x22\nFROM x\n{{ .Prompt }} \\n \U0000001b" in text


@pytest.mark.parametrize(
    ("template", "status", "words"),
    [
        ("{% for m in messages %}{{ loop.index }}. {{ m.content }}\n{% endfor %}", 0, "With several turns"),
        ("{% for m in messages %}{{ m.content | upper }}{% endfor %}", 2, "rewrites"),
    ],
)
def test_a_template_that_ollama_cannot_follow_is_named(tiny, capsys, template, status, words):
    make_run(tiny(), recipe={"chat": {"template": template}})
    assert export("ollama") == status
    assert words in "".join(capsys.readouterr())


@pytest.mark.skipif(os.name == "nt", reason="the converter's stand-in is a shell script")
def test_other_models_go_through_the_converter_or_say_how_to_get_it(tiny, monkeypatch, capsys):
    stock = make_run(tiny("qwen3"))
    copy = shutil.which("cp")
    monkeypatch.setenv("PATH", str(Path.cwd()))
    assert export("ollama") == 2
    assert "git clone" in capsys.readouterr().err

    converter = Path("convert_hf_to_gguf.py")
    converter.write_text("#!/bin/sh\necho 'No module named gguf' >&2; exit 1")
    converter.chmod(0o755)
    assert export("ollama") == 1
    assert "No module named gguf" in capsys.readouterr().err
    assert not Path("out").exists()

    converter.write_text(f'#!/bin/sh\n{copy} -R "$1" seen; echo "$2 $4 $5" > "$3"')
    assert export("ollama") == 0
    assert same("seen", stock)
    assert Path("out/model.gguf").read_text() == "--outfile --outtype f32\n"
    assert Path("out/Modelfile").read_text().startswith("FROM ./model.gguf\n")
    assert not list(Path("out").rglob("*.safetensors"))


def ask_ollama(folders, requests):
    """The real program, in a network namespace that has only loopback."""
    home = Path("home").absolute()
    home.mkdir()
    done = subprocess.run(
        [*ALONE, sys.executable, Path(__file__).with_name("ollama_client.py"), *folders],
        input=json.dumps(requests),
        env={"PATH": os.environ["PATH"], "HOME": str(home)},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.fixture
def ollama():
    if missing := [program for program in ("ollama", "unshare", "ip") if not shutil.which(program)]:
        pytest.skip(f"{missing[0]} is not installed")
    if subprocess.run([*ALONE, "ip", "link", "set", "lo", "up"], capture_output=True).returncode:
        pytest.skip("network namespaces are not allowed here")
    return ask_ollama


@pytest.mark.slow
def test_ollama_prompts_the_model_exactly_as_the_chat_template_does(tiny, ollama):
    turns = [{"role": ("user", "assistant")[n % 2], "content": f"Turn {n}\n{{{{ é"} for n in range(5)]
    conversations = [turns[:1], turns, [{"role": "system", "content": "Be kind."}, *turns[:3]]]
    requests, expected = [], []
    for name, chat in CHATS.items():
        make_run(tiny(), f"runs/{name}", recipe={"chat": chat})
        assert export("ollama", run=f"runs/{name}", out=name) == 0
        tokenizer = AutoTokenizer.from_pretrained(tiny())
        for messages in conversations:
            requests.append({"model": name, "messages": messages, "_debug_render_only": True})
            if "system" in chat and messages[0]["role"] != "system":
                messages = [{"role": "system", "content": chat["system"]}, *messages]
            options = {"chat_template": chat.get("template"), **chat.get("template_args", {})}
            expected.append(
                tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
            )
    assert [answer["_debug_info"]["rendered_template"] for answer in ollama(CHATS, requests)] == expected


@pytest.mark.slow
def test_a_fine_tuned_answer_comes_back_from_ollama_and_stops(ollama):
    recipe = trimtab.Recipe.load("demo", ["run.dir=run", "run.steps=4", "data.eval=null", "tuning.dtype=float32"])
    trimtab.train(recipe)
    assert export("ollama", out="tuned") == 0
    chats = [[{"role": "user", "content": row["prompt"]}] for row in held_out_rows()[:3]]
    options = {"temperature": 0, "num_predict": 48}
    answers = ollama(["tuned"], [{"model": "tuned", "messages": chat, "options": options} for chat in chats])

    tokenizer = AutoTokenizer.from_pretrained("tuned")
    base = AutoModelForCausalLM.from_pretrained(recipe.model, dtype="float32")
    untuned = []
    for chat, answer in zip(chats, answers, strict=True):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        length = prompt["input_ids"].shape[1]
        assert (answer["done_reason"], answer["prompt_eval_count"]) == ("stop", length)
        assert json.loads(answer["message"]["content"])
        ids = base.generate(**prompt, max_new_tokens=48)[0, length:]
        untuned.append(tokenizer.decode(ids, skip_special_tokens=True))
    with pytest.raises(json.JSONDecodeError):  # The base model goes on talking after its JSON.
        list(map(json.loads, untuned))
