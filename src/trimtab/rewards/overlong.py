"""The `overlong` reward: DAPO's soft penalty for nearing the length limit (Yu et al., 2025)."""

from trimtab.core.errors import InputError
from trimtab.rewards.conventions import EpisodeView
from trimtab.rewards.setup import Setup


class Overlong:
    """0 up to `buffer` tokens before the limit, then falling in a line to −1 at the limit."""

    def __init__(self, setup: Setup) -> None:
        setup.allow_only(["buffer"])
        if setup.max_new_tokens is None:
            raise InputError(f"{setup.key}: it needs a run that samples, up to sampling.max_new_tokens. Remove it.")
        self._limit = setup.max_new_tokens
        buffer = setup.args.get("buffer")
        self._buffer = default_buffer(self._limit) if buffer is None else buffer
        if type(self._buffer) is not int or not 1 <= self._buffer <= self._limit:
            raise setup.error(
                "buffer", f"is a number of tokens from 1 to sampling.max_new_tokens ({self._limit}), not {buffer!r}."
            )

    # Async, so that no worker process is started for a subtraction.
    async def __call__(self, episode: EpisodeView) -> float:
        return penalty(max(episode.turn_tokens), self._limit, self._buffer)


def penalty(tokens: int, limit: int, buffer: int) -> float:
    return max(-1.0, min(0.0, (limit - buffer - tokens) / buffer))


def default_buffer(limit: int) -> int:
    return max(1, limit // 5)
