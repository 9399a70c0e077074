"""Log-probabilities and sampling on Triton kernels. They read the LM head's output as it is, with no float32 copy."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trimtab.core.records import SamplingParams
from trimtab.gpu_kernels.launch import block_size, launch_kernel, num_blocks

_MAX_BLOCK = 4096


@dataclass(frozen=True)
class LogitTransform:
    """Turns the LM head's output `raw` into softcap · tanh(scale · raw / softcap) / temperature."""

    scale: float
    softcap: float | None
    temperature: float

    def statistics(self, raw: Tensor, targets: Tensor) -> Tensor:
        """Map `raw` [tokens, vocab] to [tokens, 4], whose first columns are log p(target) and the entropy."""
        statistics = raw.new_empty(len(raw), 4, dtype=torch.float32)
        self._launch("logits.logprobs", (len(raw),), statistics, raw, targets.contiguous())
        return statistics

    def gradient(
        self, raw: Tensor, targets: Tensor, statistics: Tensor, grad_outputs: Tensor | None = None, *, out: Tensor
    ) -> Tensor:
        """Write to `out`, which may be `raw`, the gradient of log p(target), or of both columns under their weights."""
        grid = len(raw), num_blocks(raw.shape[1], _block(raw))
        self._launch("logits.logprobs_backward", grid, out, raw, targets.contiguous(), statistics, grad_outputs)
        return out

    def _launch(self, name: str, grid: tuple[int, ...], out: Tensor, raw: Tensor, *others: Tensor | None) -> None:
        assert raw.is_contiguous()
        constants = {"VOCAB": raw.shape[1], "SCALE": float(self.scale), "SOFTCAP": self.softcap and float(self.softcap)}
        launch_kernel(name, grid, out, raw, *others, 1 / self.temperature, **constants, BLOCK=_block(raw), num_warps=8)


class TritonLogprobsFunction(torch.autograd.Function):
    """Maps the LM head's output [tokens, vocab] to [tokens, 2]: the target's log-probability, and the entropy."""

    @staticmethod
    def forward(ctx: Any, raw: Tensor, targets: Tensor, transform: LogitTransform) -> Tensor:
        statistics = transform.statistics(raw, targets)
        ctx.transform = transform
        ctx.save_for_backward(raw, targets, statistics)
        return statistics[:, :2].clone()

    @staticmethod
    def backward(ctx: Any, grad_outputs: Tensor) -> tuple[Tensor, None, None]:
        raw, targets, statistics = ctx.saved_tensors
        grad_raw = torch.empty_like(raw)
        return ctx.transform.gradient(raw, targets, statistics, grad_outputs.contiguous(), out=grad_raw), None, None


def sample_with_triton(logits: Tensor, uniforms: Tensor, params: SamplingParams) -> Tensor:
    """Do what `sampler.sampling.sample_tokens` does in one kernel. Top-k and top-p search for a cutoff, unsorted."""
    (batch_size, vocab_size), block = logits.shape, _block(logits)
    assert uniforms.shape == (batch_size,) and uniforms.dtype is torch.float64
    samples = logits.new_empty(batch_size, 3, dtype=torch.float64)
    top_k = float(params.top_k) if params.top_k and params.top_k < vocab_size else None
    top_p = float(params.top_p) if params.top_p < 1 else None
    launch_kernel(
        "logits.sample",
        (batch_size,),
        *(samples, logits.contiguous(), uniforms, 1 / (params.temperature or 1.0), top_k, top_p, float(params.min_p)),
        VOCAB=vocab_size,
        IS_GREEDY=params.temperature == 0,
        BLOCK=block,
        NUM_BLOCKS=block_size(num_blocks(vocab_size, block), smallest=2),
        num_warps=16,
    )
    return samples


def _block(logits: Tensor) -> int:
    """A small vocabulary, such as the self-check's, gets several blocks too."""
    return min(_MAX_BLOCK, block_size(logits.shape[1] // 4, smallest=32))
