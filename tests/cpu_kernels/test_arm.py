"""The kernels as they are compiled for 64-bit Arm, run in QEMU. Debian has the three programs that this needs."""

import shutil
import struct
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.cpu_kernels import test_grouped_matmul, test_kernels, test_torch_fallback
from trimtab.cpu_kernels import attention, build, ops
from trimtab.sampler import cpu_fused

CROSS_GCC = "aarch64-linux-gnu-gcc"
COMPILERS = {"gcc": (CROSS_GCC, "-fopenmp"), "clang": ("clang", "--target=aarch64-linux-gnu", "-femulated-tls")}
"""A Mac has clang. Debian has no OpenMP runtime for it to link to, so here that build runs on one thread.

As on a Mac, it reaches thread-local storage by a plain call. Across a call to one of Linux's TLS descriptors, clang 14
wrongly expects the condition flags to survive.
"""

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (all(map(shutil.which, (CROSS_GCC, "qemu-aarch64", "clang"))) and build.library_path()),
        reason="needs qemu-user, gcc-aarch64-linux-gnu and clang",
    ),
]


def call_in(server, name, *arguments):
    """Send a call with the whole storage of each of its tensors, and copy what comes back into them."""
    memory, pointers, starts = bytearray(8 * 128), [], {}
    next_struct = 32

    def put(word, value):
        nonlocal next_struct
        if isinstance(value, ops.KernelStruct):
            first, next_struct = next_struct, next_struct + len(value.fields)
            for index, field in enumerate(value.fields):
                put(first + index, field)
            pointers.append(word)
            value = 8 * first
        elif isinstance(value, torch.Tensor):
            storage = value.untyped_storage()
            if storage.data_ptr() not in starts:
                whole = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
                starts[storage.data_ptr()] = len(memory), whole
                memory.extend(whole.tobytes() + bytes(-len(whole) % 64))
            pointers.append(word)
            value = starts[storage.data_ptr()][0] + value.storage_offset() * value.element_size()
        struct.pack_into("q", memory, 8 * word, value or 0)

    doubles = [argument for argument in arguments if isinstance(argument, float)]
    for word, argument in enumerate([*(a for a in arguments if not isinstance(a, float)), 2]):
        put(word, argument)
    header = struct.pack("32s8d2q", name.encode(), *doubles, *[0] * (8 - len(doubles)), len(memory), len(pointers))
    server.stdin.write(header + memory + struct.pack(f"{len(pointers)}q", *pointers))
    server.stdin.flush()
    answer = server.stdout.read(len(memory))
    assert len(answer) == len(memory), f"{name} crashed"
    for start, whole in starts.values():
        whole.data[:] = answer[start : start + len(whole)]
    return struct.unpack_from("q", answer)[0]


@pytest.fixture(autouse=True, scope="module", params=COMPILERS)
def _emulated(request, tmp_path_factory):
    program = tmp_path_factory.mktemp("arm") / "server"
    subprocess.run([CROSS_GCC, Path(__file__).with_name("kernel_server.c"), "-o", program], check=True)
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program, build.compile_library(COMPILERS[request.param])]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server,
        pytest.MonkeyPatch.context() as changes,
    ):
        assert call_in(server, "panel_width") == 12
        changes.setattr(ops, "library", lambda: SimpleNamespace(panel_width=lambda: 12))
        for module in (ops, attention, cpu_fused):
            changes.setattr(module, "call_kernel", lambda *arguments: call_in(server, *arguments))
        yield


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1, 0), (17, 49, 641, 16, 5), (100, 7, 64, 1, 10), (16, 48, 1300, 16, 1)])
def test_matmuls(sizes):
    test_kernels.check_matmuls(*sizes)


def test_the_layers_and_sampling():
    test_kernels.test_a_linear_layer_with_lora_has_autograds_gradients()
    test_kernels.test_rms_norm_rope_and_swiglu_have_autograds_gradients(70)
    test_kernels.test_sampling_matches_torch(5003)
    test_kernels.test_nan_propagates()
    test_grouped_matmul.test_the_products_equal_those_of_each_group_alone("compiled", 48, 64, 8)


def test_attention():
    test_kernels.test_tree_attention_over_many_blocks_is_that_of_sdpa(2, 2, 10, 300, 9, 2.0)
    test_kernels.test_attention_in_bfloat16_is_that_of_float32_rounded_once(16)


def test_a_whole_decoder_layer(tiny, monkeypatch):
    test_torch_fallback.test_a_layer_in_one_call_is_the_stock_layer(tiny, "qwen3", "lora", monkeypatch)


def test_clang_accepts_the_openmp_pragmas():
    sources = Path(build.__file__).parent.glob("*.c")
    subprocess.run(["clang", "-Xpreprocessor", "-fopenmp", "-fsyntax-only", *sources], check=True)
