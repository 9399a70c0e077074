"""What `check` finds for the algorithms that sample."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from trimtab.commands.check_report import CheckReport, stretches
from trimtab.core.errors import explain_out_of_memory
from trimtab.core.progress import Progress
from trimtab.core.records import Batch, Episode, Metrics
from trimtab.core.text import plural
from trimtab.evaluation.evaluators import teacher_losses
from trimtab.job.job import RunnableJob
from trimtab.planner.plan import ExecutionPlan
from trimtab.preprocess.dataset import PromptDataset
from trimtab.recipe.schema import sampling_params
from trimtab.rollout.batches import RolloutBatches
from trimtab.training.health import HealthMonitor, RewardSignal
from trimtab.training.loop import collect_rollouts
from trimtab.training.placement import load_models_or_replan
from trimtab.training.planning import plan_to_run

_GROUPS, _EPISODES = 4, 8
_SAME_MODEL_NATS = 1e-4


def inspect_samples(
    job: RunnableJob, tasks: PromptDataset, execution: ExecutionPlan, progress: Progress
) -> CheckReport:
    batch, divergences = _sample(job, tasks, execution, progress)
    episodes = [episode for group in batch.groups for episode in group.episodes]
    watch = HealthMonitor(job.recipe.algorithm.spec)
    watch.trends.observe({"step": 1, **batch.metrics})
    if watch.signal:
        watch.signal.observe(batch)
    concerns = list(watch.current_warnings().values())
    if watch.signal:
        promise = _signal(watch.signal)
    elif max(map(abs, divergences)) > _SAME_MODEL_NATS:
        mean = fmean(divergences, [len(episode.completion.ids) for episode in episodes])
        promise = f"the KL divergence from the teacher is about {mean:.3f} nats a token"
    else:
        promise = None
        concerns.insert(0, "Nothing would be learned: the model already answers as its teacher does. Choose another.")
    measures = iter(divergences) if divergences else (episode.reward for episode in episodes)
    groups = [[(episode, next(measures)) for episode in group.episodes] for group in batch.groups]
    findings = CheckReport(
        row={"": [(job.tokenizer.display(episodes[0].prompt_ids.tolist()), False)]},
        lengths={"Prompts": tasks.prompt_lengths, "Completions": [len(e.completion.ids) for e in episodes]},
        remark=f"{batch.metrics['truncated_share']:.0%} of the completions were cut off.",
        groups=[_ranked(group, lowest_first=bool(divergences)) for group in groups],
        measure="teacher KL" if divergences else "rewards",
        promise=promise,
        concerns=concerns,
    )
    return _with_turns(findings, job, episodes, batch.metrics) if job.episode_limits else findings


def _with_turns(findings: CheckReport, job: RunnableJob, episodes: Sequence[Episode], metrics: Metrics) -> CheckReport:
    """The row is the best episode, which shows most of how the environment works."""
    whole = [(episode, episode.sequences) for episode in episodes if episode.sequences]
    _, shown = max(whole, key=lambda pair: (pair[0].reward or 0, len(pair[0].tool_calls)))
    hide = job.inputs.environments.secrets.hide
    counts = [
        f"{metrics['turns']:.1f} turns an episode",
        plural(metrics["tool_calls"], "tool call"),
        plural(metrics["tool_errors"], "error message") + " to the model",
    ]
    return replace(
        findings,
        row={
            f"Sequence {number}" * (len(shown) > 1): [
                (hide(text), own) for text, own in stretches(sample, job.tokenizer)
            ]
            for number, sample in enumerate(shown, start=1)
        },
        lengths={
            "Prompts": [len(episode.prompt_ids) for episode, _ in whole],
            "Turns": [tokens for episode, _ in whole for tokens in episode.turn_tokens],
            "Episodes": [len(sequences[-1].ids) for _, sequences in whole],
        },
        remark=f"{', '.join(counts)}. Of {len(episodes)} episodes, {metrics['truncated_share']:.0%} were cut off, "
        f"{metrics['out_of_turns_share']:.0%} ran out of turns, and {metrics['failed_episodes']} failed.",
    )


def _sample(
    job: RunnableJob, tasks: PromptDataset, execution: ExecutionPlan, progress: Progress
) -> tuple[Batch, list[float]]:
    """A batch as it comes, with no group replaced; and each episode's divergence from the teacher, if there is one."""
    algorithm = job.recipe.algorithm
    groups = max(_GROUPS, _EPISODES // algorithm.group_size)
    few = algorithm.model_copy(update={"rows_per_step": groups, "resample": None})
    batches = RolloutBatches(
        tasks.train, few, sampling_params(job.recipe.sampling), job.inputs.scorer, job.recipe.run.seed
    )
    with (
        explain_out_of_memory("Lower resources.parallel_episodes."),
        load_models_or_replan(job, execution, plan_to_run) as models,
        progress.showing(f"Sampling {plural(groups, 'group')}"),
    ):
        batch = collect_rollouts(1, batches, models.rollouts, models.placement)
        teacher = models.placement.learners.teacher
        alone = [[episode] for group in batch.groups for episode in group.episodes]
        losses = teacher_losses(alone, teacher, job.recipe.sampling.temperature) if teacher else []
        return batch, [loss for loss, _ in losses]


def _signal(watch: RewardSignal) -> str | None:
    if not watch.with_signal:
        return None
    if watch.across_batch:
        return f"rewards range from {watch.lowest:.3g} to {watch.highest:.3g} across the batch"
    return f"rewards differ within {watch.with_signal} of {watch.groups} groups"


def _ranked(group: Sequence[tuple[Episode, float | None]], *, lowest_first: bool) -> list[tuple[Episode, float | None]]:
    return sorted(group, key=lambda pair: (pair[1] is None, (pair[1] or 0) * (1 if lowest_first else -1)))
