"""Listing, starting and resuming runs, and wording their scores, without a browser."""

import gc
import json
import shutil
import sys
import time
from pathlib import Path

import pytest

from tests.scored_runs_support import held_out, make_sweep, scored_run
from tests.studio_support import make_run
from trimtab.core.errors import InputError
from trimtab.core.records import EvalResult
from trimtab.evaluation.comparison import compare_scores
from trimtab.evaluation.format import describe_change, describe_score, source_table
from trimtab.recipe.schema import Recipe
from trimtab.runs.folder import RunFolder
from trimtab.studio.pages.sweep import sweep_comparison_url
from trimtab.studio.run_actions import dismiss_start, name_to_start, resume_run, unused_run_name
from trimtab.studio.run_index import RunIndex
from trimtab.studio.run_reader.metric_names import metric_meaning, metric_title
from trimtab.studio.views.dialogs import parse_step_count

RELEASE = Path(__file__).parents[1] / "runs/released/fb1cf46"
REFUSED = "import sys; print('Loading'); sys.exit('Error: data.train: no such file.')"
WAITS = "import time; time.sleep(600)"


def scores_of(name, root="runs"):
    runs = RunIndex(root)
    return runs.scores(name, runs.overview(name).summary)


def wait_for_end(runs, name):
    while runs.launcher.holder(name):
        time.sleep(0.01)


@pytest.fixture
def start(monkeypatch):
    """Starts a Python program in place of `trimtab train`, and returns the index that started it."""
    started = []

    def run(name, program):
        monkeypatch.setattr("trimtab.studio.launcher._TRIMTAB", [sys.executable, "-S", "-c", program])
        (runs := RunIndex("runs")).launcher.train(name, Path("a.yaml"), runs.folder(name))
        started.append((runs, name))
        return runs

    yield run
    for runs, name in started:
        if holder := runs.launcher.holder(name):
            holder.process.kill()
            wait_for_end(runs, name)


def test_a_stopped_run_shows_its_latest_score_with_its_metric_direction_and_step():
    scored_run("runs/a", {0: held_out(0.715), 2: held_out(0.5), 4: held_out(0.308)}, status="interrupted", steps=5)
    scores = scores_of("a")
    assert (scores.means, scores.caption) == ("0.715 → 0.308", "Held-out loss at step 4 (lower is better)")
    assert (scores.verdict, scores.tone) == ("better", "good")


def test_a_run_with_only_its_first_score_says_that_it_is_untrained():
    scored_run("runs/a", {0: held_out(0.715, metric="reward")}, status="interrupted", steps=5)
    assert scores_of("a").caption == "Held-out reward at step 0, before training (higher is better)"
    assert (scores_of("a").means, scores_of("a").change) == ("0.715", "")


def test_a_small_change_keeps_its_digits_in_the_terminal_and_in_the_studio():
    change = EvalResult(-0.0048, (-0.0054, -0.0041), 64, "loss", is_loss=True)
    words = "-0.0048 (95% interval -0.0054 to -0.0041)"
    assert describe_score(change, "+.3f", with_rows=False) == words
    assert "fell by 0.0048" in describe_change(change)
    stored = {"score": change.mean, "interval": change.interval}
    make_run("runs/a", eval_before=10.7948, eval_after=10.79, eval_metric="loss", eval_change=stored)
    assert scores_of("a").change == words
    scored_run("runs/b", {0: held_out(10.7948), 3: held_out(10.79, 0.052)})
    assert scores_of("b").change == "-0.0048 (95% interval -0.0054 to -0.0042)"


def test_each_source_has_the_cells_that_the_terminal_prints():
    before = held_out(0.3, metric="reward", sources={"math": 0, "code": 0})
    after = held_out(0.3, 0.06, metric="reward", sources={"math": 0.5, "code": -0.1})
    scored_run("runs/a", {0: before, 3: after})
    scores = scores_of("a")
    printed = source_table(after, compare_scores(before, after))
    assert [" ".join(row).split() for row in scores.sources] == [line.split() for line in printed]
    assert [row[-1] for row in scores.sources] == ["Verdict", "better", "worse"]
    assert (scores.tone, scores.conclusion.endswith('On "code", the model got worse.')) == ("warning", True)
    assert RunIndex("runs").tail("a")[1].lines("code")[-1]["score"] == pytest.approx(0.2)


