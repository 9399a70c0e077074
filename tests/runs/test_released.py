"""Run folders that a released trimtab wrote resume, evaluate and export, and give what that release gave.

`write_released.py` made them, in another place, so they also stand for a project that has been moved.
"""

import json
import logging
import shutil
from pathlib import Path

import pytest

import trimtab
from tests.runs.write_released import RECIPES, STORED_STEP, fingerprint, results
from tests.runs_support import lines, snapshot, summary
from trimtab.cli import main
from trimtab.commands.eval import run_eval
from trimtab.core.progress import Progress
from trimtab.recipe.changes import given_keys
from trimtab.recipe.stored import dotted_items
from trimtab.runs.folder import RunFolder
from trimtab.runs.formats import current_format

RELEASE = Path(__file__).with_name("released") / "fb1cf46"
EXPECTED = json.loads((RELEASE / "expected.json").read_bytes())
ONE_PROCESS = ["resources.workers=null", "resources.sharding=null"]
for_every_run = pytest.mark.parametrize("name", RECIPES)


@pytest.fixture(autouse=True)
def _project(tmp_path):
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)


def close_to(values):
    return pytest.approx(values, abs=2e-4)


def open_folder(name):
    return RunFolder.open(Path("runs", name).absolute())


def exported_logits(name, to="hf"):
    main(["export", f"runs/{name}", "--to", to, "--out", "out"])
    return fingerprint("out")


def assert_resumes_as_released(name, overrides):
    settings = dict(dotted_items(open_folder(name).stored_recipe()))
    trimtab.train(trimtab.Recipe.load(f"{name}.yaml", overrides))
    assert f"Resuming after step {STORED_STEP}" in Path("runs", name, "train.log").read_text()
    actual, expected = results(f"runs/{name}"), EXPECTED[name]
    assert actual["samples"] == expected["samples"]
    assert actual["metrics"] == [close_to(line) for line in expected["metrics"]]
    assert actual["evals"] == [close_to(values) for values in expected["evals"]]
    of_the_start = [line for line in lines("evals", f"runs/{name}") if line["step"] == 0]
    assert ["record" in line for line in of_the_start] == [False, True]  # The stored score is not relied on.
    assert exported_logits(name) == close_to(expected["final_logits"])
    assert summary(f"runs/{name}")["format"] == current_format()
    now = dict(dotted_items(open_folder(name).stored_recipe()))
    kept = [
        key for key in settings if not key.startswith(("resources.", "run.steps")) and "/" not in str(settings[key])
    ]
    assert {key: now.get(key) for key in kept} == {key: settings[key] for key in kept}


@pytest.mark.parametrize(
    "name", ["grpo", *(pytest.param(n, marks=pytest.mark.slow) for n in ("ppo", "sft", "sharded"))]
)
def test_it_resumes_to_the_result_that_its_release_gave(name):
    assert_resumes_as_released(name, ONE_PROCESS)


@pytest.mark.slow
@pytest.mark.xdist_group("ray")
def test_a_sharded_checkpoint_resumes_on_sharded_workers():
    pytest.importorskip("ray")
    assert_resumes_as_released("sharded", [])


@pytest.mark.parametrize("name", ["grpo", "ppo", "sft", pytest.param("sharded", marks=pytest.mark.slow)])
def test_it_scores_the_same_held_out_rows_the_same(name):
    before = snapshot("runs")
    score = run_eval(f"runs/{name}", None, screen=logging.NullHandler(), progress=Progress()).score
    _, at_stored_step, _ = EXPECTED[name]["evals"]
    assert list(score.values) == close_to(at_stored_step)
    assert snapshot("runs") == before


@for_every_run
def test_it_exports_the_same_model(name):
    before = snapshot("runs")
    assert exported_logits(name) == close_to(EXPECTED[name]["stored_logits"])
    assert snapshot("runs") == before


@for_every_run
def test_the_migration_finds_the_keys_that_were_given(name):
    """Format 1 did not record them. A key that was given its default value counts as not given."""
    given = {*given_keys(trimtab.Recipe.load(f"{name}.yaml"))}
    actual = set(open_folder(name).given_keys())
    assert actual - given <= {"tuning.dtype", "trust_remote_code"}
    assert given - actual <= {"algorithm.name"}


def test_a_key_deleted_from_its_recipe_is_still_refused():
    with pytest.raises(trimtab.InputError, match=r"algorithm\.kl_coef was 0\.05, and is now 0\.0\."):
        trimtab.train(trimtab.Recipe.load("grpo.yaml", ["algorithm.kl_coef=null"]))


def test_a_job_exported_from_it_holds_out_the_same_rows_under_another_default(monkeypatch):
    from trimtab.commands import export_job

    load = trimtab.Recipe.load

    def load_with_another_default(*arguments):
        recipe = load(*arguments)
        data = recipe.data.model_copy(update={"hold_out": "last"})
        data.model_fields_set.remove("hold_out")
        return recipe.model_copy(update={"data": data})

    monkeypatch.setattr(trimtab.Recipe, "load", load_with_another_default)
    assert export_job.load_job_recipe("runs/sft", []).data.hold_out == "random"
