"""Checks that a recipe can continue the run in a folder, and recovers what that run's first start decided."""

from collections.abc import Mapping
from typing import Any

from trimtab.core.errors import InputError
from trimtab.core.fast_paths import PATHS, PathFault
from trimtab.core.settings import ExecutionSettings
from trimtab.job.defaults import stored_layers_version
from trimtab.job.inputs import Inputs
from trimtab.job.job import MODEL_KEYS, RunnableJob
from trimtab.planner.plan import parse_stored_settings
from trimtab.recipe.changes import added_keys, given_keys, refused_changes
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import dotted_items, to_tree
from trimtab.runs.folder import RunFolder
from trimtab.training.resolve import ResumePins, job_to_run, machine_summary


def job_to_resume(inputs: Inputs, folder: RunFolder, checkpoint: int, *, is_chosen: bool = False) -> RunnableJob:
    """Resolve the job that goes on from `checkpoint`, which `is_chosen` if the user named it with `--from-step`."""
    if folder.summary_problem and "fingerprints" not in folder.summary:
        remedy = "Restore it to resume. Its checkpoints can still be exported, and --restart replaces the run."
        raise InputError(folder.summary_problem, remedy=remedy)
    job = job_to_run(inputs, resume_pins(folder, inputs.recipe))
    changes = refused_changes(folder.stored_recipe(), job.recipe, given_keys(inputs.recipe)) or [
        f"the content of {key} has changed" for key in changed_contents(job, folder)
    ]
    keeps_model = folder.has_model() and not is_chosen and not folder.summary.get("rewinding")
    steps_done = max(checkpoint, folder.summary.get("model_step") or 0) if keeps_model else checkpoint
    if job.steps < steps_done:
        changes.append(f"run.steps is {job.steps}, and {steps_done} steps are done already")
    if folder.has_model() and not checkpoint:
        changes.append("it has a trained model, and its checkpoints are gone")
    if changes:
        problem = f"{folder.path} holds a run that this recipe cannot resume: {'; '.join(changes)}."
        raise InputError(problem, remedy="Use --restart to replace that run, or set another run.dir.")
    return job


def resume_pins(folder: RunFolder, recipe: Recipe) -> ResumePins:
    """Return the run's dtype and trained files, and the hub commits of those of its models that the recipe names."""
    stored, summary = folder.stored_recipe(), folder.summary
    is_same_model = (stored.get("model"), stored.get("revision")) == (recipe.model, recipe.revision)
    commits = (summary.get("revision"), summary.get("base_revision")) if is_same_model else (None, None)
    now, then = _other_model_names(to_tree(recipe)), _other_model_names(stored)
    other_commits = summary.get("partner_revisions", {})
    unchanged = {role: commit for role, commit in other_commits.items() if now.get(role) == then.get(role)}
    checkpoints = folder.checkpoints.folder
    results = [path for path in folder.model_files() if path.name in ("adapter_model.safetensors", "config.json")]
    trained_files = {
        "policy": [*checkpoints.glob("step-*/weights.safetensors"), *results],
        "critic": list(checkpoints.glob("step-*/critic_weights.safetensors")),
    }
    tuning = stored["tuning"]
    turned_off = [entry for entry in folder.stored_plan().get("turned_off") or () if entry["path"] in PATHS]
    faults = tuple(PathFault(entry["path"], entry["reason"], entry["model"]) for entry in turned_off)
    layers_version, machine = stored_layers_version(tuning), summary.get("machine")
    lengths = summary.get("rotary_length"), summary.get("longest_prompt", 0)
    return ResumePins(tuning["dtype"], *commits, unchanged, trained_files, layers_version, machine, faults, *lengths)


def changed_contents(job: RunnableJob, folder: RunFolder) -> list[str]:
    """Return the recipe keys whose files or rows differ from those that the run began with."""
    stored = folder.summary.get("fingerprints", {})
    return [key for key, fingerprint in fingerprints(job).items() if stored.get(key) != fingerprint]


def stored_settings(job: RunnableJob, folder: RunFolder) -> ExecutionSettings | None:
    """Return the settings of the run's plan, unless it ran out of memory or the machine or `resources` has changed.

    Reusing them makes a resumed run bit-identical to one that was never stopped.
    """
    if folder.summary.get("machine") != machine_summary(job.budget) or folder.summary.get("out_of_memory"):
        return None
    stored = folder.stored_recipe()
    added = added_keys(stored, job.recipe, given_keys(job.inputs.recipe))
    then, now = (dict(dotted_items(tree.get("resources", {}), "resources.")) for tree in (stored, to_tree(job.recipe)))
    is_unchanged = then == {key: value for key, value in now.items() if key not in added}
    return parse_stored_settings(folder.stored_plan().get("resources", {})) if is_unchanged else None


def fingerprints(job: RunnableJob) -> dict[str, str]:
    """Return a digest of the content behind each recipe key that names a model, a template or rows."""
    return {
        "model": job.files.fingerprint(),
        "chat.template": job.tokenizer.fingerprint(),
        **{MODEL_KEYS[role]: files.fingerprint() for role, files in job.other_models.items()},
        **job.dataset.fingerprints,
    }


def _other_model_names(tree: Mapping[str, Any]) -> dict[str, str | None]:
    algorithm = tree.get("algorithm", {})
    return {"teacher": algorithm.get("teacher"), "critic": algorithm.get("critic", {}).get("model")}
