import json

import pytest

from tests.chat_formats_support import FAMILIES, HERMES, QWEN3, family_tokenizer, sampled
from tests.templates_support import tokenizer_with_template
from trimtab.core.records import SampledToken
from trimtab.server.chat_prompt import encode_chat
from trimtab.server.chat_request import parse_chat_request
from trimtab.tokenization.answer_stream import AnswerFormat, AnswerReader

ADD = {"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}
QUESTION = {"role": "user", "content": "What is 35 + 7?"}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": '{"a": 7}'}}
AFTER_CALL = [
    QUESTION,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "42"},
]


def prompt_for(tokenizer, messages=(QUESTION,), **fields):
    return encode_chat(parse_chat_request(json.dumps({"messages": messages} | fields).encode()), tokenizer, 10**5)


def deltas(tokenizer, text, answer_format, cut=0):
    completion, reader, found = sampled(tokenizer, text), AnswerReader(tokenizer, answer_format), []
    ids = completion.ids.tolist()[: -cut or None]
    for number, token in enumerate(ids, 1):
        found.append(reader.read(SampledToken(token, 0.0, completion.finish_reason if number == len(ids) else None)))
        if found[-1].finish_reason:
            break
    return found


def joined(found):
    return "".join(d.reasoning for d in found), "".join(d.content for d in found), found[-1].calls


@pytest.fixture(scope="module")
def qwen(tiny, tmp_path_factory):
    return family_tokenizer(QWEN3, tiny(), tmp_path_factory.mktemp("qwen"))


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_streams_its_reasoning_calls_and_answer_apart(tiny, tmp_path, name):
    family = FAMILIES[name]
    tokenizer, reasoning = family_tokenizer(family, tiny(), tmp_path), "Hm." if family.reasons else ""
    first = prompt_for(tokenizer, tools=[ADD]).answer_format
    assert joined(deltas(tokenizer, family.call, first)) == (reasoning, "", [("add", {"a": 7})])
    second = prompt_for(tokenizer, AFTER_CALL, tools=[ADD]).answer_format
    assert joined(deltas(tokenizer, family.answer, second)) == (reasoning, "42", [])

    forced = prompt_for(tokenizer, tools=[ADD], tool_choice="required")
    assert tokenizer.decode(forced.model_input.ids.tolist()).endswith(forced.answer_format.forced)
    after_name = forced.answer_format.forced.rpartition("add")[2]
    rest = family.call.rpartition("add")[2].removeprefix(after_name)
    assert joined(deltas(tokenizer, rest, forced.answer_format)) == ("", "", [("add", {"a": 7})])


def test_a_character_is_never_split_and_half_of_one_at_the_limit_is_dropped(qwen):
    pieces = [delta.content for delta in deltas(qwen, "né 日本 🙂<|im_end|>", AnswerFormat())]
    assert [piece for piece in pieces if piece] == list("né 日本 🙂")
    assert joined(deltas(qwen, "a🙂", AnswerFormat(), cut=1))[1] == "a"


@pytest.mark.parametrize(
    ("text", "stop", "content", "reason"),
    [
        ("one EN two END three", ["END"], "one EN two ", "stop"),
        ("aaab and more", ["aab"], "a", "stop"),
        ("x日本y", ["本y", "z"], "x日", "stop"),
        ("it ends in EN", ["END"], "it ends in EN", "length"),
        ("<think>\nEND\n</think>\n\nyes\nno", ["END", "\n"], "yes", "stop"),
        ("<thinker> <|im_start|>x", [], "<thinker> x", "length"),
        ("  \n indented ", [], "  \n indented ", "length"),
    ],
)
def test_no_piece_of_a_stop_string_is_given_out_and_no_other_text_is_lost(qwen, text, stop, content, reason):
    found = deltas(qwen, text, AnswerFormat(stop=stop))
    assert (joined(found)[1], found[-1].finish_reason) == (content, reason)


def test_text_is_given_out_at_once_when_it_cannot_begin_a_call(qwen):
    found = deltas(qwen, f"1<2 ok.\n{HERMES}\n{HERMES}<|im_end|>", AnswerFormat(tools=[ADD], stop=['"']))
    assert [delta.content for delta in found[:3]] == ["1", "", "<2"]
    assert joined(found) == ("", "1<2 ok.", [("add", {"a": 7})] * 2)


@pytest.mark.parametrize("text", ["See:\n<tool_call>\n{'name': add}\n</tool_call>", HERMES[:30], "a <tool_c"])
def test_a_malformed_or_cut_off_call_is_the_text_that_was_sampled(qwen, text):
    assert joined(deltas(qwen, text, AnswerFormat(tools=[ADD]))) == ("", text, [])


def test_a_call_in_the_reasoning_or_without_tools_is_text(qwen):
    assert joined(deltas(qwen, f"<think>{HERMES}", AnswerFormat(tools=[ADD]))) == (HERMES, "", [])
    assert joined(deltas(qwen, HERMES, AnswerFormat())) == ("", HERMES, [])


def test_a_llama_answer_in_json_is_told_from_its_call(tiny, tmp_path):
    tokenizer = tokenizer_with_template("llama3_1", tiny(), tmp_path)
    answer_format = prompt_for(tokenizer, tools=[ADD]).answer_format
    call = '{"name": "add", "parameters": {"a": 7}}'
    assert joined(deltas(tokenizer, f"{call}<|eot_id|>", answer_format)) == ("", "", [("add", {"a": 7})])
    for text in ('{"name": "Ada"}', f"Like {call}"):
        assert joined(deltas(tokenizer, f"{text}<|eot_id|>", answer_format)) == ("", text, [])


def test_a_recipes_own_stop_string_stays_in_the_answer(qwen):
    assert joined(deltas(qwen, "<a>7</a", AnswerFormat(last_strings=["</"]), cut=1))[1] == "<a>7</"
