"""Parses the rows that come with their answers: documents and conversations for SFT, and pairs for DPO."""

from collections.abc import Mapping
from os.path import commonprefix

from trimtab.core.records import Message, Prompt
from trimtab.data.cells import Cells
from trimtab.data.columns import is_chat_column, missing_column
from trimtab.data.errors import RowError, or_ignore
from trimtab.data.message_formats import is_blank, is_empty, read_flag
from trimtab.data.messages import as_messages, attach_images, has_content, text_of, text_or_messages
from trimtab.data.parsed_rows import ChatRow, Conversation, Document
from trimtab.data.unmapped_columns import appears_in

BAD_ANSWER = 'a bad answer ("{}" is false)'
_MAX_WORD_LENGTH = 30


def parse_sft_row(cells: Cells) -> Document | ChatRow | str:
    """Return the row as a document or a conversation, or the reason to drop it."""
    if _is_labeled_bad(cells):
        return BAD_ANSWER.format(cells.columns["label"])
    if "text" in cells.columns:
        return _parse_text(cells)
    if "messages" in cells.columns:
        prompt = text_or_messages(cells.get("messages"), "conversation", cells.options, is_chat=True)
        if isinstance(prompt, str):
            raise RowError("the conversation is text.", remedy="Write a list of messages, or set data.columns.text.")
        if prompt is None:
            return "an empty conversation"
        prompt = cells.with_suffix(prompt)
        if not _has_separate_completion(cells, prompt[-1]):
            return _chat_row(cells, [], prompt)
    elif (prompt := cells.prompt()) is None:
        return "an empty prompt"
    if (completion := cells.answer("completion", "completion")) is None:
        return "an empty completion"
    if _includes_prompt(completion):
        raise RowError("the completion is a whole conversation.", remedy="Name its column in data.columns.messages.")
    return _chat_row(cells, prompt, completion)


def parse_dpo_row(cells: Cells) -> ChatRow | str:
    """Return the row as a chosen and a rejected conversation, or the reason to drop it."""
    is_chat = is_chat_column(cells.columns["chosen"])
    chosen = cells.answer("chosen", "chosen answer", is_chat=is_chat)
    rejected = cells.answer("rejected", "rejected answer")
    if chosen is None or rejected is None:
        return "an empty answer"
    if is_chat and isinstance(chosen, list) and not _includes_prompt(rejected):  # It replaces the last turn.
        rejected = chosen[:-1] + as_messages(rejected, "assistant")
    if _stripped(chosen) == _stripped(rejected):
        return "a chosen answer that equals the rejected one"
    prompt: Prompt | None
    if _includes_prompt(chosen) or _includes_prompt(rejected):
        prompt, chosen, rejected = _split_off_shared_messages(chosen, rejected)
        _check_prompt_column(cells, prompt)
        prompt = cells.with_suffix(prompt)
    elif "prompt" not in cells.columns:
        return _parse_whole_texts(cells, chosen, rejected)
    elif (prompt := cells.prompt()) is None:
        return "an empty prompt"
    return _chat_row(cells, prompt, chosen, rejected)


def _parse_text(cells: Cells) -> Document | ChatRow | str:
    text = cells.answer("text", "text")
    if isinstance(text, list):
        raise RowError("the text is a list of messages.", remedy="Name its column in data.columns.messages.")
    if not text:
        return "an empty text"
    if cells.images():  # The text is their caption.
        return _chat_row(cells, "", text)
    for role in ("system", "history", "tools"):  # No chat template is applied to a document, so these would be lost.
        value = cells.get(role)
        if cells.options.is_strict and not is_empty(value) and not appears_in(value, as_messages(text, "user")):
            column = cells.columns[role]
            problem = f'the row is plain text, to which the column "{column}" cannot be added.'
            raise RowError(problem, remedy=or_ignore("Write the row as messages", column))
    return Document(cells.row_id, text)


