"""Turns a row into the prompt that training would have made of it. The row's answer, if it has one, is left out."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trimtab.core.errors import InputError
from trimtab.core.nested import get_nested
from trimtab.core.records import ModelInput, Prompt, Row, Task
from trimtab.data.columns import (
    columns_named,
    header_hints,
    is_chat_column,
    map_columns,
    missing_column,
    missing_configured_column,
)
from trimtab.data.errors import RowError
from trimtab.data.images import ImageLoader
from trimtab.data.message_formats import is_blank
from trimtab.data.messages import as_messages, text_of
from trimtab.data.parsed_rows import ChatRow, Conversation
from trimtab.data.rows import RowParser
from trimtab.data.trained_columns import MAIN_ROLES, TrainedColumns
from trimtab.data.unmapped_columns import value_that_skips
from trimtab.inference.run_columns import trained_columns
from trimtab.inference.settings import ModelChoice
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.data import CONTEXT_ROLES
from trimtab.recipe.fields import IN_MEMORY
from trimtab.recipe.fingerprints import code_fingerprint
from trimtab.recipe.user_code import load_function, user_traceback
from trimtab.recipe.variables import expand_variables
from trimtab.tokenization.plain_text import exceeds_token_limit

if TYPE_CHECKING:  # It imports torch.
    from trimtab.inference.model import InferenceModel

RowMap = Callable[[dict[str, Any]], Any]

_ANSWER_ROLES = ("completion", "answer", "chosen", "rejected", "reasoning", "label")
_NEVER_IN_A_PROMPT = ("label", "kto_tag", "answer", "solution", "ground_truth", "reward_model")
_NAMES_WITHOUT_THEIR_ANSWER = ("input", "query")
"""Training takes these for the prompt only beside `output` or `response`, which a new file lacks."""
_MAX_MISSING_COLUMNS = 4
_IF_IT_IS_THE_ANSWER = (
    "If it holds the answer, fill it with any valid one, which the model does not see, or set "
    "data.map=file.py:function to a function that makes only the prompt."
)


class PromptFormat:
    """A model's `data.map`, columns and chat template. `row_map` is a `data.map` that was passed from Python.

    If a run's sources have their own columns or maps, a row may be in the format of any one of them.
    """

    def __init__(self, model: "InferenceModel", row_map: RowMap | None = None) -> None:
        choice = model.choice
        has_new_map = bool(choice.config.data.map and choice.overrides("data.map"))
        trained = trained_columns(choice.run, has_new_map=has_new_map) if choice.run else None
        self._formats = [_SourceFormat(model, source, trained, row_map) for source in (choice, *choice.other_sources)]

    def map_fingerprint(self) -> str | None:
        """Return a digest of the code of `data.map`, once a row has been read."""
        return "".join(source.map_fingerprint() or "" for source in self._formats) or None

    def encode_prompt(self, prompt: Prompt) -> ModelInput:
        """Tokenize a text or a list of messages. A last turn by the assistant is left out, unless it has `prefix`."""
        return self._formats[0].encode_prompt(prompt)

    def encode_row(self, row: Any, folder: Path | None = None) -> ModelInput:
        """Tokenize a row's prompt, or raise `RowError`. The paths of its images are relative to `folder`."""
        prompts, errors = [], []
        for source in self._formats:
            try:
                prompts.append(source.encode_row(row, folder))
            except RowError as error:
                errors.append(error)
        if not prompts:
            raise errors[0]
        if any(not np.array_equal(other.ids, prompts[0].ids) for other in prompts[1:]):
            problem = "the run's sources have their own columns or map, and would make different prompts of this row."
            raise RowError(problem, remedy="Say how to read it, with data.columns.prompt=NAME or data.map.")
        return prompts[0]


