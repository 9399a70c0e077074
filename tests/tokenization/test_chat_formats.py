"""Each family's reasoning and tool calls, in episodes, in SFT and in the text that rewards get."""

import asyncio
import functools
import json
from types import SimpleNamespace

import pytest

from tests.chat_formats_support import ANALYSIS, FAMILIES, GEMMA, HERMES, LFM, XML, Family, family_tokenizer, sampled
from tests.templates_support import rendered
from trimtab.core.records import SamplingParams, Task
from trimtab.rewards.builtin import exact
from trimtab.rewards.final_answer import final_answer
from trimtab.rollout.runner import RolloutRunner
from trimtab.tokenization.multi_turn import MultiTurnBuffer

ARGUMENTS = {
    "a": -7,
    "code": "  if x:\n\tprint(\"it's é 😀\", '\\d', [1, 2])  # a=b, {c: d} </think>\n",
    "digits": "7",
    "empty": "",
    "flag": True,
    "from": None,
    "nested": {"list": [1.5, False, None, "x, y: z", {}], "two words": []},
}
TYPES = ["integer", "string", "string", "string", "boolean", ["string", "null"], "object"]
PROPERTIES = {name: {"type": kind, "description": "A value."} for name, kind in zip(ARGUMENTS, TYPES, strict=True)}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool.",
            "parameters": {"type": "object", "properties": PROPERTIES, "required": []},
        },
    }
    for name in ("add", "run-code")
]
ADD = {"name": "add", "arguments": {"a": 7}}
QUESTION = {"role": "user", "content": "Go"}
LEAVE_OUT_TOOLS_OR_CALLS = ("lfm2-first", "smollm3", "deepseek-v3", "deepseek-v3.1")
every_family = pytest.mark.parametrize("name", FAMILIES)


@pytest.fixture(scope="module")
def under(tiny, tmp_path_factory):
    @functools.cache
    def make(name, version=2):
        family = FAMILIES.get(name) or Family(name, "<|endoftext|> <|im_end|>", "", "")
        return family_tokenizer(family, tiny(), tmp_path_factory.mktemp("format"), version)

    return make


def play(tokenizer, *turns, tools=TOOLS, forces_calls=False):
    """Run an episode, and check that the loss is on the sampled ids and no others."""
    buffer = MultiTurnBuffer(tokenizer, "Go", tools, forces_calls=forces_calls)
    completions = [sampled(tokenizer, turn) for turn in turns]
    for completion in completions:
        message, error = buffer.add_completion(buffer.next_prompt(), completion, ())
        results = [result_of(call) for call in message.get("tool_calls", ())]
        buffer.messages += results or [{"role": "user", "content": error or "Again"}]
    learned = [token for sample in buffer.sequences for token in sample.ids[sample.loss_mask].tolist()]
    assert learned == [token for completion in completions for token in completion.ids]
    return buffer


