import io
import json
import logging
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from rich.console import Console

from tests.runs_support import checkpoints, summary
from trimtab.cli import main
from trimtab.cli.display import LiveView, _ConsoleHandler, sparkline
from trimtab.cli.generate_view import RowBar
from trimtab.commands.check_rollouts import showing_priority
from trimtab.core.progress import StepView
from trimtab.tokenization.chat_tokenizer import ChatTokenizer

HOSTILE = "\x1b[2J\x1b]0;title\x07[bold red]hi[/]\r<b>"
SHOWN = r"\x1b[2J\x1b]0;title\x07[bold red]hi[/]\r<b>"


@pytest.fixture
def job(recipe):
    Path("job.json").write_text(json.dumps(recipe(reward="score.py:letters")))
    return "job.json"


def status_of(*arguments):
    try:
        main(list(arguments))
    except SystemExit as stop:
        return stop.code
    return 0


@pytest.mark.parametrize(
    ("arguments", "status"),
    [(["--help"], 0), (["train", "demo", "run.step=1"], 2), (["check", "demo", "data.train=a.csv"], 2)],
)
def test_help_and_bad_recipes_and_bad_rows_need_no_torch(arguments, status):
    Path("a.csv").write_text('prompt\n"open')
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "trimtab", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "cyclopts" in imported, "torch" in imported) == (status, True, False)
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "arguments", [["train"], ["trian", "demo"], ["train", "demo", "--fast"], ["train", "none.yaml"]]
)
def test_a_wrong_command_line_is_status_two(arguments, capsys):
    assert status_of(*arguments) == 2
    assert capsys.readouterr().err.startswith("Error: ")


def test_off_a_terminal_train_prints_plain_lines_and_code_that_loads_the_result(job, capsys):
    assert status_of("train", job, "--restart", "data.eval=0.2", "run.steps=3") == 0
    output = capsys.readouterr().out
    assert "\x1b" not in output
    assert all(part in output for part in ("step 3/3  reward", "Before  0.", "After   0."))
    names = {}
    exec("\n".join(line.strip() for line in output.partition("Load the result:")[2].splitlines()), names)
    assert any("lora_B" in name and weight.any() for name, weight in names["model"].named_parameters())


def test_train_ends_with_commands_that_use_the_result(job, capsys):
    assert status_of("train", job, "run.steps=1", "run.dir=my run") == 0
    shown = capsys.readouterr().out.partition("Use the result:\n")[2].partition("Load the result:")[0]
    chat, serve, export = map(shlex.split, shown.splitlines())
    assert (chat, serve) == tuple(["trimtab", name, str(Path("my run").resolve())] for name in ("chat", "serve"))
    assert export[:2] == ["trimtab", "export"]
    assert status_of(*export[1:]) == 0


def test_on_a_terminal_the_opening_summary_wraps_under_its_text_and_paths_stay_whole():
    screen = io.StringIO()
    handler = _ConsoleHandler(Console(file=screen, width=30, color_system=None))
    whole = ["Folder   /a folder/with a very long name", "  trimtab chat 'a folder with a long name'"]
    for message in ("Rows     512 to train on, 64 held out", "         The fastest plan fits in 2 GiB.", *whole):
        handler.emit(logging.makeLogRecord({"msg": message, "levelno": logging.INFO}))
    wrapped = [
        "Rows     512 to train on, 64",
        "         held out",
        "         The fastest plan fits",
        "         in 2 GiB.",
    ]
    assert screen.getvalue().splitlines() == [*wrapped, *whole]


@pytest.mark.parametrize("has_agent", [False, True])
def test_the_planned_time_says_which_limit_it_assumes(job, capsys, has_agent):
    Path("agent.py").write_text("def run(prompt):\n    return 1\n")
    assert status_of("plan", job, *(["env.agent=agent.py:run"] if has_agent else [])) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert ("an upper bound, which assumes that every episode reaches env.max_tokens" in shown) == has_agent
    assert ("if every completion reaches its token limit" in shown) != has_agent


def test_among_episodes_of_equal_reward_check_shows_one_with_a_single_sequence():
    def episode(reward, sequences, calls):
        return SimpleNamespace(reward=reward, sequences=[None] * sequences, tool_calls=[None] * calls)

    best_first = [episode(2, 3, 0), episode(1, 1, 2), episode(1, 1, 1), episode(1, 2, 5), episode(None, 1, 9)]
    assert sorted(best_first, key=showing_priority) == best_first[::-1]


