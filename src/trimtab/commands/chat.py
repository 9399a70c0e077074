"""`trimtab chat`: a conversation with a run's trained model and, with `--compare`, another with its base model."""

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
    """One model and its conversation history."""

    name: str
    trained: TrainedModel
    model: Any
    model_context: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Entered around generation. For the base model of a LoRA run, it disables the adapter."""
    history: list[Message] = field(default_factory=list)

    def read_image(self, path: str) -> bytes:
        """Return an image file's bytes, after checking that this model can take it."""
        try:
            vision = self.trained.tokenizer.require_vision()
            vision.count_tokens(upright_size(content := read_image(path)))
        except RowError as error:
            raise error.at("The message cannot be sent") from None
        return content

    def answer(self, text: str, write: Callable[[str], None], images: Sequence[bytes] = ()) -> list[str]:
        """Stream the answer to `write`, and return notes for the user. An interrupted answer changes no history."""
        params = sampling_params(self.trained.run.settings.sampling)
        context = self.trained.spec.context_length
        parts = [{"type": "image", "image": image} for image in images]
        message = {"role": "user", "content": parts + content_parts(text) if images else text}
        history, prompt = self._fit_history(message, params.max_new_tokens)
        room = min(params.max_new_tokens, context - len(prompt.ids)) if context else params.max_new_tokens
        fitted = replace(params, max_new_tokens=room)
        with self.model_context(), explain_out_of_memory(_OOM_REMEDY):
            answer, finish_reason = generate_reply(self.model, self.trained.tokenizer, prompt, fitted, write)
        notes = []
        if forgotten := (len(self.history) - len(history)) // 2:
            notes.append(f"The context is full: forgot the oldest {plural(forgotten, 'exchange')}.")
        if finish_reason == "length":
            limit = "the run's sampling.max_new_tokens" if room == params.max_new_tokens else "the end of the context"
            notes.append(f"Cut off at {plural(room, 'token')}, {limit}.")
        if self.trained.tokenizer.has_template:
            self.history = [*history, message, {"role": "assistant", "content": answer}]
        return notes

    def _fit_history(self, message: Message, new_tokens: int) -> tuple[list[Message], ModelInput]:
        """Drop the oldest exchanges until an answer has room. Return the rest, and their prompt with `message`."""
        tokenizer, context = self.trained.tokenizer, self.trained.spec.context_length
        history = self.history
        is_raw = not tokenizer.has_template and isinstance(message["content"], str)
        while True:
            try:
                prompt = tokenizer.encode_with_images(message["content"] if is_raw else [*history, message])
            except RowError as error:
                raise error.at("The message cannot be sent") from None
            if not context or not history or len(prompt.ids) + min(new_tokens, context // 2) <= context:
                break
            history = history[2:]
        if context and len(prompt.ids) >= context:
            problem = f"The prompt would have {len(prompt.ids):,} tokens, and the model's context is {context:,}."
            raise InputError(problem, remedy="Send a shorter message.")
        return history, prompt


def open_chat(run: SavedRun, *, compare: bool) -> list[ChatSession]:
    """Load the run's model and return its session. With `compare`, the base model's session comes before it."""
    transformers_output.disable_progress_bar()
    device = _device_for(run)
    trained = open_trained_model(run)
    if compare and trained.base is None:
        problem = f"the run's base model, {run.settings.model}, is gone or has changed."
        raise InputError(problem, key="--compare", remedy="Restore it, or leave out --compare.")
    with explain_out_of_memory(_OOM_REMEDY):
        session = ChatSession(f"step {run.step}", trained, trained.load(device))
        if not compare or trained.base is None:
            return [session]
        if trained.has_adapter:
            return [ChatSession("base", trained, session.model, session.model.disable_adapter), session]
        return [ChatSession("base", trained, trained.load_base(trained.base, device)), session]


def _device_for(run: SavedRun) -> str:
    """Return the first visible GPU, after testing it, or the CPU if there is none or the run's recipe asks for it."""
    if get_nested(run.tree, "resources", "device") == "cpu":
        return "cpu"
    machine = detect()
    gpus = check_gpus(machine)[:1]
    if not gpus:
        return "cpu"
    preflight(machine, gpus)
    return gpus[0].torch_type