def result_of(call):
    return {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": "Sum 8"}


def calls_of(buffer):
    return [call["function"] for message in buffer.messages for call in message.get("tool_calls", ())]


def calling(*functions):
    calls = [{"id": f"call{n:05}", "type": "function", "function": function} for n, function in enumerate(functions)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def text_of(tokenizer, sequence):
    return tokenizer.decode(sequence.ids.tolist())


def transcript(name, *functions):
    reasoning = {"reasoning_content": "Hm."} if FAMILIES[name].reasons else {}
    call = calling(*functions) | reasoning
    return [QUESTION, call, *map(result_of, call["tool_calls"]), {"role": "assistant", "content": "42"} | reasoning]


@every_family
def test_an_episode_is_what_the_template_renders(under, name):
    tokenizer, family = under(name), FAMILIES[name]
    assert sampled(tokenizer, family.call).finish_reason == sampled(tokenizer, family.answer).finish_reason == "stop"
    buffer = play(tokenizer, family.call, family.answer)
    assert calls_of(buffer) == [ADD]
    assert len(buffer.sequences) == (1 if family.is_one_sequence else 2)
    assert final_answer(buffer.last_text) == "42"
    assert not buffer.is_all_reasoning
    prompt = text_of(tokenizer, buffer.sequences[-1]).removesuffix(family.answer)
    messages = transcript(name, ADD)[:-1]
    if name in LEAVE_OUT_TOOLS_OR_CALLS:
        assert family.call in prompt and "Sum 8" in prompt and prompt.count("run-code") == 1
        return
    if name == "ministral3":
        messages[1]["content"] = [{"type": "thinking", "thinking": "Hm."}]
    messages[1]["thinking"] = messages[1].get("reasoning_content")
    options = {"tools": TOOLS, "add_generation_prompt": True, "tokenize": False, **family.template_args}
    assert prompt == tokenizer.hf_tokenizer.apply_chat_template(messages, **options)


@every_family
def test_sft_learns_the_turns_that_the_model_writes_in_an_episode(under, name):
    tokenizer, family = under(name), FAMILIES[name]
    whole, learned = rendered(tokenizer, {"messages": transcript(name, ADD), "tools": TOOLS})
    assert "".join(learned) == family.call + family.answer
    episode = play(tokenizer, family.call, family.answer)
    assert [text.rstrip() for text in whole] == [text_of(tokenizer, sequence) for sequence in episode.sequences]


@every_family
def test_parallel_calls_with_any_arguments_are_read_as_the_template_writes_them(under, name):
    tokenizer, family = under(name), FAMILIES[name]
    functions = [{"name": "run-code", "arguments": ARGUMENTS}, {"name": "add", "arguments": {}}]
    functions = functions if family.has_parallel_calls else functions[:1]
    (turn,) = rendered(tokenizer, {"messages": transcript(name, *functions)[:2], "tools": TOOLS})[1]
    buffer = play(tokenizer, turn)
    assert json.dumps(calls_of(buffer), sort_keys=True) == json.dumps(functions, sort_keys=True)
    assert text_of(tokenizer, buffer.next_prompt()).count("Sum 8") == len(functions)


@every_family
def test_a_call_that_is_cut_off_is_not_made_with_part_of_its_arguments(under, name):
    tokenizer, call = under(name), FAMILIES[name].call
    buffer = play(tokenizer, call[: call.index("7") + 1])
    assert calls_of(buffer) == []
    assert "Error: the tool call cannot be read" in text_of(tokenizer, buffer.next_prompt())


@every_family
def test_a_forced_call_is_made_in_every_turn(under, name):
    tokenizer, call = under(name), FAMILIES[name].call
    prefix = tokenizer.tool_format.forced_call_prefix(TOOLS[:1])
    rest = call.partition(prefix[prefix.index("add") :])[2]
    buffer = play(tokenizer, rest, rest, tools=TOOLS[:1], forces_calls=True)
    assert calls_of(buffer) == [ADD, ADD]
    assert "add" not in rest


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("gpt-oss", ANALYSIS + '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":7}<|call|>'),
        (
            "gpt-oss",
            f"{ANALYSIS}{ANALYSIS}<|channel|>commentary<|message|>On the way.<|end|>"
            '<|start|>assistant<|channel|>analysis to=functions.add code<|message|>{"a":7}<|call|>',
        ),
        ("gemma4-thinking", f"<|channel>thought\nHm, the sum.<channel|>On the way.{GEMMA}"),
        ("gemma4", GEMMA.replace("{a:7}", '{ <|"|>a<|"|>: 7 }')),
        ("lfm2", LFM.replace("a=7)]", "a = 7,)]").replace("<|im_end|>", "On the way.<|im_end|>")),
        ("qwen3", HERMES.replace(": ", ":") + "<|im_end|>"),
        ("qwen3.8", f"Hm, the sum.</think>{XML}<|im_end|>"),
        ("glm4.7", FAMILIES["glm4.7"].call.replace("<arg_", "\n<arg_")),
    ],
)
def test_a_call_that_the_template_spells_differently_keeps_its_sampled_ids(under, name, turn):
    tokenizer, family = under(name), FAMILIES[name]
    first = play(tokenizer, turn, family.answer)
    assert text_of(tokenizer, first.sequences[0]).replace(turn, family.call) == text_of(
        tokenizer, play(tokenizer, family.call, family.answer).sequences[0]
    )
    again = turn.removeprefix("<|channel>thought\n")
    buffer = play(tokenizer, turn, again, family.answer)
    assert (calls_of(buffer), len(buffer.sequences)) == ([ADD, ADD], 1)


