"""The sequence length from which a LongRoPE model's rotary table is chosen, once for the whole run."""

from collections.abc import Iterator

from trimtab.core.errors import InputError
from trimtab.job.job import RunnableJob
from trimtab.models.spec import ModelSpec, read_model_spec
from trimtab.preprocess.dataset import ExampleDataset


def rotary_length(job: RunnableJob, longest: int) -> int:
    """A length that picks the same tables as training's longest sequence. Evaluation has no say in it.

    `longest` is the plan's bound, which covers evaluation too, and may be far above any real sequence.
    """
    partners = [read_model_spec(files, job.recipe.trust_remote_code) for files in job.other_models.values()]
    limits = [limit for each in (job.spec, *partners) if (limit := _short_context(each)) and limit < longest]
    if not limits:
        return longest
    trained = 0
    for length in _training_lengths(job):
        if (trained := max(trained, length)) > max(limits):
            break
    own = _short_context(job.spec)
    if job.recipe.uses_vllm and own and trained <= own < longest:
        raise InputError(
            f"eval: a held-out sequence may have {longest:,} tokens. Above {own:,}, vLLM would use this model's long "
            "rotary table for training's samples too. Lower eval.sampling.max_new_tokens or data.max_prompt_tokens, "
            "or set sampling.engine to builtin."
        )
    return min(trained, longest)


def _short_context(spec: ModelSpec) -> int | None:
    """The most tokens for which a LongRoPE model uses its short table. None for any other model."""
    rope = getattr(spec.text_config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def _training_lengths(job: RunnableJob) -> Iterator[int]:
    """The most tokens that each training row can come to."""
    tasks, acting = job.dataset, job.episode_limits
    for number in range(len(tasks.train)):
        if isinstance(tasks, ExampleDataset):
            yield from (len(sample.ids) for sample in tasks.train.without_pixels(number).samples)
        else:
            prompt = tasks.train[number].prompt
            tokens = len(job.tokenizer.encode(prompt)) if prompt else 1
            yield acting.max_episode_tokens(tokens, None) if acting else tokens + job.recipe.sampling.max_new_tokens