class _SourceFormat:
    """The way in which one of a run's sources read its rows."""

    def __init__(
        self, model: "InferenceModel", choice: ModelChoice, trained: TrainedColumns | None, row_map: RowMap | None
    ) -> None:
        self._model, self._choice, self._data, self._trained = model, choice, choice.config.data, trained
        has_own_map = choice.run and choice.stored_data.get("map") != get_nested(choice.run.tree, "data", "map")
        self._row_map = None if has_own_map else row_map
        self._columns = chosen_columns(choice)
        self._parser_for = lru_cache(1000)(self._make_parser)
        self._pair_parser = RowParser(self._data, RowFormat.PAIRS)
        self._visible = lru_cache(1000)(self._visible_columns)

    def map_fingerprint(self) -> str | None:
        return self._data.map and code_fingerprint(expand_variables(self._data.map, "data.map"), "data.map")

    def encode_prompt(self, prompt: Prompt) -> ModelInput:
        column = "prompt" if isinstance(prompt, str) else "messages"
        if column == "prompt" and "text" in self._columns:
            return self._encode_text(prompt)
        parsed = RowParser(type(self._data)(), RowFormat.PROMPTS).parse({column: prompt}, 0, ImageLoader())
        return self._encode_task(parsed)

    def encode_row(self, row: Any, folder: Path | None = None) -> ModelInput:
        if not isinstance(row, Mapping):
            raise RowError(f"the row is a {type(row).__name__}.", remedy='Write an object, such as {"prompt": "..."}.')
        if self._row_map is None:
            self._row_map = _load_map(self._choice)
        missing: list[str] = []
        while True:
            try:
                mapped = self._row_map(dict(row) | dict.fromkeys(missing, "0"))
                break
            except Exception as error:
                name = error.args[0] if isinstance(error, KeyError) and error.args else None
                if missing and name == missing[-1]:  # Adding it did not help, so it is a key of some other dict.
                    raise _map_error(error, row, missing[:-1]) from None
                if not isinstance(name, str) or name in (*row, *missing) or len(missing) == _MAX_MISSING_COLUMNS:
                    raise _map_error(error, row, missing) from None
                missing.append(name)
        prompt = self._encode_mapped(mapped, folder)
        # `data.map` may read an answer that new rows lack. A stand-in is safe if its value does not change the prompt.
        for name in missing:
            try:
                other = self._row_map(dict(row) | dict.fromkeys(missing, "0") | {name: "1"})
            except Exception as error:
                raise _map_error(error, row, missing) from None
            if not np.array_equal(prompt.ids, self._encode_mapped(other, folder).ids):
                raise _map_error(None, row, [name])
        return prompt

    def _encode_mapped(self, row: Any, folder: Path | None) -> ModelInput:
        if not isinstance(row, Mapping):
            raise RowError(f"data.map returned a {type(row).__name__}.", remedy="It must return the row as a dict.")
        if not all(isinstance(name, str) for name in row):
            raise RowError("column names must be text.")
        if "text" in self._columns and (found := columns_named(row, [self._columns["text"].strip().lower()])):
            return self._encode_text(row[found[0]])
        row = {name: row[name] for name in self._visible(tuple(row))}
        if self._choice.row_format in (RowFormat.PAIRS, None):
            # A pair may keep its prompt inside its two answers.
            with suppress(RowError):
                if isinstance(pair := self._pair_parser.parse(row, 0, ImageLoader(folder)), ChatRow):
                    return self._encode_before_answer(pair.conversations[0])
        return self._encode_task(self._parser_for(tuple(row)).parse(row, 0, ImageLoader(folder)))

    def _visible_columns(self, names: tuple[str, ...]) -> tuple[str, ...]:
        return self._trained.visible(names, self._columns, self._data.ignore) if self._trained else names

    def _make_parser(self, names: tuple[str, ...]) -> RowParser:
        """Return a parser of prompts for rows with these columns, which cannot see the columns of answers."""
        is_rl = self._choice.row_format == RowFormat.PROMPTS
        columns = {role: name for role, name in self._columns.items() if role in ("prompt", "messages", *CONTEXT_ROLES)}
        main = next((role for role in MAIN_ROLES if role in self._columns), None)
        if main and not columns_named(names, [self._columns[main].strip().lower()]):
            if self._choice.overrides("data.columns") or not columns_named(names, ("prompt", "messages")):
                raise missing_configured_column(names, main, self._columns)
            columns = {}  # The row has a whole prompt instead of the columns that training made one from.
        answers = [name for role, name in self._columns.items() if role in _ANSWER_ROLES]
        ignored = {name.strip().lower() for name in (*self._data.ignore, *answers, *_NEVER_IN_A_PROMPT)}
        if "prompt" not in (found := map_columns(names, RowFormat.PROMPTS, columns, ignored)):
            usable = [name for name in _NAMES_WITHOUT_THEIR_ANSWER if name not in ignored]
            if len(candidates := columns_named(names, usable)) != 1:
                hint = "Or set data.columns.text to continue it as raw text." if "text" in names else ""
                raise missing_column(names, "prompt", hint)
            columns["prompt"] = found["prompt"] = candidates[0]
        if is_chat_column(found["prompt"]):
            ignored.add("output")  # Beside an answer, the parser would ask what a last assistant turn means.
        elif answer := columns_named(names, [name.strip().lower() for name in answers] or ("answer", "completion")):
            columns["answer"] = answer[0]  # The parser then refuses a prompt that ends with its own answer.
        if self._data.reader_version == 1 and not is_rl:  # That version left these out only for RL.
            columns = {role: role for role in ("system", "tools") if role in names and role not in ignored} | columns
        data = self._data.model_copy(update={"columns": columns, "ignore": tuple(ignored)})
        # A run's rewards may have read any column, and a flag that keeps a row out of training means nothing here.
        return RowParser(
            data, RowFormat.PROMPTS, is_for_reward=lambda name: is_rl or value_that_skips(name.lower()) is not None
        )

    def _encode_task(self, task: Any) -> ModelInput:
        if not isinstance(task, Task):
            raise RowError(f"the row has {task}.")
        self._refuse_huge([text_of(message["content"]) for message in as_messages(task.prompt, "user")])
        tokenizer = self._model.tokenizer.for_row(task.template_args)
        return self._within_limits(tokenizer.encode_with_images(task.prompt, task.tools))

    def _encode_before_answer(self, chat: Conversation) -> ModelInput:
        if chat.is_raw:
            return self._encode_text(chat.messages[0]["content"])
        prompt: Prompt = chat.messages[0]["content"] if chat.is_text_only else chat.messages[: chat.answer_turns[0]]
        if chat.assistant_prefix:
            turn, length = chat.assistant_prefix
            opening = {"role": "assistant", "content": text_of(chat.messages[turn]["content"])[:length]}
            prompt = [*chat.messages[:turn], opening]
        return self._encode_task(Task("", prompt, {}, {}, chat.tools, chat.template_args))

    def _encode_text(self, text: Any) -> ModelInput:
        """Tokenize a text that the model continues, with no chat template."""
        if not isinstance(text, str) or is_blank(text):
            raise RowError("the row has no text to continue.")
        self._refuse_huge([text])
        tokenizer = self._model.tokenizer
        ids = tokenizer.encode(text) if tokenizer.is_formatted(text) else tokenizer.encode_raw(text)
        return self._within_limits(ModelInput(ids))

    def _refuse_huge(self, texts: list[str]) -> None:
        """Refuse a prompt far beyond the context without tokenizing all of it, which could take gigabytes."""
        context = self._model.context_length
        if context and exceeds_token_limit(self._model.tokenizer.hf_tokenizer, texts, context):
            raise RowError(f"the prompt is longer than the model's context of {context:,} tokens.")

    def _within_limits(self, prompt: ModelInput) -> ModelInput:
        length, context, limit = len(prompt.ids), self._model.context_length, self._data.max_prompt_tokens
        if context and length >= context:
            raise RowError(f"the prompt has {length:,} tokens, and the model's context is {context:,}.")
        if limit and length > limit:
            raise RowError(f"the prompt has {length:,} tokens, and data.max_prompt_tokens is {limit:,}.")
        return prompt


