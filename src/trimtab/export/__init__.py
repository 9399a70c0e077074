"""A run's result, written for other programs; and a recipe, written for other trainers."""

from dataclasses import dataclass

TARGETS = {
    "adapter": "trimtab.export.weights:write_adapter",
    "hf": "trimtab.export.weights:write_hf",
    "ollama": "trimtab.export.ollama:write_ollama",
}
"""Each takes a `KeptModel`, an empty folder and `--dtype`, and gives a `Written`."""

TRAINERS = {
    "verl": "trimtab.export.trainers.verl:VERL",
    "trl": "trimtab.export.trainers.trl:TRL",
    "slime": "trimtab.export.trainers.slime:SLIME",
    "trinity": "trimtab.export.trainers.trinity:TRINITY",
}
"""Each is a `Trainer`."""


@dataclass(frozen=True, kw_only=True)
class Written:
    """What the terminal and the model card say of an export."""

    what: str
    library: str
    usage: tuple[str, ...]
    """Lines to run in the exported folder."""
    facts: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
