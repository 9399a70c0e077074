"""What the forward pass may assume of its device. The planner gives it those of a device that is not here."""

from dataclasses import dataclass
from typing import Self

import torch

from trimtab.compiled.build import library_path

# On a CPU a chunk stays under glibc's 32 MiB threshold where it can, so that its memory is reused, not mapped anew.
_CHUNK_LOGITS = {"cpu": 7 * 2**20, "mps": 2**25, "xpu": 2**25, "cuda": 2**26}


@dataclass(frozen=True)
class Kernels:
    device: str
    flash: bool = False
    """FlashAttention needs an NVIDIA card, Ampere or later."""

    @classmethod
    def of(cls, device: torch.device) -> Self:
        flash = (
            device.type == "cuda"
            and torch.version.hip is None
            and torch.backends.cuda.is_flash_attention_available()
            and torch.cuda.get_device_capability(device) >= (8, 0)
        )
        return cls(device.type, flash)

    @property
    def compiled(self) -> bool:
        return self.device == "cpu" and library_path() is not None

    @property
    def chunk_logits(self) -> int:
        return _CHUNK_LOGITS[self.device]

    def has_varlen(self, query: torch.Tensor) -> bool:
        """It takes 16 bits, and heads of up to 256 in multiples of 8."""
        return self.flash and query.dtype != torch.float32 and query.shape[-1] in range(8, 257, 8)
