"""What an earlier start of a run has fixed, and whether a recipe can go on from it."""

from collections.abc import Mapping
from typing import Any

from trimtab.core.errors import InputError
from trimtab.core.records import Knobs
from trimtab.job.inputs import Inputs
from trimtab.planner.plan import knobs_from
from trimtab.recipe.changes import added_keys, given_keys, refused_changes
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import leaves, to_tree
from trimtab.runs.folder import RunFolder
from trimtab.training.planning import Job, Settled, prepare
from trimtab.training.resolve import PARTNER_KEYS


def resumed_job(inputs: Inputs, folder: RunFolder, checkpoint: int, *, is_chosen: bool = False) -> Job:
    """Prepare the job that goes on from `checkpoint`, which `is_chosen` if the user named it with `--from-step`."""
    if folder.summary_problem and "fingerprints" not in folder.summary:
        raise InputError(
            f"{folder.summary_problem} Restore it to resume. Its checkpoints can still be exported, and --restart "
            "replaces the run."
        )
    job = prepare(inputs, settled_by(folder, inputs.recipe))
    changes = refused_changes(folder.stored_recipe(), job.recipe, given_keys(inputs.recipe)) or [
        f"the content of {key} has changed" for key in changed_contents(job, folder)
    ]
    keeps_model = folder.has_model() and not is_chosen and not folder.summary.get("rewinding")
    done = max(checkpoint, folder.summary.get("model_step") or 0) if keeps_model else checkpoint
    if job.steps < done:
        changes.append(f"run.steps is {job.steps}, and {done} steps are done already")
    if folder.has_model() and not checkpoint:
        changes.append("it has a trained model, and its checkpoints are gone")
    if changes:
        raise InputError(
            f"{folder.path} holds a run that this recipe cannot resume: {'; '.join(changes)}. "
            "Use --restart to replace that run, or set another run.dir."
        )
    return job


def settled_by(folder: RunFolder, recipe: Recipe) -> Settled:
    stored, summary = folder.stored_recipe(), folder.summary
    same_model = (stored.get("model"), stored.get("revision")) == (recipe.model, recipe.revision)
    commits = (summary.get("revision"), summary.get("base_revision")) if same_model else (None, None)
    now, then = _partner_names(to_tree(recipe)), _partner_names(stored)
    partners = {
        role: commit for role, commit in summary.get("partner_revisions", {}).items() if now.get(role) == then.get(role)
    }
    return Settled(stored["tuning"]["dtype"], *commits, partners)


def changed_contents(job: Job, folder: RunFolder) -> list[str]:
    stored = folder.summary.get("fingerprints", {})
    return [key for key, fingerprint in fingerprints(job).items() if stored.get(key) != fingerprint]


def stored_knobs(job: Job, folder: RunFolder) -> Knobs | None:
    """The same plan gives the same bits, so it stays unless it failed, or the machine or `resources` has changed."""
    if folder.summary.get("machine") != machine_of(job) or folder.summary.get("out_of_memory"):
        return None
    stored = folder.stored_recipe()
    added = added_keys(stored, job.recipe, given_keys(job.inputs.recipe))
    then = dict(leaves(stored.get("resources", {}), "resources."))
    now = {
        key: value for key, value in leaves(to_tree(job.recipe).get("resources", {}), "resources.") if key not in added
    }
    return knobs_from(folder.stored_plan().get("resources", {})) if now == then else None


def fingerprints(job: Job) -> dict[str, str]:
    return {
        "model": job.problem.files.fingerprint(),
        "chat.template": job.codec.fingerprint(),
        **{PARTNER_KEYS[role]: files.fingerprint() for role, files in job.problem.others.items()},
        **job.tasks.fingerprints,
    }


def machine_of(job: Job) -> dict[str, Any]:
    target = job.problem.target
    return {"device": target.kind, "name": target.name, "memory_bytes": (target.device or target.host).memory_bytes}


def _partner_names(tree: Mapping[str, Any]) -> dict[str, str | None]:
    algorithm = tree.get("algorithm", {})
    return {"teacher": algorithm.get("teacher"), "critic": algorithm.get("critic", {}).get("model")}