@pytest.mark.parametrize(
    "damage",
    [
        {"step": "x"},
        {"score": "x"},
        {"interval": [1]},
        {"values": [1]},
        {"sources": {"a": 1}},
        {"others": []},
        {"count": "x"},
    ],
)
def test_a_damaged_evaluation_gets_a_warning_and_the_summarys_scores(damage):
    file = scored_run("runs/a", {0: held_out(0.7), 3: held_out(0.3)}, eval_after=0.3) / "evals.jsonl"
    first, last = file.read_text().splitlines()
    file.write_text(f"{first}\n{json.dumps(json.loads(last) | damage)}\n")
    assert scores_of("a").means == "0.700 → 0.300"
    assert "damaged" in RunIndex("runs").tail("a")[2][0]


def test_a_run_whose_summary_is_damaged_opens_from_its_backup_as_in_the_terminal():
    folder = scored_run("runs/a", {0: held_out(0.7), 3: held_out(0.3)})
    RunFolder.open(folder).update_summary()
    (folder / "summary.json").write_text("{")
    runs = RunIndex("runs")
    assert (runs.overview("a").state, scores_of("a").means) == ("finished", "0.700 → 0.300")
    assert "its backup is used" in runs.tail("a")[2][0]


def test_a_start_that_fails_after_the_studio_has_closed_is_listed_with_its_error(start):
    start("a", f"import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)\n{REFUSED}")
    reopened = RunIndex("runs")
    assert (reopened.names(), reopened.overview("a").state) == (["a"], "starting")
    Path("go").touch()
    wait_for_end(reopened, "a")
    overview = reopened.overview("a")
    assert (reopened.names(), overview.state, overview.problem) == (["a"], "failed", "data.train: no such file.")
    assert unused_run_name(reopened, "a") == "a"
    dismiss_start(reopened, "a")
    assert (reopened.names(), [path.name for path in Path("runs").rglob("*")]) == ([], [".studio"])


def test_a_refused_start_leaves_a_runs_row_and_is_forgotten_once_the_run_goes_on(start):
    summary = make_run("runs/a", eval_before=0.1, eval_after=0.9) / "summary.json"
    before = RunIndex("runs").overview("a")
    wait_for_end(runs := start("a", REFUSED), "a")
    overview = runs.overview("a")
    assert (overview.state, overview.summary, overview.problem) == ("finished", before.summary, None)
    assert overview.failed_start == "data.train: no such file."
    summary.write_text(summary.read_text())
    assert runs.overview("a").failed_start is None


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_a_run_that_is_stopped_while_it_starts_says_so(start, ending):
    runs = start("a", WAITS)
    Path("runs/a/.lock").touch()
    getattr(runs.launcher.holder("a").process, ending)()
    wait_for_end(runs, "a")
    for index in (runs, RunIndex("runs")):
        assert (index.names(), index.overview("a").state) == (["a"], "not started")
        assert index.overview("a").problem == "Stopped before it began."


def test_a_run_that_is_killed_in_a_terminal_while_it_starts_says_so():
    Path("runs/a").mkdir(parents=True)
    Path("runs/a/.lock").touch()
    Path("runs/a/.owner").write_text("process 1 on elsewhere")
    assert RunIndex("runs").overview("a").problem == "Stopped before it began."


def test_a_failed_run_whose_folder_is_deleted_leaves_the_list(start):
    wait_for_end(runs := start("a", REFUSED), "a")
    shutil.rmtree("runs/a")
    assert (runs.names(), runs.overview("a").state) == ([], "missing")


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("job/model/x", "keeps its own files"),
        ("job/checkpoints", "keeps its own files"),
        ("job/recipe.yaml/x", "Choose another name"),
        ("sweep", "holds other files"),
        ("a/b/c/d/e", "1 to 4 folder names"),
        ("${HOME}", "1 to 4 folder names"),
        ("x" * 300, "too long"),
    ],
)
def test_a_name_that_could_not_be_listed_is_refused(typed, words):
    make_run("runs/job", versions={"trimtab": "1"})
    make_sweep("runs/sweep", {"0.1": [0.5]})
    with pytest.raises(InputError, match=words):
        name_to_start(RunIndex("runs"), typed)
    assert name_to_start(RunIndex("runs"), " job\\lr-0.01/ ") == "job/lr-0.01"


