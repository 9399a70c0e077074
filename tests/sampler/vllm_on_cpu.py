"""A plugin that lets PyPI's vLLM, which is built for CUDA, run a tiny model on a CPU.

vLLM has a runner for processors without Triton. Its dozen compiled kernels are written out here in plain torch.
The engine, scheduler, prefix cache, models, adapters, weight loading, tensor parallelism and truncation stay vLLM's.
vLLM's CPU worker ignores sleep, so here sleep ruins what a GPU would drop.
"""

import math
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from tests.sampler.fake_vllm import declare

ENVIRONMENT = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCH_COMPILE_DISABLE": "1"}

PACKAGES = Path(__file__).parents[2] / ".vllm"
_OFFLINE = """
import sys
if {"trimtab.sampler.vllm.server", "tests.sampler.vllm_calls"} & {*sys.orig_argv}:
    import ctypes, subprocess
    if ctypes.CDLL(None).unshare(0x40000000) or subprocess.call(["ip", "link", "set", "lo", "up"]):
        raise SystemExit("vLLM could not get a network namespace.")
"""


def use(tmp_path, monkeypatch):
    """Let the test's processes find the real vLLM, and start its server in a network namespace with no route out."""
    if not find_spec("vllm"):
        if not (PACKAGES / "installed.txt").exists():
            pytest.skip("Run scripts/other_environments.py vllm.")
        monkeypatch.setattr(sys, "path", [*sys.path, str(PACKAGES)])
    if subprocess.call("unshare --net ip link set lo up", shell=True, stderr=subprocess.DEVNULL):
        pytest.skip("This needs iproute2 and the right to make a network namespace.")
    (folder := tmp_path / "packages").mkdir()
    (folder / "sitecustomize.py").write_text(_OFFLINE)
    _install(folder)
    monkeypatch.syspath_prepend(folder)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


def _install(folder):
    """With `folder` on the path, vLLM finds `register`, and trimtab a build for CPUs."""
    declare(folder, f"{version('vllm')}+cpu")
    (info := folder / "vllm_on_cpu-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: vllm_on_cpu\nVersion: 0\n")
    (info / "entry_points.txt").write_text(f"[vllm.general_plugins]\non_cpu = {__name__}:register\n")


def register():
    from vllm.config import CompilationMode, VllmConfig
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda config: []
    configure = CpuPlatform.check_and_update_config

    def uncompiled(config):
        config.compilation_config.mode, config.compilation_config.custom_ops = CompilationMode.NONE, ["none"]
        config.kernel_config.enable_jit_warmup = False
        config.cache_config.block_size, config.cache_config.user_specified_block_size = 32, True
        configure(config)

    CpuPlatform.check_and_update_config = staticmethod(uncompiled)

    from vllm import _cpu_ops
    from vllm.v1.worker.cpu_worker import CPUWorker

    torch.compiler.set_stance("force_eager")
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    for name, kernel in KERNELS.items():
        assert hasattr(_cpu_ops, name), name
        setattr(_cpu_ops, name, kernel)
    _use_plain_experts()
    load = CPUWorker.load_model

    def load_with_processors(worker, **options):
        """As the runner for GPUs does."""
        from vllm.v1.worker.gpu.sample.logits_processor import build_custom_logits_processors

        load(worker, **options)
        runner, config = worker.model_runner, worker.vllm_config
        runner.sampler.logits_processors += build_custom_logits_processors(
            config, runner.req_states, False, config.model_config.logits_processors
        )

    CPUWorker.load_model, CPUWorker.sleep, CPUWorker.wake_up = load_with_processors, _sleep, _wake


def _use_plain_experts():
    """Replace the kernels for a mixture's experts. These also apply an adapter, as only vLLM's GPU kernels do."""
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
    from vllm.model_executor.layers.fused_moe.oracle import unquantized

    class PlainExperts(LoRAExpertsMixin, cpu_moe.CPUUnquantizedExperts):
        def process_weights_after_loading(self, layer):
            pass

        def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, **_):
            if (lora := self._lora_context) and lora.adapter_enabled[0]:
                pairs = zip(lora.w13_lora_b_stacked, lora.w13_lora_a_stacked, strict=True)
                w1 = w1 + torch.cat([b[0] @ a[0] for b, a in pairs], dim=1)
                w2 = w2 + lora.w2_lora_b_stacked[0][0] @ lora.w2_lora_a_stacked[0][0]
            gate, up = torch.einsum("th,tkih->tki", hidden_states, w1[topk_ids]).chunk(2, -1)
            gate = {"silu": torch.nn.functional.silu}[activation.value](gate)
            output.copy_(torch.einsum("tki,tkhi,tk->th", gate * up, w2[topk_ids], topk_weights))

    chosen = unquantized.UnquantizedMoeBackend.CPU, PlainExperts
    unquantized.UnquantizedMoEKernelOracle.return_or_raise = lambda *_, **__: chosen
    unquantized.backend_to_kernel_cls = lambda backend: [PlainExperts]


