"""What produces a job's scores, as the record that each of them carries."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from trimtab.recipe.env import Environment, Tool
from trimtab.recipe.fingerprints import code_fingerprint, fingerprint
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import decoding, to_tree
from trimtab.training.planning import Job

_SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".ts", ".sh")


def score_record(job: Job) -> dict[str, str]:
    """Return a digest for each part that `runs/score_records.py` names. None depends on where the project lies."""
    recipe, problem = job.recipe, job.problem
    teacher = problem.others.get("teacher") if not recipe.reward else None
    parts = {
        "rows": _rows(job),
        "reward": [job.inputs.scorer.fingerprint, teacher and teacher.fingerprint()],
        "environment": recipe.env and _environment(recipe.env),
        "settings": _settings(recipe),
        "model": [problem.files.fingerprint(), job.codec.fingerprint(), recipe.tuning.dtype],
        "seed": recipe.run.seed,
        "platform": [problem.target.kind, problem.target.name, recipe.resources.fast_path, version("trimtab")],
    }
    return {name: fingerprint(part) for name, part in parts.items()}


def _rows(job: Job) -> list[Any]:
    data, tasks = job.recipe.data, job.tasks
    count = tasks.counts()["eval"]
    count = min(count, job.recipe.eval.limit or count)
    reading = [data.columns, data.ignore, data.reader_version]
    if isinstance(data.eval, float):
        return [tasks.fingerprints["data.train"], data.eval, data.hold_out, reading, count]
    return [tasks.fingerprints["data.eval"], reading, count]


def _settings(recipe: Recipe) -> list[Any]:
    chat = recipe.chat.model_dump(exclude={"template"}, exclude_defaults=True)
    if not recipe.algorithm.samples:
        beta = recipe.algorithm.beta if recipe.algorithm.kind == "dpo" else None
        return [chat, recipe.algorithm.kind, beta, recipe.data.train_on, recipe.data.max_tokens]
    metric = recipe.eval.metric or "reward"
    names = [reward.name for reward in recipe.reward] if metric != "reward" else None
    time_limits = [reward.timeout_seconds for reward in recipe.reward]  # A timeout counts as a failure.
    sampling = to_tree(vars(decoding(recipe.sampling, recipe.eval.sampling)))
    return [chat, recipe.eval.samples, metric, names, time_limits, sampling, recipe.sampling.engine]


def _environment(env: Environment) -> list[Any]:
    settings = env.model_dump(exclude={"use", "args", "tools"})
    return [env.use and code_fingerprint(env.use, "env.use"), dict(env.args), settings, [*map(_tool, env.tools)]]


def _tool(tool: Tool) -> Any:
    """A function counts with its code, and a server with its address or with the scripts that its command names."""
    if tool.use:
        return code_fingerprint(tool.use, "env.tools")
    if tool.url:
        return tool.url
    return [_script_or_word(word, tool.cwd) for word in (tool.command or "", *tool.args)]


def _script_or_word(word: str, folder: str | None) -> bytes | str:
    path = Path(folder or ".", word)
    return path.read_bytes() if word.endswith(_SCRIPT_SUFFIXES) and path.is_file() else word
