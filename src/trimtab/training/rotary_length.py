"""Chooses the sequence length that selects a LongRoPE model's rotary table, once for the whole run."""

from collections.abc import Iterator

from trimtab.core.errors import InputError
from trimtab.job.job import RunnableJob
from trimtab.models.spec import read_model_spec, short_table_length
from trimtab.preprocess.dataset import ExampleDataset


def rotary_length(job: RunnableJob, planned_length: int) -> int:
    """Return a length that selects the same tables as the longest training sequence, whatever evaluation needs.

    `planned_length` is the plan's upper bound, which covers evaluation too, and may be far above any real sequence.
    """
    if job.trained_rotary_length:
        return job.trained_rotary_length
    other_specs = [read_model_spec(files, job.recipe.trust_remote_code) for files in job.other_models.values()]
    lengths = (short_table_length(spec.config) for spec in (job.spec, *other_specs))
    limits = [limit for limit in lengths if limit and limit < planned_length]
    if not limits:
        return planned_length
    longest = 0
    for length in _training_lengths(job):
        longest = max(longest, length)
        if longest > max(limits):
            break
    policy_limit = short_table_length(job.spec.config)
    if job.recipe.uses_vllm and policy_limit and longest <= policy_limit < planned_length:
        raise InputError(
            f"a held-out sequence may have {planned_length:,} tokens. Above {policy_limit:,}, vLLM would use this "
            "model's long rotary table for training's samples too.",
            key="eval",
            remedy="Lower eval.sampling.max_new_tokens or data.max_prompt_tokens, or set sampling.engine to builtin.",
        )
    return min(longest, planned_length)


def _training_lengths(job: RunnableJob) -> Iterator[int]:
    """Yield the length that each training sequence can reach."""
    dataset, limits = job.dataset, job.episode_limits
    for row in range(len(dataset.train)):
        if isinstance(dataset, ExampleDataset):
            yield from (len(sample.ids) for sample in dataset.train.without_pixels(row).samples)
        else:
            prompt = dataset.train[row].prompt
            tokens = len(job.tokenizer.encode(prompt)) if prompt else 1
            yield limits.max_episode_tokens(tokens, None) if limits else tokens + job.recipe.sampling.max_new_tokens