def _has_separate_completion(cells: Cells, last: Message) -> bool:
    """Whether a column beside the messages follows the last one. An `answer` column only sums up an assistant turn."""
    column = cells.columns.get("completion")
    if column is None or last["role"] != "assistant":
        return column is not None
    is_completion = column.strip().lower() == "completion" or "completion" in cells.options.configured_roles
    return cells.options.is_strict and is_completion and not appears_in(cells.get("completion"), [last])


def _is_labeled_bad(cells: Cells) -> bool:
    """Whether the row has KTO's label for an answer to avoid. A label of 0 could just as well be a class."""
    if read_flag(label := cells.get("label")) is not False:
        return False
    if "label" in cells.options.configured_roles:
        return True
    if "text" in cells.columns:
        return False
    column = cells.columns["label"]
    if str(label).strip().lower() == "false" or column.lower() != "label":
        return True
    remedy = f"Set data.columns.label: {column} to leave such rows out, or data.ignore: [{column}] to learn them."
    raise RowError(f'the column "{column}" is {label}, which may mark a bad answer.', remedy=remedy)


def _split_off_shared_messages(chosen: Prompt, rejected: Prompt) -> tuple[list[Message], list[Message], list[Message]]:
    """Return the messages with which two whole conversations begin, and the rest of each."""
    chosen, rejected = as_messages(chosen, "assistant"), as_messages(rejected, "assistant")
    fork = next((i for i, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), 0)
    if not fork or not chosen[fork]["role"] == rejected[fork]["role"] == "assistant":
        problem = "chosen and rejected do not answer the same prompt."
        raise RowError(problem, remedy="Make them the same up to an assistant's message.")
    return chosen[:fork], chosen[fork:], rejected[fork:]


def _check_prompt_column(cells: Cells, shared: list[Message]) -> None:
    """Refuse a prompt column that says more than the messages with which both conversations begin."""
    column = cells.columns.get("prompt")
    if not cells.options.is_strict or column is None or is_chat_column(column):
        return
    texts = [text_of(message["content"]) for message in as_messages(cells.prompt() or [], "user")]
    if "prompt_suffix" not in cells.columns and not appears_in(texts, shared):
        problem = f'chosen and rejected are whole conversations, which lack the text of the column "{column}".'
        raise RowError(problem, remedy=or_ignore("Add it to both", column))


def _parse_whole_texts(cells: Cells, chosen: Prompt, rejected: Prompt) -> ChatRow:
    """Parse a pair that has no prompt column. The prompt is the words with which both texts begin."""
    hint = "Or write both answers whole, as messages or as texts that begin with the prompt."
    if not isinstance(chosen, str) or not isinstance(rejected, str):
        raise missing_column(cells.row, "prompt", hint)
    shared = commonprefix([chosen, rejected])  # noqa: RUF071 (these are not paths)
    last_space = max(shared.rfind(space, max(0, len(shared) - _MAX_WORD_LENGTH)) for space in " \n")
    prompt = shared[:last_space].rstrip(" ") if last_space > 0 else shared
    if not prompt.strip():
        raise missing_column(cells.row, "prompt", hint)
    # Two answers to a prompt in a column with an unknown name often begin alike too.
    known = [cells.columns.get(role) for role in ("chosen", "rejected", "id")]
    if possible_prompts := [
        column
        for column, value in cells.row.items()
        if column not in known and column.strip().lower() not in cells.options.ignored
        if isinstance(value, str | list | tuple | Mapping) and not is_empty(value)
    ]:
        hint = f"If both answers begin with their prompt, set data.ignore: [{', '.join(possible_prompts)}]."
        raise missing_column(cells.row, "prompt", hint)
    user = {"role": "user", "content": prompt}
    answers = [{"role": "assistant", "content": text[len(prompt) :]} for text in (chosen, rejected)]
    conversations = [Conversation([user, answer], (1,), is_text_only=True, is_raw=True) for answer in answers]
    return ChatRow(cells.row_id, tuple(conversations))


