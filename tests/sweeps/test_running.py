"""Whole sweeps, with real processes. A run's callback holds it at a step for as long as the test wants."""

import json
import logging
import signal
import subprocess
import sys
import time
from contextlib import suppress
from io import StringIO
from pathlib import Path

import psutil
import pytest
import torch

import trimtab
from tests.runs_support import LETTERS, checkpoints, outcome, snapshot, summary
from trimtab.commands.sweep import run_sweep
from trimtab.commands.sweep_scheduler import SweepProgress
from trimtab.core.errors import InputError
from trimtab.sweeps.grid import parse_grid
from trimtab.sweeps.process import ProcessExit

pytestmark = pytest.mark.slow

CALLBACK = """
import os, pathlib, time

def hold(step):
    if step == 2 and os.path.exists("hold"):
        pathlib.Path(f"held-{os.getpid()}").touch()
        while os.path.exists("hold"):
            time.sleep(0.05)
"""
FAILING = """
import logging, os, signal, time

def fine():
    print("This must not reach the sweep's output.")
    logging.getLogger("trimtab").warning(f"This must, at {time.monotonic()} s.")

def raises(step):
    if os.path.exists("runs/job/sweep.json") and not os.path.exists("mended"):
        raise ValueError("no luck")

def dies(step):
    if os.path.exists("runs/job/sweep.json") and not os.path.exists("mended"):
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def sweep(recipe, monkeypatch):
    """Starts `trimtab sweep` on a small recipe."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    tree = recipe(data={"eval": 0.4}, reward="score.py:letters", run={"dir": "runs/job", "steps": 3})
    Path("job.json").write_text(json.dumps(tree))
    started = []

    def start(arguments):
        command = [sys.executable, "-m", "trimtab", "sweep", "job.json", "--json", *arguments.split()]
        started.append(psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            process.kill()
            process.communicate()


class TaskInThisProcess:
    """Stands in for `TaskProcess` where the processes do not matter, since each takes seconds to import torch."""

    def __init__(self, task, inbox, output, environment):
        task(lambda message: inbox.put((self, message)))
        inbox.put((self, ProcessExit(0)))

    def kill(self):
        """The task has ended already."""


@pytest.fixture
def in_process(sweep, monkeypatch):
    """Runs a sweep of the same recipe without child processes, and returns what it logged."""
    for module in ("sweep", "sweep_scheduler"):
        monkeypatch.setattr(f"trimtab.commands.{module}.TaskProcess", TaskInThisProcess)
    monkeypatch.setattr("trimtab.commands.sweep_tasks.pin_files", lambda files: None)  # They would stay pinned.

    def run(arguments, restart=False, parallel=None):
        words = arguments.replace("--vary ", "--vary:").split()
        flags = [word.removeprefix("--vary:") for word in words if word.startswith("--")]
        grid = parse_grid("job.json", [word for word in words if not word.startswith("--")], flags)
        screen = logging.StreamHandler(logged := StringIO())
        ended = run_sweep(grid, max_runs=8, parallel=parallel, restart=restart, screen=screen, progress=SweepProgress())
        assert {run.state for run in ended.table.runs} == {"finished"}
        return logged.getvalue()

    return run


def finish(process, status=0):
    """Return the table, and what else was printed."""
    out, err = process.communicate(timeout=300)
    assert process.returncode == status, err
    return json.loads(out) if out else None, err


def states(table):
    return {Path(run["folder"]).name: run["state"] for row in table["rows"] for run in row["runs"]}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def hold_two_runs(process):
    """Wait until two runs are at step 2 together, and return all the sweep's descendants."""
    wait_until(lambda: len(list(Path().glob("held-*"))) == 2 or process.poll() is not None)
    assert process.poll() is None, process.communicate()[1]
    for path in Path().glob("held-*"):
        path.unlink()
    return process.children(recursive=True)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_runs_side_by_side_survive_a_kill_and_ctrl_c_and_end_as_a_single_run_would(sweep, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))  # The single run is in this process.
    Path("watch.py").write_text(CALLBACK)
    Path("hold").touch()
    arguments = "--vary run.seed=0,1 --parallel 2 run.callbacks=watch.py:hold"

    first = sweep(arguments)
    descendants = hold_two_runs(first)
    assert "is in use by process" in finish(sweep("--vary run.seed=5"), 2)[1]
    first.kill()
    first.communicate()
    wait_until(lambda: all(map(is_gone, descendants)))
    assert len(descendants) >= 4  # Two runs, and their reward workers.

    second = sweep(arguments)
    descendants = hold_two_runs(second)
    second.send_signal(signal.SIGINT)
    table, _ = finish(second, 130)
    assert states(table) == {"seed=0": "interrupted", "seed=1": "interrupted"}
    assert checkpoints("runs/job/seed=0") == checkpoints("runs/job/seed=1") == [2]
    wait_until(lambda: all(map(is_gone, descendants)))

    third = sweep(arguments)  # A scheduler warns the sweep, and then signals every process.
    descendants = hold_two_runs(third)
    third.send_signal(signal.SIGUSR1)
    for process in [third, *descendants]:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    assert states(finish(third, 130)[0]) == {"seed=0": "interrupted", "seed=1": "interrupted"}
    wait_until(lambda: all(map(is_gone, descendants)))

    Path("hold").unlink()
    table, _ = finish(sweep(arguments))
    scores = [summary(f"runs/job/seed={seed}")["eval_after"] for seed in (0, 1)]
    assert table["rows"][0]["mean"] == pytest.approx(sum(scores) / 2)
    trimtab.train(trimtab.Recipe.load("job.json", ["run.seed=1", "run.dir=alone"]))
    assert outcome("runs/job/seed=1") == outcome("alone")
    assert trimtab.load("runs/job/seed=0").metrics[-1]["step"] == 3


