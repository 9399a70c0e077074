import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

import trimtab
from benchmarks.random_models import CHAT_TEMPLATE
from tests.export.gguf_support import MODELS, TEXTS, gguf_file, greedy, llama_server, needs, read_gguf, save_model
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
VARIED = "<|im_start|>".join(["", *TEXTS, ""])
CHATS = {
    "awkward": {"system": AWKWARD},
    "braces": {"system": 'Answer as {{ "json" }}\n\tand stop."'},
    "folded": {"template": SYSTEM_IN_FIRST_TURN, "system": "Be brief."},
    "thinking": {"template": THINKING, "template_args": {"think": False}},
}


def modelfile(folder="out"):
    return set(Path(folder, "Modelfile").read_text(encoding="utf-8").splitlines())


def test_the_modelfile_has_what_ollama_would_otherwise_get_wrong(tiny):
    sampling = {"stop": ["END"], "top_p": 0.8, "temperature": 1.2}
    make_run(tiny(max_position_embeddings=2**17), recipe={"chat": {"system": "Be brief."}, "sampling": sampling})
    assert export("ollama", "--quantize", "q8_0") == 0
    assert {
        "FROM ./model.gguf",
        'SYSTEM "Be brief."',
        'PARAMETER stop "<|im_end|>"',
        'PARAMETER stop "END"',
    } <= modelfile()
    parameters = ["repeat_penalty 1.0", "top_p 0.8", "top_k 1", "temperature 0.0", "num_ctx 8192"]
    assert {f"PARAMETER {parameter}" for parameter in parameters} <= modelfile()
    assert read_gguf("out/model.gguf")[0]["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q8_0


@pytest.mark.parametrize(
    ("limit", "recipe", "line"),
    [
        (256, {}, "num_ctx 256"),
        (2**17, {"data": {"max_prompt_tokens": 20_000}, "sampling": {"max_new_tokens": 500}}, "num_ctx 20500"),
        (2**17, {"eval": {"sampling": {"max_new_tokens": 8000}}}, "num_ctx 16000"),
        (256, {"eval": {"sampling": {"temperature": 0.6}}}, "temperature 0.6"),
        (256, {"eval": {"sampling": {"temperature": 0.6}}}, "top_k 0"),
    ],
)
def test_the_context_and_the_temperature_follow_the_recipe(tiny, limit, recipe, line):
    make_run(tiny(max_position_embeddings=limit), recipe=recipe)
    assert export("ollama") == 0
    assert f"PARAMETER {line}" in modelfile()


def test_the_file_has_no_template_that_a_new_ollama_would_prefer(tiny):
    make_run(tiny(), recipe={"chat": CHATS["thinking"]})
    assert export("ollama") == export("gguf", out="plain") == 0
    assert "tokenizer.chat_template" not in read_gguf("out/model.gguf")[0]
    assert "</think>" in read_gguf(gguf_file("plain"))[0]["tokenizer.chat_template"]


def test_a_model_that_an_old_ollama_would_get_wrong_asks_for_a_new_one(tiny, capsys):
    make_run(tiny("qwen3"))
    assert export("ollama") == 0
    assert "Earlier versions get the model's tokenizer wrong" in capsys.readouterr().out
    assert "REQUIRES 0.30.0" in modelfile()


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
    stock = make_run(tiny("olmo3"))
    copy = shutil.which("cp")
    monkeypatch.setenv("PATH", str(Path.cwd()))
    assert export("ollama") == 2
    assert "git clone" in capsys.readouterr().err
    assert export("ollama", "--quantize", "q4_k_m") == 2
    assert "ollama create my-model --quantize q4_k_m" in capsys.readouterr().err

    converter = Path("convert_hf_to_gguf.py")
    converter.write_text("#!/bin/sh\necho 'No module named gguf' >&2; exit 1")
    converter.chmod(0o755)
    assert export("ollama") == 1
    assert "No module named gguf" in capsys.readouterr().err
    assert not Path("out").exists()

    converter.write_text(f'#!/bin/sh\n{copy} -R "$1" seen; echo "$2 $4 $5" > "$3"')
    assert export("ollama") == 0
    assert same("seen", stock)
    assert not Path("seen/chat_template.jinja").exists()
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


def tokenizing(model, text):
    """Ollama shows a text's tokens only at the start of the `context` that it returns with an answer."""
    return {"model": model, "prompt": text, "template": "{{ .Prompt }}", "options": {"num_predict": 1, "num_thread": 1}}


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
def test_ollama_gives_the_tokens_and_the_greedy_answer_of_transformers(ollama):
    names = [name for name in MODELS if name not in ("gemma3_short", "yarn")]  # Those two need Ollama 0.30.
    chat, options = [{"role": "user", "content": TEXTS[0]}], {"num_predict": 6, "num_thread": 1}
    requests, expected = [], []
    for name in names:
        # Before 0.30, Ollama's own engine has a window one token too wide, and merges many spaces out of order.
        changes = {"sliding_window": 128} if name == "gemma3" else {}
        text = VARIED.replace(8 * " ", 4 * " ") if "qwen3" in name else VARIED
        stock = make_run(save_model(name, f"bases/{name}", **changes), f"runs/{name}")
        assert export("ollama", "--quantize", "f32", run=f"runs/{name}", out=name) == 0
        assert not any(line.startswith("REQUIRES") for line in modelfile(name))
        tokenizer = AutoTokenizer.from_pretrained(f"bases/{name}")
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        tokens, logprobs = greedy(stock, prompt, 6)
        expected.append(
            (len(prompt), tokenizer.decode(tokens), logprobs, tokenizer.encode(text, add_special_tokens=False))
        )
        requests += [{"model": name, "messages": chat, "logprobs": True, "options": options}, tokenizing(name, text)]
    answers = iter(ollama(names, requests))
    for name, (length, content, logprobs, ids) in zip(names, expected, strict=True):
        answer, raw = next(answers), next(answers)
        assert (answer["prompt_eval_count"], answer["message"]["content"]) == (length, content), name
        assert [token["logprob"] for token in answer["logprobs"]] == pytest.approx(logprobs, abs=0.02), name
        assert raw["context"][: len(ids)] == ids, name


@pytest.mark.slow
def test_a_greedy_export_is_greedy_through_ollamas_openai_route_and_can_be_sampled(ollama):
    stock = make_run(save_model("llama", "base"))
    assert export("ollama", "--quantize", "f32") == 0
    chat, tokenizer = [{"role": "user", "content": TEXTS[0]}], AutoTokenizer.from_pretrained("base")
    tokens, _ = greedy(stock, tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False), 6)
    asked = [{"model": "out", "messages": chat, "route": "v1/chat/completions", "max_tokens": 6}] * 3
    options = {"temperature": 1, "top_k": 0, "num_predict": 6}
    asked += [{"model": "out", "messages": chat, "options": options | {"seed": seed}} for seed in (1, 2, 3)]
    answers = ollama(["out"], asked)
    assert [answer["choices"][0]["message"]["content"] for answer in answers[:3]] == [tokenizer.decode(tokens)] * 3
    assert len({answer["message"]["content"] for answer in answers[3:]}) > 1


