"""Exports a run's weights for other programs, or a recipe as a job for another trainer.

The two tables hold import strings, so that `trimtab export` can check its arguments before it imports torch.
"""

from collections.abc import Callable
from dataclasses import dataclass

TARGETS = {
    "adapter": "trimtab.export.weights:write_adapter",
    "hf": "trimtab.export.weights:write_hf",
    "gguf": "trimtab.export.gguf.model_file:write_gguf",
    "ollama": "trimtab.export.ollama:write_ollama",
}
"""The writers of weights. Each takes a `TrainedModel`, a folder and `ExportOptions`, and returns a `ModelExport`."""

GGUF_TARGETS = ("gguf", "ollama")
GGUF_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_k_m")
"""The values of `--quantize`."""
GGUF_TYPE_OF_DTYPE = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}

TRAINERS = {
    "verl": "trimtab.export.trainers.verl:VERL",
    "trl": "trimtab.export.trainers.trl:TRL",
    "slime": "trimtab.export.trainers.slime:SLIME",
    "trinity": "trimtab.export.trainers.trinity:TRINITY",
}
"""The trainers that a job can be written for. Each is an `ExternalTrainer`."""


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """What the user chose about exported weights."""

    dtype: str | None = None
    quantize: str | None = None
    """One of `GGUF_TYPES`. For a GGUF file, it is also set from `dtype`."""
    file_name: str | None = None
    """The name of the GGUF file, if `--out` names the file itself."""
    on_progress: Callable[[float], None] = lambda _: None
    """Takes the fraction of a GGUF file that has been written."""


@dataclass(frozen=True, kw_only=True)
class ModelExport:
    """A description of exported weights, for the terminal and the model card."""

    description: str
    library: str
    usage: tuple[str, ...]
    """The lines to run in the exported folder."""
    tags: tuple[str, ...] = ()
    """The model card's tags for this format."""
    takes_images: bool = False
    is_as_scored: bool = True
    """Whether the export is close enough to the trained model for the run's held-out score to stand for it."""
    facts: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