def test_a_page_keeps_its_reader_however_many_other_runs_are_opened():
    runs = RunIndex("runs")
    for number in range(12):
        make_run(f"runs/{number}")
    held = runs.tail("0")[0]
    for number in range(1, 12):
        runs.tail(str(number))
    gc.collect()
    assert runs.tail("0")[0] is held


@pytest.mark.parametrize(("name", "metric"), [("grpo", "reward"), ("ppo", "reward"), ("sft", "loss")])
def test_a_moved_run_of_the_first_release_opens_whole_and_resumes_with_its_new_paths(name, metric, monkeypatch):
    shutil.copytree(RELEASE, "moved project")
    for file in Path("moved project/runs").glob("*/recipe.yaml"):  # The old place must not exist.
        file.write_text(file.read_text().replace("/tmp/trimtab-stored-runs", str(Path("gone").absolute())))
    runs, project = RunIndex("moved project/runs"), Path("moved project").resolve()
    metrics, evals, warnings = runs.tail(name)
    assert (runs.overview(name).summary.steps, metrics.main_metric(), warnings) == (2, metric, [])
    assert (scores_of(name, runs.root).label, evals.lines()[0]["step"]) == (f"Held-out {metric}", 0)
    assert runs.stored_recipe(name)["model"] == str(project / "base")

    commands = []
    monkeypatch.setattr(runs.launcher, "train", lambda _, file, __, *overrides: commands.append((file, overrides)))
    resume_run(runs, name, "run.steps=9")
    recipe = Recipe.load(*commands[0])
    assert (recipe.model, recipe.run.steps) == (str(project / "base"), 9)
    assert recipe.data.train[0].path == str(project / "rows.jsonl")
    assert all(reward.use == f"{project}/score.py:letters" for reward in recipe.reward or ())


@pytest.mark.parametrize(("root", "sweep"), [("runs", "lr"), ("runs/lr", "")])
def test_a_sweep_is_found_under_the_runs_folder_or_as_that_folder(root, sweep):
    make_sweep("runs/lr", {"0.1": [0.3] * 3, "0.2": [0.5] * 3, "0.3": [0.9] * 3})
    runs = RunIndex(root)
    names, sweeps = runs.runs_and_sweeps()
    assert (sorted(names), sweeps) == (runs.sweep_runs(sweep), [sweep])
    assert runs.sweep_table(sweep).rows[0].values == {"optimizer.lr": "0.3"}
    url = sweep_comparison_url(sweep, runs.sweep(sweep))
    assert (url.count("run="), url.count("seed%3D0")) == (3, 3)


def test_a_sweeps_table_reads_nothing_outside_the_runs_folder():
    make_sweep("runs/lr", {"0.1": [0.3]})
    file = Path("runs/lr/lr=0.1,seed=0/evals.jsonl")
    file.symlink_to(file.rename("outside.jsonl").absolute())
    with pytest.raises(InputError, match="leads out of"):
        RunIndex("runs").sweep_table("lr")


def test_steps_may_be_typed_as_the_pages_write_them():
    assert [parse_step_count(typed, 5) for typed in ("1,000", " 1000 ", "1 000", "1_000")] == [1000] * 4
    for typed in ("1,5", "1.000", "4", "-7", "", "²", "9" * 30):
        with pytest.raises(InputError, match="5 or more"):
            parse_step_count(typed, 5)


def test_a_metric_is_named_with_its_source_and_what_it_measures():
    assert metric_title("source/my_math/teacher_kl") == "Training teacher KL on my_math"
    assert metric_title("reward/my_kl") == "reward/my_kl"
    assert metric_meaning("source/my_math/truncated_share") == "fraction of completions that hit a token limit"