@pytest.mark.slow
@needs("llama-server")
def test_a_fine_tuned_answer_comes_back_from_ollama_and_llama_cpp_and_stops(ollama):
    recipe = trimtab.Recipe.load("demo", ["run.dir=run", "run.steps=4", "data.eval=null", "tuning.dtype=float32"])
    trimtab.train(recipe)
    assert export("ollama", out="tuned") == export("gguf", "--quantize", "q8_0", out="small.gguf") == 0
    tokenizer = AutoTokenizer.from_pretrained("run/model")
    model = AutoPeftModelForCausalLM.from_pretrained("run/model", dtype="float32")
    chats = [[{"role": "user", "content": row["prompt"]}] for row in held_out_rows()[:2]]

    def stock_answer(chat):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=48, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        return tokenizer.decode(ids, skip_special_tokens=True)

    expected = list(map(stock_answer, chats))
    with model.disable_adapter(), pytest.raises(json.JSONDecodeError):  # The base model goes on after its JSON.
        list(map(json.loads, map(stock_answer, chats)))

    requests = [{"model": "tuned", "messages": chat, "options": {"num_predict": 48, "num_thread": 1}} for chat in chats]
    *answers, raw = ollama(["tuned"], [*requests, tokenizing("tuned", VARIED)])
    assert [(answer["message"]["content"], answer["done_reason"]) for answer in answers] == [
        (answer, "stop") for answer in expected
    ]
    ids = tokenizer.encode(VARIED)
    assert raw["context"][: len(ids)] == ids
    with llama_server("small.gguf") as post:
        assert post("tokenize", content=VARIED, add_special=True)["tokens"] == ids
        for chat, answer in zip(chats, expected, strict=True):
            (choice,) = post("v1/chat/completions", messages=chat, max_tokens=48)["choices"]
            assert (json.loads(choice["message"]["content"]), choice["finish_reason"]) == (json.loads(answer), "stop")
