"""A score's record: a digest for each thing that produced it. It decides which scores can be compared."""

from collections.abc import Mapping

_NAMES = {
    "rows": "the rows",
    "reward": "the reward",
    "environment": "the environment",
    "settings": "the settings",
    "model": "the starting model",
    "seed": "the seed",
    "platform": "the device or trimtab's version",
}
_BETWEEN_RUNS = ("rows", "reward", "environment", "settings")


def differences(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    """Name what differs between the records of two scores of one run. They can be compared if nothing does."""
    return [name for part, name in _NAMES.items() if one.get(part) != other.get(part)]


def differences_between_runs(one: Mapping[str, str], other: Mapping[str, str], *, is_loss: bool) -> list[str]:
    """As `differences`, for two runs. Their starting models may differ, unless the score is a loss."""
    parts = (*_BETWEEN_RUNS, "model") if is_loss else _BETWEEN_RUNS
    return differences({part: one.get(part, "") for part in parts}, {part: other.get(part, "") for part in parts})
