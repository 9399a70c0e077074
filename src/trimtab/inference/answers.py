"""Answers any number of prompts in full batches, and holds only a window of them in memory."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from trimtab.core.event_loop import EventLoop
from trimtab.core.records import GenerationRequest, ModelInput
from trimtab.core.text import plural
from trimtab.data.errors import RowError
from trimtab.data.message_formats import is_blank
from trimtab.inference.model import InferenceModel, LoadedModel, open_model
from trimtab.inference.output_file import Answer
from trimtab.inference.prompts import PromptFormat, RowMap
from trimtab.inference.settings import ModelChoice, choose_model

log = logging.getLogger(__name__)

_WINDOW_BATCHES = 32
"""The batch runs empty at the end of each window, so a window has many batches."""
_WINDOW_BYTES = 256 * 2**20
_SHORT_SEQUENCE_TOKENS = 512

NumberedPrompt = tuple[int, ModelInput]


def answer_prompts(
    model: InferenceModel,
    loaded: LoadedModel,
    prompts: Iterable[tuple[int, ModelInput | Answer]],
    deliver: Callable[[int, Answer], None],
) -> None:
    """Pass each prompt's number and answer to `deliver`, as soon as it is done. One that is an `Answer` already is.

    A prompt's random numbers depend only on the seed and on its number.
    """

    async def answer(prompt: ModelInput, numbers: list[int]) -> tuple[list[int], Answer]:
        params = model.sampling
        if context := model.context_length:
            params = replace(params, max_new_tokens=min(params.max_new_tokens, context - len(prompt.ids)))
        request = GenerationRequest(prompt.ids, params, (model.config.run.seed, numbers[0]), prompt.images)
        completion = await loaded.sampler.generate(request)
        text = model.tokenizer.completion_text(completion.ids, params.stop)
        return numbers, Answer(text, completion.finish_reason, len(completion.ids))

    async def answer_together(group: list[NumberedPrompt]) -> None:
        distinct = _distinct(group) if model.sampling.temperature == 0 else [(prompt, [n]) for n, prompt in group]
        # One task delivers them all, so that none is delivered after an interrupt has cut `deliver` short.
        for finished in asyncio.as_completed([asyncio.create_task(answer(*entry)) for entry in distinct]):
            (first, *repeats), result = await finished
            deliver(first, result)
            for number in repeats:
                deliver(number, replace(result, tokens=0))

    with closing(EventLoop()) as event_loop:
        for window in _windows(prompts, _WINDOW_BATCHES * loaded.settings.parallel_episodes, deliver):
            if not loaded.policy.capabilities.kv_cache:  # The slow path pads each batch to its longest prompt.
                window.sort(key=lambda entry: len(entry[1].ids))
            for group in _by_length(window, model.sampling.max_new_tokens):
                event_loop.run(answer_together(group))


def generate_texts(
    name: str,
    prompts: Iterable[Any],
    overrides: Iterable[str] = (),
    step: str | None = None,
    row_map: RowMap | None = None,
) -> list[str]:
    """Return the completion of each prompt, which is a text, a list of messages or a row with the run's columns.

    Decoding is greedy, unless an override sets a temperature. A prompt that cannot be used raises `InputError`.
    """
    model = open_for_rows(choose_model(name, overrides, step, allows_start=True))
    prompt_format, encoded = PromptFormat(model, row_map), []
    for number, prompt in enumerate(prompts):
        is_prompt = isinstance(prompt, str | Sequence)
        try:
            if not is_prompt and not isinstance(prompt, Mapping):
                if is_blank(prompt):
                    raise RowError("the prompt is missing.", remedy="Drop or fill such rows, as with dropna().")
                remedy = "Pass a text, a list of messages or a row. astype(str) turns a column into text."
                raise RowError(f"the prompt is of type {type(prompt).__name__}.", remedy=remedy)
            encoded.append(prompt_format.encode_prompt(prompt) if is_prompt else prompt_format.encode_row(prompt))
        except RowError as error:
            raise error.at(f"prompts[{number}]") from None
    answers: dict[int, Answer] = {}
    if encoded:
        with model.load() as loaded:
            answer_prompts(model, loaded, enumerate(encoded), answers.__setitem__)
    if cut_off := sum(answer.finish_reason == "length" for answer in answers.values()):
        log.warning("%s", describe_cut_off(cut_off, model))
    return [answers[number].completion or "" for number in range(len(encoded))]


def open_for_rows(choice: ModelChoice) -> InferenceModel:
    """Open a model that will answer each prompt by itself, greedily unless an override says otherwise."""
    model = open_model(choice, greedy=True)
    if choice.is_start:
        model = model.starting_model()
    model.refuse_unused_cutoffs()
    if (run := model.choice.run) and run.tree.get("env"):
        log.warning("The run was trained with tools or an environment. Here it answers in one turn, without them.")
    return model


def describe_cut_off(count: int, model: InferenceModel) -> str:
    limit = f"sampling.max_new_tokens, which is {model.sampling.max_new_tokens:,}"
    return f"{plural(count, 'completion')} stopped at {limit}, or at the end of the model's context."


def _windows(
    prompts: Iterable[tuple[int, ModelInput | Answer]], size: int, deliver: Callable[[int, Answer], None]
) -> Iterator[list[NumberedPrompt]]:
    window: list[NumberedPrompt] = []
    count = held_bytes = 0
    for number, prompt in prompts:
        count += 1
        if isinstance(prompt, Answer):
            deliver(number, prompt)
        else:
            window.append((number, prompt))
            pixels = (array for image in prompt.images for array in image.inputs.values())
            held_bytes += prompt.ids.nbytes + sum(array.nbytes for array in pixels)
        if count == size or held_bytes > _WINDOW_BYTES:
            yield window
            window.clear()
            count = held_bytes = 0
    yield window


def _distinct(group: list[NumberedPrompt]) -> list[tuple[ModelInput, list[int]]]:
    """Return each distinct prompt with the numbers of its rows. Greedy decoding gives those the same answer."""
    distinct: dict[tuple[bytes | str, ...], tuple[ModelInput, list[int]]] = {}
    for number, prompt in group:
        key: tuple[bytes | str, ...] = (prompt.ids.tobytes(), *(image.digest for image in prompt.images))
        distinct.setdefault(key, (prompt, []))[1].append(number)
    return list(distinct.values())


def _by_length(window: list[NumberedPrompt], new_tokens: int) -> list[list[NumberedPrompt]]:
    """Group the prompts whose lengths are within a factor of two. Each slot of a KV cache has room for the longest."""
    groups: dict[int, list[NumberedPrompt]] = defaultdict(list)
    for number, prompt in window:
        groups[((len(prompt.ids) + new_tokens) // _SHORT_SEQUENCE_TOKENS).bit_length()].append((number, prompt))
    return list(groups.values())
