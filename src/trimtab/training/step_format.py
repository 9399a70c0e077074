"""What is shown of a step, for each kind of algorithm."""

from dataclasses import dataclass

from trimtab.core.records import Metrics
from trimtab.core.text import format_number
from trimtab.recipe.algorithm import Kind

_FIGURES = {
    "reward": ("reward", ".3f"),
    "loss": ("loss", ".3f"),
    "teacher_kl": ("teacher KL", ".3f"),
    "signal_share": ("signal", ".0%"),
    "solved_share": ("solved", ".0%"),
    "truncated_share": ("cut off", ".0%"),
    "turns": ("turns", ".1f"),
    "failed_episodes": ("failed", "d"),
    "reward_errors": ("reward errors", "d"),
    "unscored": ("unscored", "d"),
    "entropy": ("entropy", ".2f"),
    "value_loss": ("value loss", ".3f"),
    "accuracy": ("accuracy", ".0%"),
    "margin": ("margin", ".3f"),
    "grad_norm": ("grad norm", ".3g"),
    "lr": ("lr", ".3g"),
}


@dataclass(frozen=True)
class Shown:
    goal: str
    """The metric that training should improve."""
    others: tuple[str, ...]
    tokens: str = "completion_tokens"

    @property
    def goal_name(self) -> str:
        return _FIGURES[self.goal][0]

    def figures(self, metrics: Metrics) -> list[str]:
        """All but the goal."""
        unit = "trained tokens/s" if self.tokens == "trained_tokens" else "tokens/s"
        speed = f"{metrics[self.tokens] / metrics['seconds']:,.0f} {unit}"
        shown = [key for key in self.others if metrics.get(key) is not None]
        # Distillation needs no reward, so a completion without one is not worth a word there.
        counts = ("reward_errors", "unscored") if self.goal == "reward" else ("reward_errors",)
        return [*(_figure(key, metrics) for key in (*shown, *filter(metrics.get, counts))), speed]

    def line(self, metrics: Metrics, steps: int) -> str:
        position, seconds = f"step {metrics['step']}/{steps}", f"{metrics['seconds']:.1f} s"
        return "  ".join([position, _figure(self.goal, metrics), *self.figures(metrics), seconds])


_OF_EPISODES = ("turns", "failed_episodes", "truncated_share", "entropy")
SHOWN: dict[Kind, Shown] = {
    "grpo": Shown("reward", ("signal_share", "solved_share", *_OF_EPISODES)),
    "ppo": Shown("reward", ("value_loss", *_OF_EPISODES)),
    "distill": Shown("teacher_kl", ("reward", *_OF_EPISODES)),
    "sft": Shown("loss", ("grad_norm", "lr"), "trained_tokens"),
    "dpo": Shown("loss", ("accuracy", "margin"), "trained_tokens"),
}


def _figure(key: str, metrics: Metrics) -> str:
    name, spec = _FIGURES[key]
    return f"{name} {format_number(metrics[key], spec)}"
