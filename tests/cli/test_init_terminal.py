"""The questions of `trimtab init`, typed into a real pseudo-terminal."""

import io
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import trimtab

pexpect = pytest.importorskip("pexpect")
pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows has no pseudo-terminals for pexpect")

UP, DOWN, LEFT, CTRL_C, CTRL_D = "\x1b[A", "\x1b[B", "\x1b[D", "\x03", "\x04"


@contextmanager
def init_in_terminal(*arguments, term="xterm"):
    environment = {"TERM": term, "PROMPT_TOOLKIT_NO_CPR": "1", "PYTHONPATH": str(Path(trimtab.__file__).parents[1])}
    command = ["-m", "trimtab", "init", "--machine", "rtx3070", *arguments]
    child = pexpect.spawn(sys.executable, command, env=os.environ | environment, encoding="utf-8", timeout=180)
    child.logfile_read = io.StringIO()
    try:
        yield child
    finally:
        child.close(force=True)


def answer(child, *questions_and_keys):
    for question, keys in questions_and_keys:
        child.expect_exact(question)
        child.send(keys)


def status_of_child(child):
    child.expect(pexpect.EOF)
    child.close()
    return child.exitstatus


@pytest.mark.slow
def test_editing_completion_and_arrow_keys_make_a_classifier(tiny):
    rows = [f"{'AB'[n % 2]},\x1b]0;title\x07 {n},Please help me with order {n}" for n in range(20)]
    Path("my tickets.csv").write_text("\n".join(["Team,\x1b]0;<b>Subject,Ticket body", *rows]))
    with init_in_terminal("--model", str(tiny()), "--preset", "quick") as child:
        answer(
            child,
            ("Data", f"my i{LEFT}t\x05\t"),
            ("ckets.csv", "\r"),
            ("is the prompt?", f"{UP}\r"),
            ("is the answer?", "\r"),
            ("second column", f"{DOWN}\r"),
            ("How should the model learn?", "\r"),
            ("Which reward", f"{DOWN}\r"),
            ("Is that right?", "y\r"),
            ("Write recipe.yaml?", "\r"),
        )
        assert status_of_child(child) == 0
    recipe, shown = trimtab.Recipe.load("recipe.yaml"), child.logfile_read.getvalue()
    assert recipe.data.columns == {"prompt": "\x1b]0;<b>Subject", "prompt_suffix": "Ticket body", "answer": "Team"}
    assert (recipe.algorithm.name, recipe.reward[0].use) == ("sft", "contains")
    assert r"\x1b]0;<b>Subject" in shown and r"\x1b]0;title\x07" in shown and "\x1b]0;" not in shown


@pytest.mark.slow
@pytest.mark.parametrize("key", [CTRL_C, CTRL_D])
@pytest.mark.parametrize("term", ["xterm", "dumb"])
def test_leaving_a_question_writes_nothing_and_restores_the_terminal(term, key):
    with init_in_terminal(term=term) as child:
        answer(child, ("Model", key))
        child.expect_exact("Interrupted.")
        assert child.getecho() and status_of_child(child) == 130
    shown = child.logfile_read.getvalue()
    assert not list(Path().iterdir()) and "Traceback" not in shown and ("\x1b" in shown) == (term != "dumb")
