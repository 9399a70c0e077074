"""`trimtab chat`: a conversation with a model and, with `--compare`, another with its base model."""

import asyncio
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, aclosing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from trimtab.core.errors import InputError
from trimtab.core.records import NO_LIMIT, FinishReason, GenerationRequest, Message, ModelInput
from trimtab.core.text import plural
from trimtab.data.errors import RowError
from trimtab.data.images import read_image, upright_size
from trimtab.data.messages import content_parts
from trimtab.inference.model import InferenceModel, LoadedModel, open_model
from trimtab.inference.prompt_gaps import describe_prompt_gaps
from trimtab.inference.settings import ModelChoice
from trimtab.sampler.online import OnlineSampler

_PATHS_THAT_FIX_THE_ADAPTER = ("fused_lora", "chunked_lm_head")
"""Without these, and the paths that need them, peft can switch an adapter off."""


class NoBaseModelError(InputError):
    """A model has no base model to be compared with."""


@dataclass
class ChatSession:
    """One model and its conversation history."""

    name: str
    model: InferenceModel
    sampler: OnlineSampler
    context: int
    """The most tokens in a prompt and its answer."""
    model_context: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Entered around generation. For the base model of an adapter, it disables the adapter."""
    history: list[Message] = field(default_factory=list)

    def read_image(self, path: str) -> bytes:
        """Return an image file's bytes, after checking that this model can take it."""
        try:
            vision = self.model.tokenizer.require_vision()
            vision.count_tokens(upright_size(content := read_image(path)))
        except RowError as error:
            raise error.at("The message cannot be sent") from None
        return content

    def answer(self, text: str, write: Callable[[str], None], images: Sequence[bytes] = ()) -> list[str]:
        """Stream the answer to `write`, and return notes for the user. An interrupted answer changes no history."""
        params = self.model.sampling
        parts = [{"type": "image", "image": image} for image in images]
        message = {"role": "user", "content": parts + content_parts(text) if images else text}
        history, prompt = self._fit_history(message, params.max_new_tokens)
        room = min(params.max_new_tokens, self.context - len(prompt.ids))
        seed = self.model.config.run.seed if self.model.choice.overrides("run.seed") else secrets.randbits(63)
        key = (seed, len(prompt.ids))
        request = GenerationRequest(prompt.ids, replace(params, max_new_tokens=room), key, prompt.images)
        with self.model_context():
            answer, finish_reason = asyncio.run(self._stream(request, write))
        notes = []
        if forgotten := (len(self.history) - len(history)) // 2:
            notes.append(f"The context is full: forgot the oldest {plural(forgotten, 'exchange')}.")
        if finish_reason == "length":
            limit = "which is sampling.max_new_tokens" if room == params.max_new_tokens else "the end of the context"
            notes.append(f"Cut off at {plural(room, 'token')}, {limit}.")
        if self.model.tokenizer.has_template:
            self.history = [*history, message, {"role": "assistant", "content": answer}]
        return notes

    async def _stream(
        self, request: GenerationRequest, write: Callable[[str], None]
    ) -> tuple[str, FinishReason | None]:
        ids: list[int] = []
        written = 0
        async with aclosing(self.sampler.stream(request)) as tokens:
            async for token in tokens:
                ids.append(token.id)
                text = self.model.tokenizer.completion_text(np.array(ids), request.sampling_params.stop)
                # The rest of a character's bytes may be in the next token.
                complete = text if token.finish_reason else text.rstrip("\ufffd")
                write(complete[written:])
                written = max(written, len(complete))
        return text, token.finish_reason

    def _fit_history(self, message: Message, new_tokens: int) -> tuple[list[Message], ModelInput]:
        """Drop the oldest exchanges until an answer has room. Return the rest, and their prompt with `message`."""
        tokenizer, context = self.model.tokenizer, self.context
        history = self.history
        is_raw = not tokenizer.has_template and isinstance(message["content"], str)
        while True:
            try:
                prompt = tokenizer.encode_with_images(message["content"] if is_raw else [*history, message])
            except RowError as error:
                raise error.at("The message cannot be sent") from None
            if not history or len(prompt.ids) + min(new_tokens, context // 2) <= context:
                break
            history = history[2:]
        if len(prompt.ids) >= context:
            problem = f"The prompt would have {len(prompt.ids):,} tokens, and the model's context is {context:,}."
            raise InputError(problem, remedy="Send a shorter message.")
        return history, prompt


@contextmanager
def open_chat(choice: ModelChoice, *, compare: bool) -> Iterator[list[ChatSession]]:
    """Load the model and yield its session. With `compare`, the base model's session comes before it."""
    model = open_model(choice)
    model.refuse_unused_cutoffs()
    name, trained = f"step {choice.run.step}" if choice.run else "tuned", model.trained
    if not compare:
        with model.load() as loaded, _session(name, model, loaded) as session:
            yield [session]
    elif trained.has_adapter if trained else model.files.base:
        with model.load(_PATHS_THAT_FIX_THE_ADAPTER) as loaded, _session(name, model, loaded) as session:
            yield [replace(session, name="base", model_context=loaded.policy.tuned.disable_adapter), session]
    else:
        base = _base_model(model)
        with (
            model.load() as loaded,
            _session(name, model, loaded) as session,
            base.load() as loaded_base,
            _session("base", base, loaded_base) as base_session,
        ):
            yield [base_session, session]


def describe_chat(model: InferenceModel) -> list[str]:
    """Return what a user should know before reading the model's answers."""
    run = model.choice.run
    notes = describe_prompt_gaps(run.tree, run.folder.summary) if run else []
    if not model.tokenizer.has_template:
        notes.append("No chat template is in use, so the model continues each line as raw text, with no history.")
    return notes


def _base_model(model: InferenceModel) -> InferenceModel:
    """Return the model that a run of full fine-tuning started from."""
    if not model.trained:
        problem = f"{model.name} is neither a run nor an adapter, so it has no base model."
        raise NoBaseModelError(problem, key="--compare", remedy="Leave it out.")
    if not model.trained.base:
        problem = f"the run's base model, {model.trained.run.settings.model}, is gone or has changed."
        raise NoBaseModelError(problem, key="--compare", remedy="Restore it, or leave out --compare.")
    return replace(model, files=model.trained.base, is_untuned=True)


@contextmanager
def _session(name: str, model: InferenceModel, loaded: LoadedModel) -> Iterator[ChatSession]:
    """Run a sampler on a thread of its own, so that Ctrl-C cannot cut one of its steps short."""
    sampler = OnlineSampler(loaded.policy, model.stop_criteria, loaded.settings)
    thread = threading.Thread(target=sampler.run, daemon=True)
    thread.start()
    try:
        context = min(model.context_length or NO_LIMIT, loaded.settings.cache_tokens or NO_LIMIT)
        yield ChatSession(name, model, sampler, context)
    finally:
        sampler.stop()
        thread.join()