def prompt_column_names(choice: ModelChoice) -> Collection[str]:
    """Return the lower-case names by which the header of a CSV file or a worksheet is recognized."""
    names: list[str] = []
    for source in (choice, *choice.other_sources):
        named = [name.strip().lower() for role, name in chosen_columns(source).items() if role in MAIN_ROLES]
        names += (*named, "prompt") if named else (*header_hints(RowFormat.PROMPTS, {}), *_NAMES_WITHOUT_THEIR_ANSWER)
    return names


def chosen_columns(choice: ModelChoice) -> dict[str, str]:
    """Return `data.columns`. An override of the prompt's column replaces the run's, whichever role that had."""
    columns, valid = dict(choice.config.data.columns), (*MAIN_ROLES, *CONTEXT_ROLES, *_ANSWER_ROLES)
    stored = choice.stored_data.get("columns", {})
    given = [role for role, name in columns.items() if stored.get(role) != name]
    for role in given:
        if role not in valid:
            remedy = f"Choose from: {', '.join((*MAIN_ROLES, *CONTEXT_ROLES))}."
            raise InputError("a prompt has no such part.", key=f"data.columns.{role}", remedy=remedy)
    if len(main := [role for role in given if role in MAIN_ROLES]) > 1:
        raise InputError(f"{' and '.join(main)} are two ways to read a row.", key="data.columns", remedy="Keep one.")
    return {role: name for role, name in columns.items() if not main or role in main or role not in MAIN_ROLES}


def _load_map(choice: ModelChoice) -> RowMap:
    """Return the function of `data.map`. As in `eval`, code that came with a run folder needs the user's consent."""
    reference, run = choice.config.data.map, choice.run
    if run and not choice.overrides("data.map"):
        if str(choice.stored_data.get("map")).startswith(IN_MEMORY):
            remedy = "Name it as data.map=file.py:function, or set data.map=null if the rows need no mapping."
            raise InputError(
                "the run's function was passed from Python, and is not stored.", key="data.map", remedy=remedy
            )
        file = Path(str(reference).rpartition(":")[0])
        came_with_run = reference and ("${" in reference or file.resolve().is_relative_to(run.folder.path.resolve()))
        if came_with_run and run.named_by_folder:
            raise InputError(
                f"{reference} came with the run folder. When you name a folder, trimtab runs none of its code and "
                "reads none of your environment variables.",
                remedy=f"If you trust it, name your own recipe or {run.folder.path / 'recipe.yaml'} instead.",
            )
    return load_function(expand_variables(reference, "data.map"), "data.map") if reference else dict


def _map_error(error: Exception | None, row: Row, missing: list[str]) -> RowError:
    if error and not missing:
        blanks = [name for name, value in row.items() if is_blank(value)]
        remedy = f'The column "{blanks[-1]}" is blank. {_IF_IT_IS_THE_ANSWER}' if blanks else None
        return RowError(f"data.map failed on this row:\n{user_traceback(error)}", remedy=remedy)
    problem = f'no "{missing[0]}" column, which data.map reads (found: {", ".join(map(str, row)) or "none"}).'
    return RowError(problem, remedy=f"Add it. {_IF_IT_IS_THE_ANSWER}" if error else "Add it, or override data.map.")
