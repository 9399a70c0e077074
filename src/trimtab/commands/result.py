"""`Result`, through which Python reads and uses a run. Opening one imports no torch."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from trimtab.commands import charts
from trimtab.commands.notebook import python_display
from trimtab.core.errors import InputError
from trimtab.core.frames import plain_rows
from trimtab.core.nested import get_nested
from trimtab.core.text import format_number, plural, printable
from trimtab.recipe.algorithm_specs import ALGORITHMS
from trimtab.recipe.fields import IN_MEMORY
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import to_tree
from trimtab.recipe.variables import Secrets
from trimtab.recipe.yaml_io import parse_override
from trimtab.runs.folder import RunFolder
from trimtab.runs.lock import find_lock_holder
from trimtab.runs.log import RunLog, redact_errors
from trimtab.runs.saved_run import find_run, holds_run
from trimtab.runs.transactions import readable_run

log = logging.getLogger(__name__)

LogLine = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class _Origin:
    """How a `Result` was opened, and what it needs beside its public fields."""

    name: str
    """The run as the commands take it. A recipe's name gives the consent to run its code, and a folder's does not."""
    recipe: Recipe | None
    """The recipe that was trained in this process, with the functions and rows that the folder cannot store."""
    summary: Mapping[str, Any]
    main_metric: str


@dataclass(frozen=True, kw_only=True)
class Result:
    """A run's scores, logs and model, as they were when `train` or `load` returned."""

    dir: Path
    """The run folder."""
    model_dir: Path
    """The trained model or adapter with its tokenizer, which transformers or peft can load once the run has ended."""
    status: str
    """`finished`, `stopped`, `running`, `interrupted`, `failed` or `killed`."""
    steps: int
    eval_before: float | None
    """The held-out score before training: the mean reward, the loss or `eval.metric`. None if nothing was held out."""
    eval_after: float | None
    warnings: tuple[str, ...]
    metrics: Sequence[LogLine] = field(repr=False, compare=False)
    """The lines of `metrics.jsonl`, one per step."""
    evals: Sequence[LogLine] = field(repr=False, compare=False)
    """The lines of `evals.jsonl` that can be compared with its latest, one per evaluated step."""
    _origin: _Origin = field(repr=False, compare=False)

    @property
    def sources(self) -> dict[str, LogLine]:
        """Each named source's latest held-out `score`, with its `interval`, its score `before` and its `change`."""
        first, latest = (
            (self.evals[0].get("sources", {}), self.evals[-1].get("sources", {})) if self.evals else ({}, {})
        )
        return {name: {"before": first[name]["score"], **part} for name, part in latest.items()}

    @cached_property
    def samples(self) -> Sequence[LogLine]:
        """The lines of `samples.jsonl`: some of each RL step's completions. The file is read on first use."""
        return [line for line in self._folder().samples.read() if line["step"] <= self.steps]

    @cached_property
    def eval_samples(self) -> Sequence[LogLine]:
        """The lines of `eval_samples.jsonl`: the held-out completions of the first, best and latest evaluation."""
        return [line for line in self._folder().eval_samples.read() if line["step"] <= self.steps]

    def generate(self, prompts: Any, overrides: Iterable[str] = (), *, step: int | str | None = None) -> list[str]:
        """Return the model's answer to each prompt, in order. It is greedy, unless an override sets a temperature.

        A prompt is a text, a list of messages or a row with the run's columns. `prompts` may also be a DataFrame.
        """
        rows = plain_rows(prompts)
        if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
            remedy = "Pass a list, even of one prompt, or a DataFrame."
            raise InputError(f"a {type(rows).__name__} is not a list of prompts.", key="prompts", remedy=remedy)
        recipe = self._origin.recipe
        row_map = recipe.data.map if recipe and callable(recipe.data.map) else None
        with self._working("Generating"):
            from trimtab.inference.answers import generate_texts

            return generate_texts(self._origin.name, rows, overrides, _step_name(step), row_map)

    def evaluate(
        self, rows: Any = None, reward: Any = None, overrides: Iterable[str] = (), *, step: int | str | None = None
    ) -> LogLine:
        """Score the model on `rows` by `reward`, which default to the run's own.

        Returns a line like those of `evals`, with each completion and its reward under `samples`.
        """
        from trimtab.commands.eval import run_eval

        overrides = [overrides] if isinstance(overrides, str) else list(overrides)
        values = {key: value for key, value in (("data.eval", rows), ("reward", reward)) if value is not None}
        if self._origin.recipe:
            values = _unstored_values(self._origin.recipe, values, overrides) | values
        _require_unstored(self._folder().stored_recipe(), dict(map(parse_override, overrides)) | values)
        with python_display(prints_log=False) as (screen, progress), _naming_arguments():
            evaluation = run_eval(
                self._origin.name,
                _step_name(step),
                overrides=overrides,
                values=values,
                screen=screen,
                progress=progress,
            )
        return {**evaluation.line, "samples": evaluation.samples}

    def export(
        self,
        to: str,
        out: str | os.PathLike[str] | None = None,
        *,
        step: int | str | None = None,
        dtype: str | None = None,
        quantize: str | None = None,
        force: bool = False,
    ) -> Path:
        """Export the model as `trimtab export` does, print how to use it, and return the path that was written."""
        with self._working("Exporting"):
            from trimtab.commands.export import run_export

            report = run_export(
                self._origin.name,
                to=to,
                out=None if out is None else os.fspath(out),
                step=_step_name(step),
                dtype=dtype,
                quantize=quantize,
                force=force,
            )
            for warning in report.warnings:
                log.warning("%s", warning)
        print(printable("\n".join(report.lines)))
        return report.path

    @contextmanager
    def _working(self, activity: str) -> Iterator[None]:
        """Check that the folder still holds this run, and show an activity and its warnings, without secrets."""
        secrets = Secrets.of(self._folder().stored_recipe())
        with (
            python_display(prints_log=False) as (screen, progress),
            RunLog(screen, secrets),
            redact_errors(secrets),
            _naming_arguments(),
        ):
            progress.set_activity(activity)
            yield

    def _folder(self) -> RunFolder:
        """Open the run's folder, but refuse it if this result no longer describes what it holds."""
        folder, before = _open_folder(self.dir), self._origin.summary
        is_same_run = folder.summary.get("tracking_id") == before.get("tracking_id")
        if not is_same_run or (self.status != "running" and folder.summary.get("steps") != before.get("steps")):
            problem = f"{self.dir} has been trained again since this result was made."
            raise InputError(problem, remedy="Use the newer result, or call trimtab.load on the folder.")
        return folder

    def _repr_html_(self) -> str:
        summary, metric = self._origin.summary, self._origin.main_metric
        eval_metric = f"Held-out {summary.get('eval_metric') or 'score'}"
        if summary.get("eval_on_training_rows"):
            eval_metric += " (includes training rows)"
        title = f"<b>{charts.html_text(self.dir.name)}</b> · "
        title += charts.html_text(f"{self.status}, {plural(self.steps, 'step')}")
        training, held_out = charts.curve_of(self.metrics, metric), charts.curve_of(self.evals, "score")
        return charts.html_block(
            *(f"<div>{line}</div>" for line in (title, *map(charts.html_text, self._score_lines(eval_metric)))),
            charts.line_chart(f"Training {metric.replace('_', ' ')}", training, self.steps, charts.TRAINING_COLOR),
            charts.line_chart(f"{eval_metric}, with 95% intervals", held_out, self.steps, charts.HELD_OUT_COLOR),
            charts.html_warnings(filter(None, [*self.warnings, summary.get("error")])),
        )

    def _score_lines(self, label: str) -> Iterator[str]:
        scores = [f"{score:.3f}" for score in (self.eval_before, self.eval_after) if score is not None]
        verdict = "before training" if self.eval_after is None else self._origin.summary.get("eval_verdict")
        if scores:
            yield f"{label}: {' → '.join(scores)}" + (f" ({verdict})" if verdict else "")
        for name, part in self.sources.items():
            yield f"{name}: {format_number(part['before'])} → {format_number(part['score'])}"
        if caveat := self._origin.summary.get("eval_caveat"):
            yield caveat


