import io
import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.export.saved_run_support import make_run, status_of
from trimtab.commands.chat import open_chat
from trimtab.core.text import printable
from trimtab.inference.settings import choose_model
from trimtab.tokenization.chat_tokenizer import ChatTokenizer

GREEDY = {"top_k": 1, "max_new_tokens": 6}


@pytest.fixture
def chat(monkeypatch, capsys):
    def piped(text, *options, model="run"):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode(errors="surrogateescape"))))
        capsys.readouterr()
        return status_of("chat", model, *options), *capsys.readouterr()

    return piped


def greedy(model, folder, lines, system=None, raw=False):
    """A conversation by full forward passes."""
    tokenizer, answers = AutoTokenizer.from_pretrained(folder), []
    messages = [{"role": "system", "content": system}] if system else []
    for line in lines:
        messages.append({"role": "user", "content": line})
        text = line if raw else tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        prompt, new = tokenizer.encode(text), []
        while len(new) < GREEDY["max_new_tokens"] and tokenizer.eos_token_id not in new:
            with torch.no_grad():
                new.append(int(model(input_ids=torch.tensor([prompt + new])).logits[0, -1].argmax()))
        answers.append(tokenizer.decode(new, skip_special_tokens=True))
        messages.append({"role": "assistant", "content": answers[-1]})
    return answers


def test_piped_lines_are_one_conversation_under_the_recipes_settings_alone(tiny, chat):
    base = Path(shutil.copytree(tiny(), "base"))
    theirs = {"eos_token_id": 2, "repetition_penalty": 9.0, "suppress_tokens": list(range(3, 200))}
    (base / "generation_config.json").write_text(json.dumps(theirs))
    stock = make_run(base, recipe={"sampling": GREEDY, "chat": {"system": "Be brief."}})
    status, out, _ = chat("\ufeffOne\r\n\nTwo\n")
    expected = greedy(stock, base, ["One", "Two"], "Be brief.")
    assert (status, out) == (0, printable("".join(f"{answer}\n" for answer in expected)))
    assert expected[1] != greedy(stock, base, ["Two"], "Be brief.")[0]


@pytest.mark.parametrize("tuning", [{"train_modules": ["norm"]}, {"method": "full"}, {"method": "qlora"}], ids=str)
def test_compare_gives_the_base_model_its_own_conversation(tiny, chat, tuning):
    stock = make_run(tiny(), recipe={"sampling": GREEDY}, size=0.2, **tuning)
    base = AutoModelForCausalLM.from_pretrained(tiny())
    if tuning.get("method") == "qlora":
        base = make_run(tiny(), "untrained", size=0, **tuning)
    before, after = (greedy(model, tiny(), ["One", "Two"]) for model in (base, stock))
    assert before != after
    expected = "".join(f"base: {old}\nstep 2: {new}\n" for old, new in zip(before, after, strict=True))
    assert chat("One\nTwo\n", "--compare")[:2] == (0, printable(expected))


def test_sft_is_greedy_unless_an_override_sets_a_temperature(tiny, chat):
    stock = make_run(tiny())
    short, hot = "sampling.max_new_tokens=6", "sampling.temperature=3"
    expected = printable(greedy(stock, tiny(), ["One"])[0] + "\n")
    assert chat("One\n", short)[:2] == (0, expected)
    assert expected != chat("One\n", short, hot, "run.seed=1")[1] == chat("One\n", short, hot, "run.seed=1")[1]
    assert [chat("", override)[0] for override in ("sampling.top_k=5", "data.columns.prompt=a")] == [2, 2]


def test_an_adapter_folder_is_compared_with_its_base_and_a_whole_model_has_none(tiny, chat):
    (stock := make_run(tiny(), size=0.2)).save_pretrained("adapter")
    (old,), (new,) = (greedy(each, tiny(), ["One"]) for each in (AutoModelForCausalLM.from_pretrained(tiny()), stock))
    out = chat("One\n", "--compare", "sampling.max_new_tokens=6", model="adapter")[1]
    assert out == printable(f"base: {old}\ntuned: {new}\n")
    assert "has no base model" in chat("One\n", "--compare", model=tiny())[2]


def test_without_a_template_each_line_is_continued_up_to_a_stop_string(tiny, chat):
    stock = make_run(tiny("qwen2"), "first")
    continued = ((line, *greedy(stock, tiny("qwen2"), [line], raw=True)) for line in "ABCDEFGH")
    line, whole, stop = next((line, text, c) for line, text in continued for c in text[1:-1] if c.isascii())
    make_run(tiny("qwen2"), recipe={"sampling": GREEDY | {"stop": [stop]}, "chat": {"template": "none"}})
    status, out, err = chat(f"{line}\n" * 2)
    assert (status, out) == (0, printable(whole[: whole.index(stop) + 1] + "\n") * 2)
    assert "raw text" in err
    assert "Cut off" not in err


def test_model_text_stays_text(tiny, chat, monkeypatch):
    make_run(tiny(), recipe={"sampling": GREEDY})
    monkeypatch.setattr(ChatTokenizer, "completion_text", lambda *_: "\x1b[2J[bold]hi[/]\r")
    assert chat("Hi\n")[1] == "\\x1b[2J[bold]hi[/]\\r\n"


def test_a_full_context_forgets_the_oldest_exchanges(tiny):
    make_run(tiny(), recipe={"sampling": GREEDY})
    with open_chat(choose_model("run"), compare=False) as [session]:
        remarks = [session.answer(letter * 70, lambda _: None) for letter in "bcd"]
    assert [message["content"][0] for message in session.history[::2]] == ["c", "d"]
    assert "forgot the oldest 1 exchange." in remarks[2][0]


@pytest.mark.parametrize(("text", "words"), [("b" * 300, "context is 256"), ("\udcff", "not UTF-8")])
def test_piped_input_that_cannot_be_sent_is_refused(tiny, chat, text, words):
    make_run(tiny())
    status, _, err = chat(text)
    assert status == 2
    assert words in err


def test_at_a_terminal_ctrl_c_and_an_overlong_message_lose_only_that_exchange(tiny, monkeypatch, capsys):
    stock = make_run(tiny(), recipe={"sampling": GREEDY})
    typed, text_of, line = ["One", "Stop this", "b" * 300, "Two"], ChatTokenizer.completion_text, None

    def type_next(_):
        nonlocal line
        if not typed:
            raise EOFError
        line = typed.pop(0)
        return line

    def interrupted(*arguments):
        if line == "Stop this":
            raise KeyboardInterrupt
        return text_of(*arguments)

    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("builtins.input", type_next)
    monkeypatch.setattr(ChatTokenizer, "completion_text", interrupted)
    assert status_of("chat", "run") == 0
    out, err = capsys.readouterr()
    assert out.endswith(printable(greedy(stock, tiny(), ["One", "Two"])[1]) + "\n\n\n")
    assert "Stopped" in err
    assert "Send a shorter message" in err
