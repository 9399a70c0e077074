"""Builds a job's evaluator, with the record of everything that its scores depend on."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from trimtab.evaluation.evaluators import Evaluator, LossEvaluator, RecordedEvaluator, RolloutEvaluator
from trimtab.job.job import RunnableJob
from trimtab.preprocess.dataset import ExampleDataset
from trimtab.recipe.env import EnvConfig, ToolConfig
from trimtab.recipe.fingerprints import code_fingerprint, fingerprint
from trimtab.recipe.schema import Recipe, sampling_params
from trimtab.recipe.stored import to_tree
from trimtab.runs.stages import stages_of_model
from trimtab.training.placement import LoadedModels

_SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".ts", ".sh")


def build_evaluator(job: RunnableJob, models: LoadedModels) -> RecordedEvaluator | None:
    """Return the evaluator of the held-out rows, or None if there are none."""
    recipe, dataset, learners = job.recipe, job.dataset, models.placement.learners
    evaluator: Evaluator
    if dataset.held_out is None:
        return None
    if isinstance(dataset, ExampleDataset):
        evaluator = LossEvaluator(dataset.held_out, recipe.eval, learners.policy, recipe.algorithm.preference_beta)
    else:
        params = sampling_params(recipe.sampling, recipe.eval.sampling)
        teacher = None if recipe.reward else learners.teacher
        evaluator = RolloutEvaluator(models.rollouts, models.placement, dataset.held_out, recipe.eval, params, teacher)
    is_trained_on = dataset.held_out_is_trained_on or _was_learned_by_an_earlier_stage(job)
    return RecordedEvaluator(evaluator, _score_record(job), dataset.held_out_inputs, on_training_rows=is_trained_on)


def _was_learned_by_an_earlier_stage(job: RunnableJob) -> bool:
    """Whether the held-out rows come from the training data of a run that made the starting model."""
    data = job.recipe.data
    share = (data.eval, data.hold_out) if isinstance(data.eval, float) else None
    source = job.dataset.fingerprints["data.train" if share else "data.eval"]
    return any(stage.has_learned(source, share) for stage in stages_of_model(job.files.folder))


def _score_record(job: RunnableJob) -> dict[str, str]:
    """Return a digest for each part that `runs/score_records.py` names. None depends on where the project lies."""
    recipe = job.recipe
    teacher = job.other_models.get("teacher") if not recipe.reward else None
    parts = {
        "rows": _rows(job),
        "reward": [job.inputs.scorer.fingerprint, teacher and teacher.fingerprint()],
        "environment": recipe.env and _environment(recipe.env),
        "settings": _settings(recipe),
        "model": [job.files.fingerprint(), job.tokenizer.fingerprint(), recipe.tuning.dtype],
        "seed": recipe.run.seed,
        "platform": [job.budget.kind, job.budget.name, recipe.resources.fast_path, version("trimtab")],
    }
    return {name: fingerprint(part) for name, part in parts.items()}


def _rows(job: RunnableJob) -> list[Any]:
    data, tasks = job.recipe.data, job.dataset
    count = tasks.counts()["eval"]
    count = min(count, job.recipe.eval.limit or count)
    reading = [data.columns, data.ignore, data.reader_version]
    if isinstance(data.eval, float):
        return [tasks.fingerprints["data.train"], data.eval, data.hold_out, reading, count]
    return [tasks.fingerprints["data.eval"], reading, count]


def _settings(recipe: Recipe) -> list[Any]:
    chat = recipe.chat.model_dump(exclude={"template"}, exclude_defaults=True)
    if not recipe.algorithm.uses_rollouts:
        return [
            chat,
            recipe.algorithm.spec.kind,
            recipe.algorithm.preference_beta,
            recipe.data.train_on,
            recipe.data.max_tokens,
        ]
    metric = recipe.eval.metric or "reward"
    names = [reward.name for reward in recipe.reward] if metric != "reward" else None
    time_limits = [reward.timeout_seconds for reward in recipe.reward]  # A timeout counts as a failure.
    sampling = to_tree(vars(sampling_params(recipe.sampling, recipe.eval.sampling)))
    return [chat, recipe.eval.samples, metric, names, time_limits, sampling, recipe.sampling.engine]


def _environment(env: EnvConfig) -> list[Any]:
    settings = env.model_dump(exclude={"use", "args", "tools"})
    return [env.use and code_fingerprint(env.use, "env.use"), dict(env.args), settings, [*map(_tool, env.tools)]]


def _tool(tool: ToolConfig) -> Any:
    """A function counts with its code, and a server with its address or with the scripts that its command names."""
    if tool.use:
        return code_fingerprint(tool.use, "env.tools")
    if tool.url:
        return tool.url
    return [_script_or_word(word, tool.cwd) for word in (tool.command or "", *tool.args)]


def _script_or_word(word: str, folder: str | None) -> bytes | str:
    path = Path(folder or ".", word)
    return path.read_bytes() if word.endswith(_SCRIPT_SUFFIXES) and path.is_file() else word