def open_result(name: str, recipe: Recipe | None = None) -> Result:
    """Read a run that is named by its folder or its recipe. `recipe` is given if this process has just trained it."""
    path = find_run(name)[0]
    is_live = find_lock_holder(path) is not None  # Read first: a run writes its last summary before it unlocks.
    folder = _open_folder(path)
    summary: Mapping[str, Any] = folder.summary
    metrics, scores = list(folder.metrics.read()), list(folder.evals.read())
    evals = {line["step"]: line for line in scores if line.get("settings") == scores[-1].get("settings")}
    status, steps, warnings = summary.get("status", "running"), summary.get("steps"), summary.get("warnings")
    if folder.summary_problem or not isinstance(steps, int):  # The summary's backup does not follow the steps.
        steps = max((line["step"] for line in metrics), default=0)
    warnings = [*(warnings if isinstance(warnings, list) else ()), *filter(None, [folder.summary_problem])]
    # The name is made absolute, since the working directory may change.
    origin_name = str(path if path.samefile(name) else Path(name).absolute()) if Path(name).exists() else name
    return Result(
        dir=path,
        model_dir=path / folder.model.name,
        status="killed" if status == "running" and not is_live else status,
        steps=steps,
        eval_before=_score(summary.get("eval_before")),
        eval_after=_score(summary.get("eval_after")),
        warnings=tuple(warnings),
        metrics=metrics,
        evals=[evals[step] for step in sorted(evals)],
        _origin=_Origin(name=origin_name, recipe=recipe, summary=summary, main_metric=_main_metric(folder)),
    )


