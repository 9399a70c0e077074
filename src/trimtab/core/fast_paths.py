"""The accelerated paths: the places where trimtab's code replaces the stock code of transformers or peft.

To add one, give it an entry in `PATHS`, run it only where its name is not in `KernelConfig.paths_off`, and say in
`selfcheck/case.py` when it applies. The self-check and `trimtab doctor --full` then cover it. A GPU kernel also gets
an entry in `selfcheck/timing.py`.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from trimtab.core.errors import TrimtabError

log = logging.getLogger(__name__)

SELF_CHECK_LAYERS, SELF_CHECK_HIDDEN_SIZE = 6, 512
"""The size of the self-check's small model. Six layers cover a model that treats every fourth or sixth differently."""


@dataclass(frozen=True)
class FastPath:
    """One accelerated path, which can be turned off by itself."""

    title: str
    """Its name in a sentence."""
    needs: tuple[str, ...] = ()
    """The paths without which it cannot run."""
    is_triton: bool = False
    is_timed: bool = False
    """Whether the self-check also times it on a GPU, as it does every Triton kernel."""


PATHS = {
    "fused_lora": FastPath("the fused LoRA layer"),
    "routed_experts": FastPath("the experts' grouped matmuls"),
    "chunked_lm_head": FastPath("the chunked LM head"),
    "tree_attention": FastPath("tree attention", needs=("chunked_lm_head",)),
    "flash_attention": FastPath("FlashAttention", needs=("tree_attention",), is_timed=True),
    "cpu_kernels": FastPath("the compiled CPU kernels", needs=("tree_attention",)),
    "fused_layers": FastPath("the fused linear, RMSNorm, RoPE and SwiGLU layers", needs=("cpu_kernels",)),
    "sampling_copy": FastPath("the packed sampling copy", needs=("tree_attention",)),
    "fused_decode_layer": FastPath("the fused decoding layer", needs=("sampling_copy", "fused_layers")),
    "joined_projections": FastPath("the joined projections", needs=("fused_lora", "tree_attention"), is_timed=True),
    "fused_4bit_matmul": FastPath("the fused 4-bit matmul", needs=("tree_attention",), is_timed=True),
    "triton_lm_head": FastPath("the log-probability kernel", needs=("chunked_lm_head",), is_triton=True),
    "triton_norms": FastPath("the RMSNorm kernel", needs=("tree_attention",), is_triton=True),
    "triton_rope": FastPath("the RoPE kernel", needs=("tree_attention",), is_triton=True),
    "triton_activations": FastPath("the gated activation kernel", needs=("tree_attention",), is_triton=True),
    "triton_decoding": FastPath("the decoding attention kernel", needs=("tree_attention",), is_triton=True),
    "triton_experts": FastPath(
        "the experts' sampling kernel", needs=("routed_experts", "tree_attention"), is_triton=True
    ),
    "triton_recurrence": FastPath("the recurrent layers' decoding kernels", needs=("tree_attention",), is_triton=True),
    "triton_sampling": FastPath("the sampling kernel", needs=("tree_attention",), is_triton=True),
    "graphed_decoding": FastPath("graphed decoding", needs=("tree_attention",)),
}
"""Each comes after the paths that it needs."""


def with_dependents(names: Iterable[str]) -> tuple[str, ...]:
    """Return these paths and all that need one of them, in the order of `PATHS`."""
    included = set(names)
    for name, path in PATHS.items():
        if included.intersection(path.needs):
            included.add(name)
    return tuple(name for name in PATHS if name in included)


@dataclass(frozen=True)
class PathFault:
    """An accelerated path that the self-check turned off."""

    path: str
    reason: str
    """A clause that says what was found, such as "the learner's log-probabilities differ from transformers' by 0.8"."""
    model: str = "policy"
    """The role of the model that was checked: policy, critic or teacher."""


@dataclass(frozen=True)
class PathResult:
    """The outcome for one accelerated path on one device."""

    path: str
    device: str
    status: Literal["passed", "failed", "does not apply"]
    dtypes: tuple[str, ...] = ()
    """The dtypes in which it passed, or else those in which it failed."""
    reason: str | None = None


@dataclass(frozen=True)
class SelfCheckVerdict:
    """What the self-check found on one device."""

    faults: tuple[PathFault, ...]
    """The faults among the paths that the plan still uses."""
    seconds: float
    cached: bool
    checked: bool
    """False if the plan uses no accelerated path."""


def require_agreement(verdicts: Sequence[SelfCheckVerdict]) -> None:
    """Raise PathsFailedError if a path failed on any of the run's devices, and otherwise log that none did."""
    faults = {(fault.model, fault.path): fault for verdict in verdicts for fault in verdict.faults}
    if faults:
        raise PathsFailedError(faults.values())
    slowest = max(verdicts, key=lambda verdict: verdict.seconds)
    if slowest.checked:
        source = "cached" if slowest.cached else "checked"
        log.info("Check    The accelerated paths in use agree with transformers (%s, %.2f s)", source, slowest.seconds)


def describe_faults(faults: Iterable[PathFault]) -> str:
    """Return one sentence that names each path and its reason."""
    titles_by_cause: dict[tuple[str, str], list[str]] = {}
    for fault in faults:
        titles_by_cause.setdefault((fault.model, fault.reason), []).append(PATHS[fault.path].title)
    clauses = []
    for (model, reason), titles in titles_by_cause.items():
        whose = "" if model == "policy" else f" for the {model}"
        clauses.append(f"{' and '.join(titles)}{whose}, because {reason}")
    return f"The self-check turned off {'; and '.join(clauses)}."


class PathsFailedError(TrimtabError):
    """The plan uses paths that have failed the self-check. It must be made again without them."""

    def __init__(self, faults: Iterable[PathFault]) -> None:
        self.faults = tuple(faults)
        super().__init__(describe_faults(self.faults))