def _sleep(worker, level):
    parameters = [p for p in worker.get_model().parameters() if p.is_floating_point()]
    worker.kept = [(p, p.clone()) for p in parameters if level == 1]
    for tensor in [*parameters, *worker.model_runner.kv_caches]:
        tensor.data.fill_(math.nan)


def _wake(worker, tags):
    for parameter, kept in worker.kept if "weights" in tags else ():
        parameter.data.copy_(kept)


def _rows(slots, starts):
    return zip(slots.tolist(), pairwise(starts.tolist()), strict=False)


def _prefill_inputs(ids, next_ids, slots, starts, all_ids, prompt_lengths, computed):
    for slot, (start, end) in _rows(slots, starts):
        if computed[slot] < prompt_lengths[slot]:
            ids[start:end] = all_ids[slot, computed[slot] :][: end - start]


def _positions(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for row, (slot, (start, end)) in enumerate(_rows(slots, starts)):
        positions[start:end] = computed[slot] + torch.arange(end - start)
        lengths[row] = computed[slot] + end - start


def _decode_inputs(ids, slots, last_ids, starts, lengths, prompt_lengths, *_):
    for row, (slot, (_, end)) in enumerate(_rows(slots, starts)):
        if lengths[row] > prompt_lengths[slot]:
            ids[end - 1] = last_ids[slot, 0]
    return starts[1 : len(slots) + 1].long() - 1


def _after_step(slots, computed, last_ids, counts, drawn, drawn_counts, rejected, starts, all_ids, totals):
    for row, (slot, (start, end)) in enumerate(_rows(slots, starts)):
        if drawn_counts[row]:
            last_ids[slot] = all_ids[slot, totals[slot]] = drawn[row, 0]
            totals[slot] += 1
        computed[slot] += end - start


def _gather_blocks(table, out, slots, *_):
    out[: len(slots)] = table[slots]


def _cache_places(table, out, slots, starts, positions, size, enabled, padding):
    out.fill_(padding)
    for slot, (start, end) in _rows(slots, starts):
        out[start:end] = table[slot, positions[start:end] // size] * size + positions[start:end] % size


def _store(keys, values, key_cache, value_cache, places, *_, **__):
    size = key_cache.shape[2]
    for new, cache in ((keys, key_cache), (values, value_cache)):
        cache[places // size, :, places % size] = new[: len(places)]


def _attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **settings):
    for row, (start, end) in enumerate(pairwise(query_start_loc.tolist())):
        length, sharing = int(seq_lens[row]), query.shape[1] // key_cache.shape[1]
        keys, values = (
            cache[block_table[row]].transpose(0, 1).flatten(1, 2)[:, :length].repeat_interleave(sharing, 0)
            for cache in (key_cache, value_cache)
        )
        scores = query[start:end].transpose(0, 1) @ keys.mT * scale
        if cap := settings["softcap"]:
            scores = (scores / cap).tanh() * cap
        back = torch.arange(length - end + start, length)[:, None] - torch.arange(length)
        window = settings["sliding_window"] if settings["sliding_window"] > 0 else length
        weights = scores.masked_fill((back < 0) | (back >= window), -math.inf).softmax(-1)
        output[start:end] = (weights @ values.nan_to_num()).transpose(0, 1)


def _draw(logits, slots, temperatures, seeds, positions, *_):
    drawn = logits.argmax(-1)
    for row, slot in enumerate(slots.tolist()):
        if temperatures[slot]:
            generator = torch.Generator().manual_seed(hash((int(seeds[slot]), int(positions[row]))))
            drawn[row] = (logits[row] - torch.empty_like(logits[row]).exponential_(generator=generator).log()).argmax()
    return drawn


KERNELS = {
    "prepare_prefill_inputs_cpu": _prefill_inputs,
    "prepare_pos_seq_lens_cpu": _positions,
    "combine_sampled_and_draft_tokens_cpu": _decode_inputs,
    "post_update_cpu": _after_step,
    "gather_block_table_cpu": _gather_blocks,
    "compute_slot_mapping_cpu": _cache_places,
    "cpu_attn_get_scheduler_metadata": lambda **_: None,
    "cpu_attn_reshape_and_cache": _store,
    "cpu_attention_with_kv_cache": _attend,
    "gumbel_sample_cpu": _draw,
}
