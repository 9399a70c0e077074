"""Says which kernels a forward pass may use on its device."""

from dataclasses import dataclass
from typing import Self

import torch

from trimtab.cpu_kernels.build import library_path

# On a CPU a chunk stays under glibc's 32 MiB mmap threshold where it can, so that its memory is reused.
_CHUNK_LOGITS = {"cpu": 7 * 2**20, "mps": 2**25, "xpu": 2**25, "cuda": 2**26}


@dataclass(frozen=True)
class KernelConfig:
    """The kernels that a type of device has. The planner also makes one for a device that is not on this machine."""

    device: str
    flash: bool = False
    """Whether the device runs FlashAttention, which needs an NVIDIA GPU of the Ampere generation or later."""
    triton: bool = False
    """Whether the device runs Triton kernels, as NVIDIA's and AMD's GPUs do."""
    paths_off: tuple[str, ...] = ()
    """The accelerated paths that must not be used, by their names in `core/fast_paths.py`."""
    max_chunk_logits: int | None = None
    """Overrides the device's default for the number of logits that the LM head computes at a time."""

    @classmethod
    def of(cls, device: torch.device) -> Self:
        flash = (
            device.type == "cuda"
            and torch.version.hip is None
            and torch.backends.cuda.is_flash_attention_available()
            and torch.cuda.get_device_capability(device) >= (8, 0)
        )
        return cls(device.type, flash, triton=device.type == "cuda")

    def allows(self, path: str) -> bool:
        return path not in self.paths_off

    def uses_triton(self, path: str) -> bool:
        return self.triton and self.allows(path)

    @property
    def use_cpu_kernels(self) -> bool:
        return self.device == "cpu" and self.allows("cpu_kernels") and library_path() is not None

    @property
    def use_graphs(self) -> bool:
        """Whether decoding steps are padded to a few shapes. On CUDA, each shape is captured as a CUDA graph."""
        return self.device in ("cuda", "mps") and self.allows("graphed_decoding")

    @property
    def chunk_logits(self) -> int:
        return self.max_chunk_logits or _CHUNK_LOGITS[self.device]

    def has_varlen(self, query: torch.Tensor) -> bool:
        """Whether FlashAttention takes this query: it needs 16 bits, and a head_dim up to 256 that 8 divides."""
        is_supported = query.dtype != torch.float32 and query.shape[-1] in range(8, 257, 8)
        return self.flash and self.allows("flash_attention") and is_supported