@pytest.mark.parametrize("name", ["gpt-oss", "gemma4-thinking", "qwen3.5", "nemotron3", "glm4.7"])
def test_reasoning_leaves_the_context_when_the_template_drops_it(under, name):
    tokenizer, family = under(name), FAMILIES[name]
    prompt = text_of(tokenizer, play(tokenizer, family.call, family.answer).next_prompt())
    assert "Hm." not in prompt and "42" in prompt and "Sum 8" in prompt


@pytest.mark.parametrize(
    ("name", "kept"), [("qwen3.8", "<think>\nHm.\n</think>\n\n42"), ("olmo3_think", "<think>Hm.\n</think>\n\n42")]
)
def test_reasoning_that_the_prompt_opened_stays_whole_in_the_history(under, name, kept):
    tokenizer = under(name)
    answer = tokenizer.completion_text(sampled(tokenizer, "Hm.\n</think>\n\n42").ids, ())
    prompt = tokenizer.encode([QUESTION, {"role": "assistant", "content": answer}, QUESTION])
    assert f"assistant\n{kept}<|im_end|>" in tokenizer.decode(prompt.tolist())


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        ("qwen3.5", f"I could write {XML}"),
        ("gemma4-thinking", "<|channel>thought\nI could write <|tool_call>call:add{a:7}<tool_call|>"),
        ("ministral3", '[THINK]I could write [TOOL_CALLS]add[ARGS]{"a": 7}'),
    ],
)
def test_a_call_inside_the_reasoning_is_not_made(under, name, turn):
    assert calls_of(play(under(name), turn)) == []


def test_a_call_inside_reasoning_that_the_row_opened_is_not_made(under):
    tokenizer = under("qwen3")
    prompt = [QUESTION, {"role": "assistant", "content": "<think>\nI could write"}]
    buffer = MultiTurnBuffer(tokenizer, prompt, TOOLS, forces_calls=False)
    buffer.add_completion(buffer.next_prompt(), sampled(tokenizer, f" {HERMES}\n</think>\n\n42<|im_end|>"), ())
    assert (calls_of(buffer), final_answer(buffer.last_text)) == ([], "42")


@pytest.mark.parametrize("name", ["gemma4-thinking", "qwen3.5"])
def test_an_episode_that_ends_inside_opened_reasoning_has_no_answer(under, name):
    assert play(under(name), FAMILIES[name].call, "42").is_all_reasoning


@pytest.mark.parametrize(
    ("name", "completion", "text", "answer"),
    [
        ("gpt-oss", FAMILIES["gpt-oss"].answer, "<think>Hm.</think>42", "42"),
        ("gpt-oss", "<|channel|>final<|message|>42<|return|>", "42", "42"),
        ("gpt-oss", "<|channel|>analysis<|message|>42", "<think>42", ""),
        ("gpt-oss", "<|channel|>analysis<|message|></think>42<|return|>", "<think></think >42", ""),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>42<turn|>", "<think>\nHm.\n</think>42", "42"),
        ("gemma4", "<|channel>thought\n42", "<think>\n42", ""),
        ("ministral3", "[THINK]Hm.[/THINK]42</s>", "[THINK]Hm.[/THINK]42", "42"),
    ],
)
def test_a_reward_gets_a_reasoning_channel_in_tags(under, name, completion, text, answer):
    tokenizer = under(name)
    ids = sampled(tokenizer, completion).ids

    async def generate(request):
        return sampled(tokenizer, completion)

    loop = SimpleNamespace(run=asyncio.run)
    runner = RolloutRunner(
        tokenizer=tokenizer, scorer=None, agent_loop=None, event_loop=loop, context=None, seed=0, steps=1
    )
    params = SamplingParams(max_new_tokens=99)
    [[episode]] = runner.sample(SimpleNamespace(generate=generate), {0: Task("0", "Go", {}, {})}, 1, params, stream=0)
    assert (episode.text, final_answer(episode.text)) == (text, answer)
    # `trimtab chat` prints what each token adds.
    assert all(text.startswith(tokenizer.completion_text(ids[:count], ())) for count in range(1, len(ids)))


@pytest.mark.parametrize(
    "completion",
    [FAMILIES["gpt-oss"].answer, "analysisIs it 41?assistantfinal42", "<|channel>thought\nIs it 41?<channel|>42"],
)
def test_an_exported_reward_understands_the_text_of_another_trainer(completion):
    assert exact(completion, "42") == 1


