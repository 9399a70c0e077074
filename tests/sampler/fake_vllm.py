"""A package named vllm that samples with transformers, so that all of trimtab's side runs where vLLM is not installed.

It loads trimtab's logits processor and worker extension as vLLM does, and keeps the rules that vLLM keeps on a GPU.
`test_vllm.py` gives it and vLLM itself the same work.
"""

import json
import math
import pkgutil
import sys
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType, SimpleNamespace

from trimtab.sampler.vllm.checks import RELEASE


def install(folder, source=f"from {__name__} import *\nprovide_modules()\n"):
    """With `folder` on the path, `source` is vLLM's CPU build."""
    (folder / "vllm.py").write_text(source)
    declare(folder, f"{RELEASE}.0+cpu")


def declare(folder, version):
    (info := folder / f"vllm-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")


def provide_modules():
    modules = {
        "platforms": {"current_platform": SimpleNamespace(is_sleep_mode_available=lambda: True)},
        "sampling_params": {"SamplingParams": SimpleNamespace, "RequestOutputKind": SimpleNamespace(DELTA=1)},
        "lora.request": {"LoRARequest": lambda name, number, folder: SimpleNamespace(id=number, folder=Path(folder))},
        "config": {"set_current_vllm_config": nullcontext},
        "model_executor.model_loader.reload": {"start_reload": Model.start, "finish_reload": Model.finish},
        "v1.worker.gpu.sample.logits_processor.interface": {"LogitsProcessor": object},
    }
    for name, members in modules.items():
        vars(sys.modules.setdefault(f"vllm.{name}", ModuleType(name))).update(members)


class Model:
    def __init__(self, folder):
        from transformers import AutoModelForCausalLM

        self.stock = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
        self.weights, self.missing, self.updates = dict(self.stock.named_parameters()), set(), {}
        self.lora_manager, self.modules = self, [name for name, _ in self.stock.named_modules() if "_proj" in name]

    def start(self):
        self.missing = set(self.weights)

    def load_weights(self, tensors):
        for key, tensor in tensors:
            self.weights[key].copy_(tensor)
            self.missing.discard(key)

    def finish(self, config, device):
        assert not self.missing, f"The update left out {self.missing}."

    def add_adapter(self, request):
        from safetensors.torch import load_file

        config = json.loads((request.folder / "adapter_config.json").read_bytes())
        tensors = load_file(request.folder / "adapter_model.safetensors")
        names = {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in tensors}
        factors = {name: [tensors[f"base_model.model.{name}.lora_{x}.weight"] for x in "BA"] for name in names}
        self.updates[request.id] = {n: b @ a * config["lora_alpha"] / config["r"] for n, (b, a) in factors.items()}

    def get_adapter(self, number):
        return SimpleNamespace(loras=self.updates[number])

    def _get_lora_layer_weights(self, adapter, module):
        return adapter.loras.get(module)

    def logits(self, ids, adapter):
        import torch

        assert not self.missing, "The weights are being replaced."
        updates = self.updates[adapter.id] if adapter else {}
        merged = {f"{name}.weight": self.weights[f"{name}.weight"] + update for name, update in updates.items()}
        return torch.func.functional_call(self.stock, merged, torch.tensor([ids])).logits[:, -1]


EngineArgs = SimpleNamespace


class LLMEngine:
    @classmethod
    def from_engine_args(cls, arguments):
        assert arguments.logprobs_mode == "processed_logits"
        return cls(arguments)

    def __init__(self, arguments):
        self._model, self._longest = Model(arguments.model), arguments.max_model_len
        self._worker = pkgutil.resolve_name(arguments.worker_extension_cls)()
        self._worker.model_runner = SimpleNamespace(get_model=lambda: self._model, on_target_weights_replaced=tuple)
        self._worker.vllm_config, self._worker.device = SimpleNamespace(model_config=None), "cpu"
        (processor,) = map(pkgutil.resolve_name, arguments.logits_processors)
        self._processor = processor(None, SimpleNamespace(max_num_reqs=1, device="cpu"))
        self._running, self._cached, self._asleep = {}, {}, set()
        self.add_lora, self.remove_lora = self._model.add_adapter, self._model.updates.pop

    def collective_rpc(self, method, args=()):
        assert "weights" not in self._asleep
        getattr(self._worker, method)(*args)

    def sleep(self, level):
        assert not self._asleep and not self._running
        self._asleep = {"weights", "kv_cache"}
        self._cached.clear()
        for weight in self._model.weights.values() if level == 2 else ():
            weight.fill_(math.nan)

    def wake_up(self, tags):
        (tag,) = tags
        self._asleep.remove(tag)

    def add_request(self, name, inputs, settings, lora_request):
        import torch

        assert len(inputs["prompt_token_ids"]) + settings.max_tokens <= self._longest
        noise = torch.Generator().manual_seed(settings.seed)
        self._running[name] = inputs, settings, lora_request, noise, []

    def abort_request(self, names):
        for name in names:
            self._running.pop(name, None)

    def step(self):
        assert not self._asleep
        return [self._advance(name, *state) for name, state in list(self._running.items())]

    def _advance(self, name, inputs, settings, adapter, noise, drawn):
        ids = (*inputs["prompt_token_ids"], *drawn)
        if (key := (inputs["cache_salt"], ids)) not in self._cached:
            self._cached[key] = self._model.logits(ids, adapter)
        self._processor.add_request(0, settings)
        (logits,) = self._processor.apply(self._cached[key].clone(), SimpleNamespace(expanded_idx_mapping=[0]))
        top = logits.topk(settings.top_k or len(logits) if settings.temperature else 1)
        drawn.append(token := int(top.indices[top.values.softmax(-1).multinomial(1, generator=noise)]))
        if finished := token in settings.stop_token_ids or len(drawn) == settings.max_tokens:
            del self._running[name]
        output = SimpleNamespace(token_ids=[token], logprobs=[{token: SimpleNamespace(logprob=float(logits[token]))}])
        return SimpleNamespace(request_id=name, outputs=[output], finished=finished)
