"""The sequence length from which a LongRoPE model's rotary table is chosen, once for the whole run."""

from collections.abc import Iterator

from trimtab.core.errors import InputError
from trimtab.models.spec import Architecture, read_architecture
from trimtab.preprocess.dataset import ExampleSets
from trimtab.training.planning import Job


def rotary_length(job: Job, longest: int) -> int:
    """A length that picks the same tables as training's longest sequence. Evaluation has no say in it.

    `longest` is the plan's bound, which covers evaluation too, and may be far above any real sequence.
    """
    partners = [read_architecture(files, job.recipe.trust_remote_code) for files in job.problem.others.values()]
    limits = [limit for each in (job.architecture, *partners) if (limit := _short_context(each)) and limit < longest]
    if not limits:
        return longest
    trained = 0
    for length in _training_lengths(job):
        if (trained := max(trained, length)) > max(limits):
            break
    own = _short_context(job.architecture)
    if job.problem.uses_vllm and own and trained <= own < longest:
        raise InputError(
            f"eval: a held-out sequence may have {longest:,} tokens. Above {own:,}, vLLM would use this model's long "
            "rotary table for training's samples too. Lower eval.sampling.max_new_tokens or data.max_prompt_tokens, "
            "or set sampling.engine to builtin."
        )
    return min(trained, longest)


def _short_context(architecture: Architecture) -> int | None:
    """The most tokens for which a LongRoPE model uses its short table. None for any other model."""
    rope = getattr(architecture.text, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def _training_lengths(job: Job) -> Iterator[int]:
    """The most tokens that each training row can come to."""
    tasks, acting = job.tasks, job.inputs.acting
    for number in range(len(tasks.train)):
        if isinstance(tasks, ExampleSets):
            yield from (len(sample.ids) for sample in tasks.train.outline(number).samples)
        else:
            prompt = tasks.train[number].prompt
            tokens = len(job.codec.encode(prompt)) if prompt else 1
            yield acting.longest(tokens, None) if acting else tokens + job.recipe.sampling.max_new_tokens
