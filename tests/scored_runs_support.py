"""Run folders and sweeps whose held-out scores are written by trimtab's own code."""

from dataclasses import replace
from pathlib import Path

from tests.studio_support import make_run
from trimtab.evaluation.comparison import compare_scores
from trimtab.evaluation.stats import summarize, with_sources
from trimtab.runs.eval_log import EvalLog
from trimtab.runs.folder import RunFolder
from trimtab.runs.formats import current_format
from trimtab.sweeps.folder import SweepFile, SweepRun, write_sweep

RECORD = {"rows": "same"}


def held_out(mean, spread=0.05, metric="loss", sources=None):
    """A score over 40 rows. With `sources`, each named source has an equal part of them, shifted by its value."""
    names = [name for name in sources for _ in range(40 // len(sources))] if sources else [None] * 40
    values = [mean + spread * (-1) ** row + (sources[name] if name else 0) for row, name in enumerate(names)]
    score = replace(summarize(values, metric=metric, is_loss=metric == "loss"), record=RECORD)
    return with_sources(score, names) if sources else score


def scored_run(folder, scores, **summary):
    known = {"format": current_format(), "versions": {"trimtab": "1"}, "eval_record": RECORD}
    known |= {"eval_before": scores[0].mean, "eval_metric": scores[0].metric}
    folder = make_run(folder, **known | {"steps": max(scores)} | summary)
    for step, score in scores.items():
        change = compare_scores(scores[0], score).change if step else None
        EvalLog(RunFolder(folder), RECORD).append(step, score, change)
    return folder


def make_sweep(folder, means_by_rate):
    """Each rate has a final reward for each seed, or the text of an error."""
    runs = []
    for rate, means in means_by_rate.items():
        for seed, mean in enumerate(means):
            values = {"optimizer.lr": rate, "run.seed": str(seed)}
            runs.append(run := SweepRun(name=f"lr={rate},seed={seed}", values=values, digest=""))
            if isinstance(mean, str):
                run.error = mean
            else:
                scores = {0: held_out(0.1, metric="reward"), 3: held_out(mean, metric="reward")}
                scored_run(Path(folder, run.name), scores, recipe=f"optimizer: {{lr: {rate}}}\n")
    write_sweep(Path(folder), SweepFile(runs=runs, vary={"optimizer.lr": list(means_by_rate), "run.seed": ["0"]}))
