"""The main module of vLLM's process. It serves `VllmClient` between the engine's steps, and any failure ends it."""

import os
import shutil
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

_ENGINE_ARGS = {
    "skip_tokenizer_init": True,
    "language_model_only": True,
    "generation_config": "vllm",  # This ignores the model's own temperature, top-k and penalties.
    "enable_prefix_caching": True,
    # After this processor, the logit of a token that top-p, top-k and min-p let through is its log-probability.
    "logits_processors": ["trimtab.sampler.vllm.worker_extension:TemperatureProcessor"],
    "logprobs_mode": "processed_logits",
    "worker_extension_cls": "trimtab.sampler.vllm.worker_extension.AdapterCheck",
    # The KV cache's size is given, so this only says how much of the device must be free. A learner may be on it.
    "gpu_memory_utilization": 0.01,
    "disable_log_stats": True,
    "use_tqdm_on_load": False,
}
_TOKENS_PER_MESSAGE = 8


class VllmServer:
    """Wraps vLLM's `LLMEngine` in the methods that `VllmClient` calls by name."""

    def __init__(self, engine_args: dict[str, Any]) -> None:
        transfers_weights = "weight_transfer_config" in engine_args
        if transfers_weights:
            os.environ["VLLM_RELOAD_MODE"] = "direct"  # Weights load in place, and a missing one is an error.
        from vllm import EngineArgs, LLMEngine
        from vllm.platforms import current_platform

        args = EngineArgs(
            **_ENGINE_ARGS,
            **engine_args,
            enable_sleep_mode=current_platform.is_sleep_mode_available(),
            distributed_executor_backend="mp" if engine_args["tensor_parallel_size"] > 1 else "uni",  # Never Ray.
        )
        if engine_args.get("quantization") == "bitsandbytes":
            from trimtab.sampler.vllm.four_bit_loader import replace_bitsandbytes_loader

            replace_bitsandbytes_loader()
        self._engine = LLMEngine.from_engine_args(args)
        if transfers_weights:
            self._engine.collective_rpc("init_weight_transfer_engine", kwargs={"init_info": {"packed": True}})
        self._sleeping_tags: set[str] = set()
        self.running: set[str] = set()
        self._weights_version = 0
        self._is_updating = False
        self._lora_request: Any = None

    def add_request(self, call_id: int, prompt: list[int], params: dict[str, Any]) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        sampling_params = SamplingParams(
            **params,
            ignore_eos=True,  # The trainer lists every stop token itself.
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            stream_interval=_TOKENS_PER_MESSAGE,
        )
        # The salt keeps a prefix that was cached under earlier weights from being found.
        inputs = {"type": "token", "prompt_token_ids": prompt, "cache_salt": str(self._weights_version)}
        self._engine.add_request(str(call_id), inputs, sampling_params, lora_request=self._lora_request)
        self.running.add(str(call_id))

    def abort_request(self, call_id: int) -> None:
        self._engine.abort_request([str(call_id)])
        self.running.discard(str(call_id))

    def step(self) -> list[tuple[int, Any]]:
        """Run one step of the engine, and return (call id, (new tokens with log-probabilities, finished)) for each."""
        results = []
        for output in self._engine.step():
            delta = output.outputs[0]
            pairs = zip(delta.token_ids, delta.logprobs or (), strict=True)
            tokens = [(token, logprobs[token].logprob) for token, logprobs in pairs]
            results.append((int(output.request_id), (tokens, output.finished)))
            if output.finished:
                self.running.discard(output.request_id)
        return results

    def sleep(self, level: int) -> None:
        self._engine.abort_request(list(self.running))
        self.running.clear()
        if self._sleeping_tags == {"kv_cache"}:  # vLLM can sleep only when it is fully awake.
            self.wake("kv_cache")
        self._engine.sleep(level)
        self._sleeping_tags = {"weights", "kv_cache"}

    def wake(self, tag: str) -> None:
        if tag in self._sleeping_tags:
            self._engine.wake_up([tag])
            self._sleeping_tags.remove(tag)

    def load_adapter(self, folder: str) -> None:
        from vllm.lora.request import LoRARequest

        if self._lora_request:
            self._engine.remove_lora(self._weights_version)
        self._weights_version += 1
        # peft stores one pair of tensors for all the experts of a layer, which vLLM calls the 3D layout.
        name = f"policy-{self._weights_version}"
        self._lora_request = LoRARequest(name, self._weights_version, folder, is_3d_lora_weight=True)
        self._engine.add_lora(self._lora_request)
        self._engine.collective_rpc("check_adapter", args=(self._weights_version,))

    def start_weight_update(self) -> None:
        """An update that the trainer gave up is still open, since vLLM cannot abort one. This one continues it."""
        self._weights_version += 1
        if not self._is_updating:
            self._engine.collective_rpc("start_weight_update")
        self._is_updating = True

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._engine.collective_rpc("update_weights", kwargs={"update_info": update_info})

    def finish_weight_update(self) -> None:
        self._engine.collective_rpc("finish_weight_update")
        self._is_updating = False


def _serve(pipe: Connection) -> None:
    inbox = SimpleQueue[Any]()
    threading.Thread(target=_receive, args=(pipe, inbox), daemon=True).start()
    call_id, _, (engine_args,) = inbox.get()
    server = VllmServer(engine_args)
    pipe.send((call_id, None))
    while True:
        if server.running and inbox.empty():
            for result in server.step():
                pipe.send(result)
            continue
        call_id, method, args = inbox.get()
        if method in ("add_request", "abort_request"):  # A request's results come from `step`.
            getattr(server, method)(call_id, *args)
        else:
            pipe.send((call_id, getattr(server, method)(*args)))


def _receive(pipe: Connection, inbox: SimpleQueue[Any]) -> None:
    """Read calls on a thread, so that the trainer never has to wait for a step before it can send."""
    while True:
        inbox.put(pipe.recv())


def _exit_with_trainer(folder: str) -> None:
    os.read(0, 1)  # This returns when the trainer closes standard input, or dies.
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGTERM)


def main() -> None:
    threading.Thread(target=_exit_with_trainer, args=(sys.argv[2],), daemon=True).start()
    pipe = Connection(int(sys.argv[1]))
    os.set_inheritable(pipe.fileno(), False)
    try:
        _serve(pipe)
    except BaseException:
        sys.stdout.flush()
        traceback.print_exc()
    os.killpg(0, signal.SIGTERM)  # This ends vLLM's ranks too. A normal exit would wait for them.


if __name__ == "__main__":
    main()
