"""How much is asked of the sampler, and of environments, at once."""

from dataclasses import dataclass

from trimtab.core.records import NO_LIMIT
from trimtab.recipe.env import DEFAULT_TOKENS_AFTER_PROMPT

EVAL_EPISODES_PER_CHUNK = 512
"""In an evaluation."""

_WITH_PROCESSES = 32


@dataclass(frozen=True)
class EpisodeLimits:
    """What the episodes of a run with an environment may take."""

    max_turns: int
    max_tokens: int | None
    servers: int
    """Local MCP servers that one episode starts."""
    has_tool_workers: bool
    """Whether an episode may keep a worker process busy, with a plain function as its tool."""
    pinned: bool
    """Whether the recipe sets `resources.parallel_episodes`."""

    def max_episode_tokens(self, prompt: int, context: int | None) -> int:
        """An episode's tokens, tool descriptions and output included. `prompt` is the longest of the rows."""
        return min(self.max_tokens or prompt + DEFAULT_TOKENS_AFTER_PROMPT, context or NO_LIMIT)

    def max_concurrent(self, parallel_episodes: int) -> int:
        """Episodes under way, each with its servers and its worker. The argument is over all samplers."""
        is_capped = (self.servers or self.has_tool_workers) and not self.pinned
        return min(parallel_episodes, _WITH_PROCESSES) if is_capped else parallel_episodes
