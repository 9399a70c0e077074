"""A stand-in for vLLM that starts at once and samples nothing, for the tests of how its process fails.

It has only the options and methods that trimtab uses, so it refuses any other. `vllm_calls.py` checks that the real
package has each of them.
"""

import sys
from dataclasses import make_dataclass
from enum import Enum
from types import ModuleType, SimpleNamespace

from trimtab.sampler.vllm.checks import RELEASE

_ENGINE_OPTIONS = """
    model trust_remote_code dtype quantization tensor_parallel_size distributed_executor_backend max_model_len
    max_num_seqs max_num_batched_tokens kv_cache_memory_bytes gpu_memory_utilization enable_sleep_mode
    skip_tokenizer_init language_model_only generation_config enable_prefix_caching logits_processors logprobs_mode
    worker_extension_cls disable_log_stats use_tqdm_on_load weight_transfer_config enable_lora max_lora_rank
    lora_target_modules enable_mixed_moe_lora_format max_expert_lora_rank
"""
_SAMPLING_OPTIONS = """
    max_tokens temperature extra_args top_p top_k min_p seed stop_token_ids ignore_eos logprobs detokenize output_kind
    stream_interval
"""
EngineArgs = make_dataclass("EngineArgs", [(name, object, None) for name in _ENGINE_OPTIONS.split()])
SamplingParams = make_dataclass("SamplingParams", [(name, object, None) for name in _SAMPLING_OPTIONS.split()])
RequestOutputKind = Enum("RequestOutputKind", ["DELTA"])


class LLMEngine:
    @classmethod
    def from_engine_args(cls, engine_args):
        return cls(engine_args)

    def __init__(self, engine_args):
        pass

    def add_request(self, request_id, prompt, params, *, lora_request=None):
        pass

    def abort_request(self, request_ids):
        pass


def install(folder, source):
    """With `folder` on the path, `source` is vLLM's CPU build."""
    (folder / "vllm.py").write_text(source)
    declare(folder, f"{RELEASE}.0+cpu")


def declare(folder, version):
    (info := folder / f"vllm-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")


def provide_modules():
    modules = {
        "platforms": {"current_platform": SimpleNamespace(is_sleep_mode_available=lambda: True)},
        "sampling_params": {"SamplingParams": SamplingParams, "RequestOutputKind": RequestOutputKind},
    }
    for name, members in modules.items():
        vars(sys.modules.setdefault(f"vllm.{name}", ModuleType(name))).update(members)
