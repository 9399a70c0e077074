"""Which process has a run folder, and where a new one may be."""

import socket
import threading
from pathlib import Path

import pytest

import trimtab
from tests.studio_support import make_run
from trimtab.runs.folder import RunFolder
from trimtab.runs.lock import find_lock_holder, lock_folder


@pytest.mark.parametrize("owner", ["process 7 on old-container", f"process 999999999 on {socket.gethostname()}"])
def test_a_run_out_of_sight_is_running_only_while_it_holds_the_lock(owner):
    folder = make_run("run", status="running", versions={"trimtab": "1"})
    with lock_folder(folder):
        (folder / ".owner").write_text(owner)
        holder = find_lock_holder(folder)
        assert (holder.name, holder.process) == (owner, None)
    (folder / ".owner").write_text(owner)  # As a kill leaves it.
    assert find_lock_holder(folder) is None
    assert trimtab.load("run").status == "killed"


def test_a_reader_that_is_testing_the_lock_does_not_keep_a_run_from_starting(monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    monkeypatch.setattr("trimtab.runs.lock._WAIT_SECONDS", 60)
    folder = make_run("run")
    with (folder / ".lock").open("w") as reader:
        fcntl.flock(reader, fcntl.LOCK_SH)
        threading.Timer(0.05, fcntl.flock, [reader, fcntl.LOCK_UN]).start()
        with lock_folder(folder):
            assert find_lock_holder(folder).process


def test_a_new_run_may_be_inside_another_but_not_among_its_own_files(recipe):
    make_run("job", versions={"trimtab": "1"})
    assert RunFolder.open(Path("job/lr-0.01")).summary == {}
    for inner in ("job/model", "job/checkpoints/step-000010"):
        with pytest.raises(trimtab.InputError, match="where the run job keeps its own files"):
            trimtab.train(recipe(run={"dir": inner}))
        assert not Path(inner).exists()
