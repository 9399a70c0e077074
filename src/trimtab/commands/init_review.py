"""What `trimtab init` and the studio say about a new recipe: its choices, its review and its warnings."""

from trimtab.commands.init import RecipeBuilder
from trimtab.commands.init_goal import NO_REWARD, Goal
from trimtab.commands.init_presets import PresetOffer, describe_capacity, dropped_row_warnings
from trimtab.core.plan import Plan
from trimtab.core.text import format_bytes, format_count, format_seconds, plural
from trimtab.recipe.algorithm_specs import RowFormat

ALGORITHM_DESCRIPTIONS = {
    "sft": "Imitate the rows' answers, or their text",
    "grpo": "Learn by trial from a reward",
    "dpo": "Prefer each row's chosen answer to its rejected one",
}
_REWARD_DESCRIPTIONS = {
    "exact": "The reply is the row's answer and nothing else (accuracy)",
    "contains": "The reply includes the row's answer",
    "math": "The reply reaches the row's answer, a number or a formula",
    "json": "The reply is JSON: the row's answer, if it has one",
    "code": "The reply is a Python program that passes the row's tests",
    "regex": "The reply matches a regular expression",
    "length": "The reply has a given length",
    "judge": "A model at an OpenAI-compatible endpoint rates the reply",
    "function": "A Python function of your own scores the reply",
}
METHOD_NAMES = {"lora": "LoRA", "qlora": "QLoRA"}


def reward_descriptions(algorithm: str) -> dict[str, str]:
    """Return the rewards to choose from. Only RL needs one."""
    if Goal(algorithm).rows == RowFormat.PROMPTS:
        return _REWARD_DESCRIPTIONS
    return {NO_REWARD: "Their loss, with no reward"} | _REWARD_DESCRIPTIONS


def review_lines(builder: RecipeBuilder, offer: PresetOffer) -> dict[str, str]:
    size, plan = offer.fitted.size, offer.fitted.plan
    recipe, rows = offer.fitted.job.recipe, offer.fitted.job.row_stats
    batch = plural(size.rows_per_step, "row")
    if recipe.algorithm.uses_rollouts:
        batch += f" × {recipe.algorithm.group_size} completions"
    return {
        "Model": f"{builder.model} ({format_count(plan.parameters)} parameters)",
        "Data": f"{builder.data}: {rows.train:,} to train on, {rows.held_out:,} held out",
        "Goal": str(builder.goal),
        "Tuning": f"{METHOD_NAMES[size.method]} of rank {recipe.tuning.rank}, learning rate {recipe.optimizer.lr:g}",
        "Steps": f"{size.steps:,}, each of {batch} of up to {size.tokens:,} tokens",
        "Memory": f"{'Roughly ' if plan.rough else ''}{format_bytes(plan.peak_bytes)} on {describe_capacity(plan)}",
        "Time": f"Roughly {format_seconds(max(1, plan.run_seconds))}, at {steps_per_hour(plan)} steps per hour",
    }


def review_warnings(builder: RecipeBuilder, offer: PresetOffer) -> list[str]:
    warnings = list(offer.fitted.plan.notes)
    if builder.similar_labels:
        groups = "; ".join(" and ".join(f'"{label}"' for label in group) for group in builder.similar_labels)
        warnings.append(f"These labels differ only in case or spacing: {groups}. Spell each in one way in the data.")
    warnings += dropped_row_warnings(offer.fitted.job)
    if not offer.fitted.job.row_stats.held_out:
        warnings.append("One row is too few to hold any out, so the run will report no score.")
    if not builder.files.has_tokenizer or not (builder.files.commit or builder.files.weight_files()):
        warnings.append("To train, the model's folder needs its weights and its tokenizer.")
    return warnings


def steps_per_hour(plan: Plan) -> str:
    rate = float(f"{3600 / plan.step_seconds:.2g}")
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:g}"