def _chat_row(cells: Cells, prompt: Prompt, *answers: Prompt) -> ChatRow | str:
    conversations = tuple([_conversation(cells, prompt, answer) for answer in answers])
    if not all(conversation.answer_turns for conversation in conversations):
        return "having no assistant's answer"
    return ChatRow(cells.row_id, conversations)


def _conversation(cells: Cells, prompt: Prompt, answer: Prompt) -> Conversation:
    """Join a prompt and what follows it. The model is trained on the assistant messages in `answer`."""
    before, after = as_messages(prompt, "user"), as_messages(answer, "assistant")
    prefix_length = 0
    if cells.options.is_strict and before and before[-1]["role"] == after[0]["role"] == "assistant":
        prefix_length = len(text_of(before[-1]["content"]))
        before, after = before[:-1], [_join_prefix(before[-1], after[0]), *after[1:]]
    if not is_blank(reasoning := cells.get("reasoning")) and "reasoning" not in cells.options.ignored:
        after = [*after[:-1], _with_reasoning(after[-1], str(reasoning), cells.columns["reasoning"])]
    own_messages, images = before + after, cells.images()
    if cells.options.is_strict:
        messages = cells.with_context(attach_images(own_messages, images, cells.image_loader))
    else:  # A stored run's fingerprint has the system column's images first, and its image column may supply them.
        messages = attach_images(cells.with_context(own_messages, load_images=False), images, cells.image_loader)

    answer_start = len(messages) - len(after)
    candidates = list(range(answer_start, len(messages)))
    if "chosen" not in cells.columns and not is_empty(cells.get("history")):
        # SFT trains on the answers in a history too, as LLaMA-Factory and ms-swift do.
        history_end = len(messages) - len(own_messages) + (1 if own_messages[0]["role"] == "system" else 0)
        candidates[:0] = range(min(answer_start, history_end))
    # A greeting that opens a conversation answers nothing.
    first_user = next((i for i, message in enumerate(messages) if message["role"] == "user"), len(messages))
    tools, template_args = cells.tools(), cells.template_args()
    has_extras = len(messages) != 2 or tools or images or template_args or "reasoning_content" in after[-1]
    return Conversation(
        messages,
        answer_turns=tuple(i for i in candidates if i > first_user and _is_answer(messages[i])),
        is_text_only=isinstance(prompt, str) and isinstance(answer, str) and not has_extras,
        tools=tools,
        template_args=template_args,
        assistant_prefix=(answer_start, prefix_length) if prefix_length else None,
        text_prompt=prompt if isinstance(prompt, str) else None,
    )


def _join_prefix(prefix: Message, answer: Message) -> Message:
    """Join the assistant's opening words, which end a prompt, and the answer that continues them."""
    if "tool_calls" in prefix or (prefix["content"] and "reasoning_content" in answer):
        raise RowError(
            "the prompt ends with an assistant's turn that the answer cannot continue, since it has a call or the "
            "answer has reasoning.",
            remedy="Write the row as one conversation, in the column messages.",
        )
    fields = {key: value for key, value in prefix.items() if key != "weight"}
    return fields | answer | {"content": text_of(prefix["content"]) + text_of(answer["content"])}


def _with_reasoning(answer: Message, reasoning: str, column: str) -> Message:
    if appears_in(reasoning, [answer]):
        return answer
    if answer["role"] != "assistant" or "reasoning_content" in answer:
        problem = f'the column "{column}" needs a last turn by the assistant that has no reasoning of its own.'
        raise RowError(problem, remedy=f"Set data.ignore: [{column}].")
    return answer | {"reasoning_content": reasoning}


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and has_content(message) and message.get("weight") != 0


def _includes_prompt(answer: Prompt) -> bool:
    return not isinstance(answer, str) and answer[0]["role"] != "assistant"


def _stripped(answer: Prompt) -> list[Message]:
    return [message | {"content": text_of(message["content"]).strip()} for message in as_messages(answer, "assistant")]
