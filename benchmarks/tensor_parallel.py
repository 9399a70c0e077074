"""Compares trimtab's tensor parallelism with DTensor's, on two CPU ranks and the same plan from transformers.

python -m benchmarks.tensor_parallel

Every case runs the stock layers of a random Llama, so only the way in which they are split differs.
"""

import argparse
import os
import tempfile
import time
from collections import Counter
from statistics import median

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaModel

from trimtab.core.settings import ParallelDims
from trimtab.parallel.mesh import Mesh
from trimtab.parallel.tensor_parallel import apply_tensor_parallel, tensor_parallel_slice

LAYERS = 4


def split_as_trimtab(model: LlamaModel, mesh: Mesh) -> None:
    for name, weight in model.layers.named_parameters("layers"):
        weight.data = tensor_parallel_slice(name, weight.shape, model.config, mesh.tensor).extract(weight)
    for layer in model.layers:
        apply_tensor_parallel(layer, model.config, mesh.tensor)


def split_as_dtensor(model: LlamaModel, mesh: Mesh) -> None:
    styles = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
    plan = {path: styles[style]() for path, style in LlamaConfig.base_model_tp_plan.items() if style in styles}
    parallelize_module(model, mesh.device_mesh["tensor"], plan)


def split_as_dtensor_with_shared_inputs(model: LlamaModel, mesh: Mesh) -> None:
    """Convert each block's input once, as torchtitan does, so that its projections share a backward all-reduce."""
    split_as_dtensor(model, mesh)
    by_name = {"hidden_states": Replicate()}
    plan = {
        "layers.*.self_attn": PrepareModuleInput(input_kwarg_layouts=by_name, desired_input_kwarg_layouts=by_name),
        "layers.*.mlp": PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Replicate()),
    }
    parallelize_module(model, mesh.device_mesh["tensor"], plan)


CASES = {
    "trimtab": split_as_trimtab,
    "DTensor": split_as_dtensor,
    "DTensor, one input per block": split_as_dtensor_with_shared_inputs,
}


class OperatorCounter(TorchDispatchMode):
    """Counts the operators that reach a kernel, by name."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        self.counts[operator.name()] += 1
        return operator(*args, **(kwargs or {}))


def compare(rank: int, store: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    mesh = Mesh(ParallelDims(2, tensor_parallel=2), "cpu")
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 4}
    models = {}
    for name, split in CASES.items():
        torch.manual_seed(0)
        models[name] = LlamaModel(LlamaConfig(vocab_size=8, num_hidden_layers=LAYERS, **sizes))
        split(models[name], mesh)
    cells: dict[str, list[str]] = {name: [] for name in CASES}
    outputs = []
    for name, model in models.items():
        with OperatorCounter() as counter:
            outputs.append(forward_and_backward(model, 8))
        all_reduces = sum(count for op, count in counter.counts.items() if "allreduce" in op.replace("_", ""))
        cells[name].append(f"{all_reduces / LAYERS:g}")
        torch.testing.assert_close(outputs[-1], outputs[0], atol=1e-4, rtol=0)
    for tokens in options.tokens:
        seconds: dict[str, list[float]] = {name: [] for name in CASES}
        for _ in range(options.repeats + 1):
            for name, model in models.items():
                start = time.process_time()
                forward_and_backward(model, tokens)
                seconds[name].append(time.process_time() - start)
        for name in CASES:
            cells[name].append(f"{median(seconds[name][1:]) / LAYERS * 1e3:.1f}")
    if rank == 0:
        print("| Per layer | All-reduces |", " | ".join(f"CPU ms, {tokens} tokens" for tokens in options.tokens), "|")
        print("|---|" + "--:|" * (1 + len(options.tokens)))
        for name, row in cells.items():
            print(f"| {name} | {' | '.join(row)} |")
    dist.destroy_process_group()


def forward_and_backward(model: LlamaModel, tokens: int) -> torch.Tensor:
    model.zero_grad()
    output = model(torch.arange(tokens)[None] % 8, use_cache=False).last_hidden_state
    output.sum().backward()
    return output.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[8, 512], help="few tokens leave mostly the overhead")
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(compare, (f"{folder}/store", options), nprocs=2, start_method="fork")


if __name__ == "__main__":
    main()