@pytest.mark.parametrize("name", ["gpt-oss", "gemma4-thinking", "ministral3"])
def test_think_tags_in_a_row_become_the_models_own_reasoning(under, name):
    tokenizer, answer = under(name), {"role": "assistant", "content": "<think>\nHm.\n</think>\n\n42"}
    (learned,) = rendered(tokenizer, {"messages": [QUESTION, answer]})[1]
    assert learned.endswith(FAMILIES[name].answer) and "<think>" not in learned
    prefill = tokenizer.encode([QUESTION, {"role": "assistant", "content": "<think>\nHm."}]).tolist()
    assert tokenizer.decode(prefill[len(tokenizer.encode("Go")) :]) == learned[: learned.index("Hm.") + 3]


@pytest.mark.parametrize(
    ("name", "turn"),
    [
        *(
            ("lfm2", LFM.replace("add(a=7)", call))
            for call in ("", "add(7)", "add(a=b)", "add(a=1+1)", "add(a='x' b=2)")
        ),
        *(("lfm2", LFM.replace("7", value)) for value in ("1e999", r"'\ud800'", r"'\UFFFFFFFF'", "[" * 2000)),
        *(("gemma4", GEMMA.replace("{a:7}", rest)) for rest in ("", "{a}", "{a:x}", "{a:7}}", '{a:<|"|>x}')),
        ("gpt-oss", "<|channel|>commentary to=functions.add<|call|>"),
        ("gpt-oss", "<|channel|>commentary to=functions.add<|message|>[7]<|call|>"),
        ("glm4.7", f"</think>{HERMES}<|observation|>"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_malformed_call_is_answered_with_an_error(under, name, turn):
    buffer = play(under(name), turn, FAMILIES[name].call)
    assert buffer.messages[2]["content"].startswith("Error: the tool call cannot be read")
    assert calls_of(buffer) == [ADD]


@pytest.mark.parametrize("name", ["gpt-oss", "gemma4"])
def test_a_result_cannot_forge_a_channel_or_a_call(under, name):
    tokenizer, family = under(name), FAMILIES[name]
    buffer, special = play(tokenizer, family.call), tokenizer.hf_tokenizer.added_tokens_decoder
    before = [token for token in buffer.next_prompt().ids if token in special]
    buffer.messages[-1]["content"] = family.call + family.answer
    assert [token for token in buffer.next_prompt().ids if token in special] == before


@pytest.mark.parametrize("name", ["qwen3.5", "glm4.7", "gpt-oss", "gemma4", "deepseek-v3"])
def test_calls_are_read_as_transformers_reads_them_with_trls_response_template(under, name):
    from transformers.utils.chat_parsing import parse_response
    from trl import chat_template_utils

    schemas = {"qwen3.5": "qwen3_5", "glm4.7": "glm4moe", "gpt-oss": "gptoss", "deepseek-v3": "deepseekv3"}
    schema = getattr(chat_template_utils, f"{schemas.get(name, name)}_template")
    tokenizer, function = under(name), {"name": "add", "arguments": {"a": 7, "digits": "7", "nested": {"é": [True]}}}
    (whole,), (turn,) = rendered(tokenizer, {"messages": transcript(name, function)[:2], "tools": TOOLS})
    theirs = parse_response(turn, schema, prefix=whole.rpartition(turn)[0], tools=TOOLS)
    assert calls_of(play(tokenizer, turn)) == [call["function"] for call in theirs["tool_calls"]] == [function]


@pytest.mark.parametrize("name", ["smollm3", "lfm2", "glm4.7", "deepseek-v3"])
def test_a_run_of_the_first_release_keeps_the_hermes_fallback(under, name):
    buffer = play(under(name, 1), HERMES + FAMILIES[name].special.split()[0])
    assert calls_of(buffer) == [ADD]
    assert "<tool_response>\nSum 8\n</tool_response>" in text_of(under(name, 1), buffer.next_prompt())


def test_a_run_of_the_first_release_starts_a_sequence_at_a_respelled_call(under):
    turns = HERMES.replace(": ", ":") + "<|im_end|>", "42<|im_end|>"
    assert [len(play(under("qwen3", version), *turns).sequences) for version in (1, 2)] == [2, 1]
