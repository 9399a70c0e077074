"""Exports a run's weights for other programs, or a recipe as a job for another trainer.

The two tables hold import strings, so that `trimtab export` can check its arguments before it imports torch.
"""

from dataclasses import dataclass

TARGETS = {
    "adapter": "trimtab.export.weights:write_adapter",
    "hf": "trimtab.export.weights:write_hf",
    "ollama": "trimtab.export.ollama:write_ollama",
}
"""The writers of weights. Each takes a `TrainedModel`, an empty folder and `--dtype`, and returns a `ModelExport`."""

TRAINERS = {
    "verl": "trimtab.export.trainers.verl:VERL",
    "trl": "trimtab.export.trainers.trl:TRL",
    "slime": "trimtab.export.trainers.slime:SLIME",
    "trinity": "trimtab.export.trainers.trinity:TRINITY",
}
"""The trainers that a job can be written for. Each is an `ExternalTrainer`."""


@dataclass(frozen=True, kw_only=True)
class ModelExport:
    """A description of exported weights, for the terminal and the model card."""

    description: str
    library: str
    usage: tuple[str, ...]
    """The lines to run in the exported folder."""
    facts: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