def test_check_shows_the_row_and_the_verdict_and_writes_nothing(job, capsys, monkeypatch):
    assert status_of("check", job, "chat.system=Be brief.") == 0
    output = capsys.readouterr().out
    assert all(part in output for part in ("  Be brief.<|im_end|>", "Prompts      shortest", "something to learn from"))
    monkeypatch.setattr(ChatTokenizer, "completion_text", lambda *_: HOSTILE)
    assert status_of("check", job) == 0
    output = capsys.readouterr().out
    assert SHOWN in output
    assert "There is nothing to learn from" in output
    assert not Path("run").exists()


def test_an_error_that_quotes_a_users_text_shows_it_as_text(job, capsys):
    Path("rows.jsonl").write_text(json.dumps({HOSTILE: 1}))
    assert status_of("train", job) == 2
    assert SHOWN in capsys.readouterr().err


def test_the_live_view_answers_whether_it_is_learning_and_shows_text_as_text():
    screen = io.StringIO()
    view = LiveView(Console(file=screen, force_terminal=True, force_interactive=True, width=100, color_system=None))
    view.set_position(3, 9, "reward", [0.0, 1.0])
    view.show_step(StepView(20.0, ["signal 50%", "4 tokens/s"], HOSTILE, 1.0))
    view.set_activity("Training")
    view.set_activity(None)
    assert all(part in screen.getvalue() for part in ("3/9, about ", " left", "▁█", "0.00 → 1.00", SHOWN))
    assert "signal 50%, 4 tokens/s" in screen.getvalue()


def test_the_row_bar_shows_the_activity_and_then_the_rows():
    screen = io.StringIO()
    view = RowBar(Console(file=screen, force_terminal=True, force_interactive=True, width=100, color_system=None))
    with view.showing("Loading the model"):
        view.show_rows(3, 9, 0)
    assert "Loading the model" in screen.getvalue() and "3/9 rows" in screen.getvalue()


def test_a_sparkline_averages_what_does_not_fit():
    assert (sparkline([0, 0, 1, 0, 1, 1], 3), sparkline([2, 2], 9)) == ("▁▅█", "▁▁")


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="It needs POSIX signals.")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_gives_a_checkpoint_and_status_130_and_leaves_no_child(job, number):
    Path("score.py").write_text(
        "import time\ndef letters(completions, trainer_state):\n    if trainer_state.global_step == 2:\n"
        "        open('hanging', 'w')\n        time.sleep(600)\n    return [0, 1, 0, 1]\n"
    )
    command = [sys.executable, "-m", "trimtab", "train", job, "run.steps=9"]
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True)
    while process.poll() is None and not Path("hanging").exists():
        time.sleep(0.05)
    children = process.children(recursive=True)
    os.killpg(process.pid, number)  # A terminal signals the whole group.
    output, errors = process.communicate(timeout=30)
    assert (process.returncode, errors) == (130, "Interrupted.\n")
    assert (checkpoints(), summary()["status"]) == ([2], "interrupted")
    assert "checkpoint of step 2" in output
    assert children
    assert not any(child.is_running() for child in children)


def test_nothing_needs_fork_fcntl_or_sigalrm():
    """Windows has none of them. The files that are left out use them only after a check of the platform."""
    guarded = {
        "agent_launcher.py",  # Only agent_pool.py starts it.
        "agent_pool.py",
        "callback_trial.py",
        "lock.py",  # It returns on Windows before it imports fcntl.
        "confine.py",
        "supervisor.py",
        "host.py",  # envs/hud/processes.py checks before it starts this script.
    }
    sources = [path for path in Path(__file__).parents[2].glob("src/**/*.py") if path.name not in guarded]
    words = ("os.fork", '"fork', "multiprocessing.Process(", "multiprocessing.Pool(", "ProcessPoolExecutor")
    words += ("import fcntl", "signal.alarm", "signal.SIGALRM", "import resource")
    assert sources
    assert [(path.name, word) for path in sources for word in words if word in path.read_text(encoding="utf-8")] == []


def test_a_setting_given_as_a_flag_is_told_how_to_give_a_recipe_key(capsys):
    assert status_of("train", "demo", "--steps", "5") == 2
    assert "without dashes, as in sampling.max_new_tokens=64. See trimtab train --help." in capsys.readouterr().err
    assert status_of("doctor", "--steps", "5") == 2
    assert "recipe key" not in capsys.readouterr().err
