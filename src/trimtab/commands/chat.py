"""`trimtab chat`: a conversation with a run's result, and another with its base model if asked."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from transformers.utils import logging as transformers_output

from trimtab.core.errors import InputError, explain_out_of_memory
from trimtab.core.records import Message, ModelInput
from trimtab.core.text import plural
from trimtab.data.errors import RowError
from trimtab.data.images import read_image, upright_size
from trimtab.data.messages import content_parts
from trimtab.doctor.preflight import check_gpus, preflight
from trimtab.export.generation import generate_reply
from trimtab.export.trained_model import TrainedModel, open_trained_model
from trimtab.hardware.detection import detect
from trimtab.hardware.parsing import get_nested
from trimtab.recipe.schema import sampling_params
from trimtab.runs.saved_run import SavedRun

_OOM_REMEDY = "Free the device, or leave out --compare. With CUDA_VISIBLE_DEVICES empty, the model runs on the CPU."


@dataclass
class ChatSession:
    """A model, and the conversation as that model has had it."""

    name: str
    kept: TrainedModel
    model: Any
    speaking: Callable[[], AbstractContextManager[Any]] = nullcontext
    history: list[Message] = field(default_factory=list)

    def read_image(self, path: str) -> bytes:
        """The file's content, if this model can be shown it."""
        try:
            vision = self.kept.tokenizer.require_vision()
            vision.count_tokens(upright_size(content := read_image(path)))
        except RowError as error:
            raise InputError(f"The message cannot be sent: {error}") from None
        return content

    def answer(self, text: str, write: Callable[[str], None], images: Sequence[bytes] = ()) -> list[str]:
        """Gives remarks for the user. An answer that is interrupted leaves the history as it was."""
        settings, context = sampling_params(self.kept.run.settings.sampling), self.kept.spec.context_length
        parts = [{"type": "image", "image": image} for image in images]
        asked = {"role": "user", "content": parts + content_parts(text) if images else text}
        history, prompt = self._fitted(asked, settings.max_new_tokens)
        room = min(settings.max_new_tokens, context - len(prompt.ids)) if context else settings.max_new_tokens
        with self.speaking(), explain_out_of_memory(_OOM_REMEDY):
            answer, ending = generate_reply(
                self.model, self.kept.tokenizer, prompt, replace(settings, max_new_tokens=room), write
            )
        remarks = []
        if forgotten := (len(self.history) - len(history)) // 2:
            remarks.append(f"The context is full: forgot the oldest {plural(forgotten, 'exchange')}.")
        if ending == "length":
            limit = "the run's sampling.max_new_tokens" if room == settings.max_new_tokens else "the end of the context"
            remarks.append(f"Cut off at {plural(room, 'token')}, {limit}.")
        if self.kept.tokenizer.has_template:
            self.history = [*history, asked, {"role": "assistant", "content": answer}]
        return remarks

    def _fitted(self, asked: Message, wanted: int) -> tuple[list[Message], ModelInput]:
        """The latest exchanges that leave room for an answer, and the prompt that they make with `asked`."""
        tokenizer, context, history = self.kept.tokenizer, self.kept.spec.context_length, self.history
        is_raw = not tokenizer.has_template and isinstance(asked["content"], str)
        while True:
            try:
                prompt = tokenizer.encode_with_images(asked["content"] if is_raw else [*history, asked])
            except RowError as error:
                raise InputError(f"The message cannot be sent: {error}") from None
            if not context or not history or len(prompt.ids) + min(wanted, context // 2) <= context:
                break
            history = history[2:]
        if context and len(prompt.ids) >= context:
            raise InputError(
                f"The message makes a prompt of {len(prompt.ids):,} tokens, and the model's context is {context:,}. "
                "Send a shorter one."
            )
        return history, prompt


def open_chat(run: SavedRun, *, compare: bool) -> list[ChatSession]:
    """The base model comes first."""
    transformers_output.disable_progress_bar()
    device = _device_for(run)
    kept = open_trained_model(run)
    if compare and kept.base is None:
        raise InputError(
            f"--compare: the run's base model, {run.settings.model}, is gone or has changed. "
            "Restore it, or leave out --compare."
        )
    with explain_out_of_memory(_OOM_REMEDY):
        result = ChatSession(f"step {run.step}", kept, kept.load(device))
        if not compare or kept.base is None:
            return [result]
        if kept.has_adapter:
            return [ChatSession("base", kept, result.model, result.model.disable_adapter), result]
        return [ChatSession("base", kept, kept.load_untuned(kept.base, device)), result]


def _device_for(run: SavedRun) -> str:
    """The first visible GPU, once it has passed a test. The CPU if there is none, or if the run asked for it."""
    if get_nested(run.tree, "resources", "device") == "cpu":
        return "cpu"
    machine = detect()
    gpus = check_gpus(machine)[:1]
    if not gpus:
        return "cpu"
    preflight(machine, gpus)
    return gpus[0].torch_type
