"""Chooses the default sampling settings and context length for llama.cpp and Ollama."""

from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from trimtab.core.records import SamplingParams
from trimtab.models.spec import short_table_length
from trimtab.recipe.schema import EvalSamplingConfig, sampling_params
from trimtab.runs.saved_run import SavedRun

_USUAL_CONTEXT = 8192
"""Both programs allocate the whole KV cache at once, so a model's full context is too much for a default."""


def serving_params(run: SavedRun) -> SamplingParams:
    """Return the settings of evaluation. They are greedy unless the recipe gives evaluation a temperature.

    Training's temperature is there to explore, and gives worse answers.
    """
    changes = EvalSamplingConfig(temperature=0)
    with suppress(KeyError, TypeError, ValidationError):
        given = {name: value for name, value in run.tree["eval"]["sampling"].items() if value is not None}
        changes = EvalSamplingConfig.model_validate({"temperature": 0} | given)
    return sampling_params(run.settings.sampling, changes)


def serving_context(run: SavedRun, config: Any, limit: int | None) -> int:
    """Return a context length that holds the run's longest sequence, up to the model's `limit`."""
    data, env = (run.tree.get(section) or {} for section in ("data", "env"))
    new_tokens = max(run.settings.sampling.max_new_tokens, serving_params(run).max_new_tokens)
    lengths = [_count(data, "max_prompt_tokens") + new_tokens, _count(data, "max_tokens"), _count(env, "max_tokens")]
    longest = _count(run.folder.summary, "rotary_length")
    if (short_table := short_table_length(config)) is None:
        wanted = max(_USUAL_CONTEXT, 2 * new_tokens, longest, *lengths)
    else:  # The context chooses the rotary table, which must be the one that training used.
        wanted = max(short_table, longest or max(lengths))
    return min(limit or wanted, wanted)


def _count(section: Any, key: str) -> int:
    value = section.get(key) if isinstance(section, dict) else None
    return value if isinstance(value, int) else 0
