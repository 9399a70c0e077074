"""The recipe's `env` section."""

from trimtab.recipe import fields as f
from trimtab.recipe.fields import key


class Environment(f.Section):
    max_turns: f.Count = key(20, "Most turns of the model in an episode.")
    max_tokens: f.Count | None = key(None, "Most tokens of an episode, prompt and tool output included.")