def test_failed_runs_stop_no_others_and_a_later_command_trains_only_what_is_left(sweep, in_process):
    Path("watch.py").write_text(FAILING)
    varied = "--vary run.callbacks=watch.py:raises,watch.py:dies,watch.py:fine,./watch.py:fine"
    table, printed = finish(sweep(f"--parallel 2 {varied}"), 1)
    errors = {row["values"]["run.callbacks"]: row["runs"][0]["error"] for row in table["rows"]}
    assert len(errors) == 3
    assert "ValueError: no luck" in errors["watch.py:raises"]
    assert "killed by SIGKILL" in errors["watch.py:dies"]
    assert errors["watch.py:fine"] is None
    assert "gives the same recipe" in printed
    assert "must not reach" not in printed
    assert printed.count("Warning: run.callbacks=watch.py:fine: This must") == 1

    Path("mended").touch()
    finished = snapshot("runs/job/callbacks=watch.py-fine")
    printed = in_process(f"{varied} --vary run.seed=0", parallel=2)
    assert "2 to train, 2 at a time, and 1 finished earlier" in printed
    assert snapshot("runs/job/callbacks=watch.py-fine") == finished


def test_every_combination_that_cannot_start_is_reported_and_nothing_is_trained(sweep):
    Path("crash.py").write_text("import os\nos._exit(7)\n")
    Path("nan.py").write_text("def loss(logprobs):\n    return logprobs * float('nan')\n")
    limits = "--vary resources.memory_limit=null,2MB"
    _, printed = finish(sweep(f"--vary algorithm.loss=ppo,no_such {limits}"), 2)
    assert "algorithm.loss=no_such (2 runs)" in printed
    assert "Checking and planning" not in printed

    # The crashes come first, so that only the last of the checking processes imports torch.
    _, printed = finish(sweep(f"--vary algorithm.loss=crash.py:loss,ppo,nan.py:loss {limits}"), 2)
    assert "5 of 6 runs cannot start" in printed
    for words in ("exited with status 7", "nan.py", "algorithm.loss=ppo resources.memory_limit=2MB"):
        assert words in printed
    assert not Path("runs").exists()


def test_finished_runs_are_extended_and_moved_but_never_stand_for_code_that_has_changed(in_process, monkeypatch):
    Path("mine.py").write_text("def loss(logprobs, advantages):\n    return -logprobs * advantages\n")
    arguments, run = "--vary algorithm.loss=mine.py:loss", "runs/job/loss=mine.py-loss"
    in_process(arguments)
    Path("mine.py").write_text(Path("mine.py").read_text() + "def another(logprobs):\n    return logprobs\n")
    arguments += " run.steps=4"
    in_process(arguments)
    assert summary(run)["steps"] == 4

    files = list(Path().iterdir())
    Path("moved").mkdir()
    for path in files:
        path.rename("moved" / path)
    monkeypatch.chdir("moved")
    assert "Runs     1 finished earlier" in in_process(f"{arguments} --vary run.seed=0")

    before = snapshot("runs/job")
    with pytest.raises(InputError, match=r"optimizer\.lr was 0\.01"):
        in_process(f"{arguments} --vary run.seed=0 optimizer.lr=0.5")
    arguments += " --vary run.seed=0"
    Path("mine.py").write_text("def loss(logprobs, advantages):\n    return logprobs * advantages\n")
    Path("score.py").write_text(LETTERS.replace("8", "9"))
    with pytest.raises(InputError, match=r"The code of reward and algorithm\.loss has changed"):
        in_process(arguments)
    assert snapshot("runs/job") == before

    earlier = outcome(run)
    in_process(arguments, restart=True)
    assert outcome(run) != earlier


def test_a_waiting_run_trains_with_the_code_that_was_checked_and_no_file_has_a_credential(sweep):
    Path("watch.py").write_text(CALLBACK)
    Path("hold").touch()
    Path("score.py").write_text(LETTERS.replace("completion):", "completion, api_key):"))
    Path("mine.py").write_text(
        "def centered(rewards, api_key):\n    print(api_key)\n    return rewards - rewards.mean()"
    )
    process = sweep(
        "--vary sampling.temperature=0.5,1 --vary algorithm.advantage_args.api_key=very-secret-2 "
        "algorithm.advantage=mine.py:centered run.callbacks=watch.py:hold reward.args.api_key=very-secret-1"
    )
    wait_until(lambda: any(Path().glob("held-*")) or process.poll() is not None)
    Path("score.py").write_text("raise ValueError")
    Path("hold").unlink()
    table, printed = finish(process)
    assert table["verdict"] == "not_comparable"
    assert "scores will differ in the settings of evaluation" in printed
    assert "very-secret" not in f"{table} {printed} {snapshot('runs')}"
