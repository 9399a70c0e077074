"""Compiles each kernel as real models launch it, for one NVIDIA architecture, and prints its shared memory as JSON.

It runs as a program, since the tests' process has Triton's interpreter on.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

from trimtab.core.records import SamplingParams
from trimtab.gpu_kernels import attention, experts, layers, logits, recurrence
from trimtab.gpu_kernels.launch import find_kernel
from trimtab.models.quantized_experts import Mxfp4Stack, Nf4Stack

CAPABILITY = int(sys.argv[1])
shared_bytes = {}


def compile_kernel(name, _grid, *arguments, **constants):
    kernel = find_kernel(name)
    options = {key: constants.pop(key) for key in ("num_warps", "num_stages") if key in constants}
    signature, aligned = dict.fromkeys(kernel.arg_names, "constexpr"), {}
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=False)):
        if value is None or (type(value) is int and value == 1):
            constants[parameter.name] = value
            continue
        signature[parameter.name] = mangle_type(value)
        if not parameter.do_not_specialize and (torch.is_tensor(value) or (type(value) is int and value % 16 == 0)):
            aligned[index,] = [["tt.divisibility", 16]]
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", CAPABILITY, 32), options=options)
    assert compiled.asm["cubin"]
    shared_bytes[name] = max(shared_bytes.get(name, 0), compiled.metadata.shared)


def launch_all(dtype):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, requires_grad=dtype.is_floating_point)

    sum(
        layers.TritonResidualNormFunction.apply(empty(4, 1536), empty(1536), empty(4, 1536), 1.0, 1e-6)
    ).sum().backward()
    layers.TritonRopeFunction.apply(empty(4, 12, 128), empty(4, 2, 128), empty(4, 64).detach(), empty(4, 64).detach())
    layers.TritonGateFunction.apply(empty(4, 2 * 8960), None, True).sum().backward()
    layers.gate_with_lora(empty(4, 2 * 8960 + 32), empty(2 * 8960, 32), is_gelu=False)
    targets, transform = empty(4, dtype=torch.long), logits.LogitTransform(1.0, 30.0, 1.0)
    logits.TritonLogprobsFunction.apply(empty(4, 151936), targets, transform).sum().backward()
    for params in (SamplingParams(1, top_k=20, top_p=0.9), SamplingParams(1, 0)):
        logits.sample_with_triton(empty(4, 151936), empty(4, dtype=torch.float64), params)
    attend(dtype, 12, 2, 128, 128)
    for rows in (8, 512):
        project(dtype, rows, None)
    project(dtype, 512, Nf4Stack((4, 1536, 2048), dtype, torch.device("cpu")))
    project(dtype, 8, Mxfp4Stack((4, 1536, 2048), dtype, torch.device("cpu")))
    heads, states = empty(4, 16, 128), empty(4, 16, 128, 128, dtype=torch.float32)
    recurrence.convolve_step(empty(4, 3, 8192), empty(4, 8192), empty(8192, 1, 4), None, targets)
    recurrence.delta_rule_step(states, targets, heads, heads, heads, empty(4, 16), empty(4, 16))
    recurrence.mamba2_step(states, targets, empty(16), empty(16), heads, empty(4, 16), heads, heads)


def project(dtype, rows, stack):
    weight = stack.empty_packed("cpu") if stack else torch.empty(4, 1536, 2048, dtype=dtype)
    lora = experts.ExpertFactors(torch.empty(4, 16, 2048, dtype=dtype), torch.empty(4, 16, 1536, dtype=dtype), 2.0)
    indices, inputs = torch.empty(rows, dtype=torch.long), torch.empty(rows, 2048, dtype=dtype)
    experts.expert_linear(inputs, indices, indices[:4], weight, tables=stack and stack.tables(), lora=lora)


def attend(dtype, heads, kv_heads, width, value_width, **options):
    shapes = (heads, width), (kv_heads, width), (kv_heads, value_width)
    indices = torch.empty(64, dtype=torch.long)
    batch = attention.DecodeBatch(indices.view(8, 8), *[indices] * 4)
    tensors = (torch.empty(64, *shape, dtype=dtype) for shape in shapes)
    attention.attend_decoding(*tensors, indices[:6].view(2, 3), batch, scale=0.1, **options)


for module in (attention, experts, layers, logits, recurrence):
    module.launch_kernel = compile_kernel
usual = torch.bfloat16 if CAPABILITY >= 80 else torch.float16
launch_all(usual)
if CAPABILITY == 75:  # Gemma runs in float32 on a T4.
    attend(torch.float32, 8, 4, 256, 256, softcap=50.0, window=4096)
else:
    attend(usual, 64, 8, 64, 64, sinks=torch.empty(64, dtype=usual), window=128)
    attend(usual, 20, 1, 576, 512)
print(json.dumps(shared_bytes))