def _unstored_values(recipe: Recipe, values: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Return the rows and functions that scoring needs and a run folder lacks, unless the caller has replaced them."""
    given = dict(map(parse_override, overrides)) | dict(values)
    data = recipe.data
    needed = {"data.eval": data.eval, "data.map": data.map, "reward": recipe.reward, "env": recipe.env}
    if isinstance(given.get("data.eval", data.eval), float):
        needed["data.train"] = data.train
    unstored = {key: value for key, value in needed.items() if key not in given and IN_MEMORY in str(to_tree(value))}
    if "data.eval" not in given and isinstance(data.eval, tuple) and IN_MEMORY in str(to_tree(data.own_rewards)):
        rewards = [data.own_rewards.get(key, ()) for key in data.reward_keys("data.eval")]
        unstored["data.eval"] = [
            s.model_copy(update={"reward": own}) for s, own in zip(data.eval, rewards, strict=True)
        ]
    for key in given:
        if (section := next((name for name in unstored if key.startswith(f"{name}.")), None)) is not None:
            problem = f"{section} was passed from Python, so it can only be replaced whole."
            raise InputError(problem, key=key, remedy="Remove the override.")
    if "reward" in unstored and recipe.eval.metric and "eval.metric" not in given:  # A new reward would reset it.
        unstored["eval.metric"] = recipe.eval.metric
    return unstored


def _require_unstored(stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Ask for the rows or the reward that came from Python, by the name of the argument that takes them."""
    held_out = given.get("data.eval", get_nested(stored, "data", "eval"))
    rows_key = "train" if isinstance(held_out, float) else "eval"
    if f"data.{rows_key}" not in given and f"{IN_MEMORY} rows>" in str(get_nested(stored, "data", rows_key)):
        problem = "The run's rows were passed from Python, and are not stored."
        raise InputError(problem, remedy="Pass the rows to score, as in evaluate(rows).")
    if not any(key.partition(".")[0] == "reward" for key in given) and IN_MEMORY in str(stored.get("reward")):
        problem = "The run's reward was passed from Python, and is not stored."
        raise InputError(problem, remedy="Pass it again, as in evaluate(reward=function).")


@contextmanager
def _naming_arguments() -> Iterator[None]:
    """Make an error about a command's option, such as `--step`, name the method's argument."""
    try:
        yield
    except InputError as error:
        error.key = error.key and error.key.removeprefix("--")
        raise


def _open_folder(path: Path) -> RunFolder:
    if not holds_run(path):
        remedy = f"Did you mean {path.parent}?" if holds_run(path.parent) else "Train first, or name the run's folder."
        raise InputError(f"{path} holds no trimtab run.", remedy=remedy)
    return readable_run(RunFolder.open(path))


def _main_metric(folder: RunFolder) -> str:
    try:
        return ALGORITHMS[folder.stored_recipe()["algorithm"]["name"]].main_metric
    except (InputError, KeyError, TypeError):  # The logs are still worth reading.
        return "loss"


def _score(value: Any) -> float | None:
    return value if isinstance(value, int | float) else None


def _step_name(step: int | str | None) -> str | None:
    return None if step is None else str(step)
