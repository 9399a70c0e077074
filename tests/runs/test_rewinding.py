import itertools
import shutil
from pathlib import Path

import pytest

import trimtab
from tests.runs_support import checkpoints, lines, outcome, snapshot, summary
from trimtab.runs.files import StepLog
from trimtab.runs.folder import RunFolder
from trimtab.runs.transactions import complete_rewind, rewind, step_to_resume


@pytest.fixture
def trained(recipe):
    job = recipe(data={"eval": 0.4}, eval={"every": 1}, run={"steps": 3, "save_every": 1, "keep": 3})
    trimtab.train(job)
    return job


def test_going_back_sets_the_later_steps_aside_and_repeats_them_exactly(trained):
    first, before = outcome("run"), snapshot("run")
    for options, message in [({}, "Kept steps: 1, 2, 3"), ({"restart": True}, "only one")]:
        with pytest.raises(trimtab.InputError, match=message):
            trimtab.train(trained, from_step=7, **options)
    assert snapshot("run") == before
    trimtab.train(trained, from_step=1)
    assert outcome("run") == outcome("run/set-aside/1") == first
    assert checkpoints("run/set-aside/1") == [2, 3]
    result = trimtab.train(trained | {"run": trained["run"] | {"steps": 2}}, from_step=2)
    assert (result.eval_after, checkpoints(), len(lines("metrics"))) == (first[2][2]["score"], [1, 2], 2)
    assert outcome("run/set-aside/2") == first


def test_going_back_can_be_cut_short_at_any_rename_and_loses_nothing(trained, monkeypatch):
    class Killed(BaseException):
        pass

    def dying(original, calls, last):
        def call(*arguments):
            if next(calls) == last:
                raise Killed
            return original(*arguments)

        return call

    first = outcome("run")
    for moment in itertools.count(1):  # The first rename is that of the summary, before which nothing has changed.
        name, calls = shutil.copytree("run", f"cut{moment}"), itertools.count()
        with monkeypatch.context() as patch:
            for method in ("rename", "replace"):
                patch.setattr(Path, method, dying(getattr(Path, method), calls, moment))
            try:
                rewind(RunFolder.open(Path(name)), 1)
                break
            except Killed:
                pass
        assert step_to_resume(RunFolder.open(Path(name)), None) == 1
        complete_rewind(RunFolder.open(Path(name)))
        assert (checkpoints(name), len(lines("metrics", name)), summary(name)["steps"]) == ([1], 1, 1)
        assert (outcome(f"{name}/set-aside/1"), checkpoints(f"{name}/set-aside/1")) == (first, [2, 3])
    assert moment > 6


def test_scores_that_are_out_of_order_are_cut_too():
    records = StepLog(Path("evals.jsonl"))
    records.append({"step": step} for step in (0, 2, 4, 0))
    records.drop_after(2)
    assert [line["step"] for line in records.read()] == [0, 2, 0]
