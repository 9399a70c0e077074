"""vLLM's process: it does what the trainer asks between the engine's steps. Any failure ends it."""

import os
import shutil
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

_OPTIONS = {
    "skip_tokenizer_init": True,
    "language_model_only": True,
    "generation_config": "vllm",  # Not the model's own temperature, top-k or penalties.
    "enable_prefix_caching": True,
    # After `Tempering`, the logit of a token that top-p, top-k and min-p let through is its log-probability.
    "logits_processors": ["trimtab.sampler.vllm.worker_extension:Tempering"],
    "logprobs_mode": "processed_logits",
    "worker_extension_cls": "trimtab.sampler.vllm.worker_extension.Extension",
    # The cache's size is given, so this only says how much of the device must be free. A learner may be on it.
    "gpu_memory_utilization": 0.01,
    "disable_log_stats": True,
    "use_tqdm_on_load": False,
}
_TOKENS_A_MESSAGE = 8


class VllmServer:
    def __init__(self, options: dict[str, Any]) -> None:
        if not options.get("enable_lora"):
            os.environ["VLLM_RELOAD_MODE"] = "direct"  # In place, and an error if any weight is left out.
        from vllm import EngineArgs, LLMEngine
        from vllm.platforms import current_platform

        arguments = EngineArgs(
            **_OPTIONS,
            **options,
            enable_sleep_mode=current_platform.is_sleep_mode_available(),
            distributed_executor_backend="mp" if options["tensor_parallel_size"] > 1 else "uni",  # Never Ray.
        )
        self._vllm = LLMEngine.from_engine_args(arguments)
        self._asleep: set[str] = set()
        self._running: set[str] = set()
        self._version = 0
        self._adapter: Any = None

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def add(self, number: int, prompt: list[int], settings: dict[str, Any]) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        parameters = SamplingParams(
            **settings,
            ignore_eos=True,  # The trainer names every end itself.
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            stream_interval=_TOKENS_A_MESSAGE,
        )
        # The salt keeps a prefix that was cached under earlier weights from being found.
        inputs = {"type": "token", "prompt_token_ids": prompt, "cache_salt": str(self._version)}
        self._vllm.add_request(str(number), inputs, parameters, lora_request=self._adapter)
        self._running.add(str(number))

    def drop(self, number: int) -> None:
        self._vllm.abort_request([str(number)])
        self._running.discard(str(number))

    def step(self) -> list[tuple[int, Any]]:
        answers = []
        for output in self._vllm.step():
            drawn = output.outputs[0]
            rows = zip(drawn.token_ids, drawn.logprobs or (), strict=True)
            answers.append((int(output.request_id), ([(t, row[t].logprob) for t, row in rows], output.finished)))
            if output.finished:
                self._running.discard(output.request_id)
        return answers

    def sleep(self, level: int) -> None:
        self._vllm.abort_request(list(self._running))
        self._running.clear()
        if self._asleep == {"kv_cache"}:  # vLLM sleeps only from fully awake.
            self.wake("kv_cache")
        self._vllm.sleep(level)
        self._asleep = {"weights", "kv_cache"}

    def wake(self, part: str) -> None:
        if part in self._asleep:
            self._vllm.wake_up([part])
            self._asleep.remove(part)

    def load_adapter(self, folder: str) -> None:
        from vllm.lora.request import LoRARequest

        if self._adapter:
            self._vllm.remove_lora(self._version)
        self._version += 1
        self._adapter = LoRARequest(f"policy-{self._version}", self._version, folder)
        self._vllm.add_lora(self._adapter)
        self._vllm.collective_rpc("check_adapter", args=(self._version,))

    def begin_weights(self) -> None:
        self._version += 1
        self._vllm.collective_rpc("begin_weights")

    def load_bucket(self, path: str) -> None:
        self._vllm.collective_rpc("load_bucket", args=(path,))

    def end_weights(self) -> None:
        self._vllm.collective_rpc("end_weights")


def _serve(line: Connection) -> None:
    inbox = SimpleQueue[Any]()
    threading.Thread(target=_receive, args=(line, inbox), daemon=True).start()
    number, _, (options,) = inbox.get()
    engine = VllmServer(options)
    line.send((number, None))
    while True:
        if engine.is_busy and inbox.empty():
            for answer in engine.step():
                line.send(answer)
            continue
        number, method, arguments = inbox.get()
        if method in ("add", "drop"):
            getattr(engine, method)(number, *arguments)
        else:
            line.send((number, getattr(engine, method)(*arguments)))


def _receive(line: Connection, inbox: SimpleQueue[Any]) -> None:
    """In a thread, so that the trainer never waits for a step to end."""
    while True:
        inbox.put(line.recv())


def _end_with_trainer(folder: str) -> None:
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGTERM)


def main() -> None:
    threading.Thread(target=_end_with_trainer, args=(sys.argv[2],), daemon=True).start()
    line = Connection(int(sys.argv[1]))
    os.set_inheritable(line.fileno(), False)
    try:
        _serve(line)
    except BaseException:
        sys.stdout.flush()
        traceback.print_exc()
    os.killpg(0, signal.SIGTERM)  # The ranks too. A normal exit would wait for them.


if __name__ == "__main__":
    main()
