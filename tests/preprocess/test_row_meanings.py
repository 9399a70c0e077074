"""What each field of a row becomes in the tokens and in the loss, under published chat templates."""

import functools
import json

import numpy as np
import pytest

import trimtab
from tests.envs_support import spelled_out
from tests.runs_support import lines, summary
from tests.templates_support import build, rendered, tokenizer_with_template
from trimtab import InputError
from trimtab.job.inputs import scan_rows, scorer_for
from trimtab.preprocess import scan
from trimtab.tokenization.chat_tokenizer import ChatTokenizer
from trimtab.tokenization.multi_turn import MultiTurnBuffer

ASK = "<|im_start|>assistant\n"
FUNCTION = {"name": "add", "description": "Add.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
ENDINGS = {"rl": {}, "sft": {"completion": "A"}, "dpo": {"chosen": "A", "rejected": "B"}}
for_every_format = pytest.mark.parametrize("row_format", ENDINGS)


def message(role, content, **fields):
    return {"role": role, "content": content} | fields


Q, A = message("user", "Q"), message("assistant", "A")
CALLING = message("assistant", "", tool_calls=[CALL])


@pytest.fixture(scope="module")
def under(tiny, tmp_path_factory):
    return functools.cache(
        lambda name, **chat: tokenizer_with_template(name, tiny(), tmp_path_factory.mktemp(name), **chat)
    )


@pytest.fixture(scope="module")
def qwen(under):
    return under("qwen2_5")


def stock(tokenizer, messages, **options):
    return tokenizer.hf_tokenizer.apply_chat_template(messages, tokenize=False, **options)


@for_every_format
@pytest.mark.parametrize(
    ("row", "messages", "options"),
    [
        ({"prompt": "Q", "System": "S"}, [message("system", "S"), Q], {}),
        ({"prompt": "Q", "system_prompt": "S"}, [message("system", "S"), Q], {}),
        ({"prompt": [message("developer", "S"), Q]}, [message("system", "S"), Q], {}),
        ({"prompt": [message("system", "S"), message("developer", "D"), Q]}, [message("system", "S\n\nD"), Q], {}),
        ({"instruction": "Q", "history": [["H", "A"]]}, [message("user", "H"), A, Q], {}),
        (
            {"prompt": "Q", "history": '[["H", "A"]]', "system": "S"},
            [message("system", "S"), message("user", "H"), A, Q],
            {},
        ),
        ({"instruction": "Q", "context": "C"}, [message("user", "Q\n\nC")], {}),
        ({"prompt": json.dumps([Q])}, [Q], {}),
        ({"prompt": "Q", "functions": [FUNCTION]}, [Q], {"tools": TOOLS}),
        ({"prompt": "Q", "chat_template_kwargs": {"enable_thinking": False}}, [Q], {"enable_thinking": False}),
        ({"prompt": "Q", "enable_thinking": "False"}, [Q], {"enable_thinking": False}),
    ],
)
def test_a_prompt_means_the_same_to_every_algorithm(under, row_format, row, messages, options):
    tokenizer = under("qwen3")
    whole, learned = rendered(tokenizer, row | ENDINGS[row_format], row_format)
    prompt = stock(tokenizer, messages, add_generation_prompt=True, **options)
    assert whole[-1].startswith(prompt)
    assert whole[-1].removeprefix(prompt).strip() == learned[-1]


def test_sft_learns_the_answers_of_a_history_and_dpo_does_not(qwen):
    row = {"instruction": "Q", "history": [["My goat is Juniper.", "Noted."]]}
    assert rendered(qwen, row | {"output": "A"})[1] == ["Noted.<|im_end|>A<|im_end|>"]
    assert rendered(qwen, row | ENDINGS["dpo"], "dpo")[1] == ["A<|im_end|>", "B<|im_end|>"]


@for_every_format
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_opening_words_are_continued_and_not_learned(under, name, row_format):
    tokenizer, prompt = under(name), [Q, message("assistant", "It is:")]
    whole, learned = rendered(tokenizer, {"prompt": prompt} | ENDINGS[row_format], row_format)
    assert whole[0].startswith(stock(tokenizer, prompt, continue_final_message=True) + learned[0])
    assert learned[0] == ("" if row_format == "rl" else "A" + tokenizer.decode([tokenizer.end_of_turn()]))


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
def test_opening_words_may_open_the_reasoning(under, name):
    row = {"prompt": [Q, message("assistant", "<think>\nFirst,")]}
    (prompt,), _ = rendered(under(name), row, "rl")
    (whole,), (learned,) = rendered(under(name), row | {"completion": " add.\n</think>\n\nA"})
    assert prompt.endswith("<think>\nFirst,") and prompt.count("<think>") == 1
    assert whole.startswith(prompt + learned) and learned.startswith(" add.\n</think>\n\nA")


def test_an_episode_continues_opening_words_in_one_sequence(qwen):
    buffer = MultiTurnBuffer(qwen, [Q, message("assistant", "It is")], [], forces_calls=False)
    for text in (" red", "Yes"):
        buffer.add_completion(buffer.next_prompt(), spelled_out(qwen, text), ())
        buffer.messages.append(Q)
    assert [message["content"] for message in buffer.messages] == ["Q", "It is red", "Q", "Yes", "Q"]


@pytest.mark.parametrize(
    ("tools", "turns"),
    [
        (
            {"functions": [FUNCTION]},
            [message("assistant", None, function_call={"name": "add", "arguments": '{"a": 1}'})],
        ),
        ({"tools": [FUNCTION]}, [CALLING | {"tool_calls": [{"name": "add", "arguments": json.dumps('{"a": 1}')}]}]),
        ({"tools": [json.dumps(FUNCTION)]}, [message("tool_call", json.dumps(CALL["function"]))]),
        ({"tools": TOOLS}, [message("assistant", [{"type": "tool_use", "name": "add", "input": {"a": 1}}])]),
        ({"tools": TOOLS}, [message("assistant", [{"type": "tool_call", "value": json.dumps(CALL["function"])}])]),
    ],
)
@pytest.mark.parametrize("name", ["qwen2_5", "gptoss"])
def test_every_spelling_of_a_call_gives_the_modern_forms_text(under, name, tools, turns):
    assert rendered(under(name), tools | {"messages": [Q, *turns]})[0] == [
        stock(under(name), [Q, CALLING], tools=TOOLS)
    ]


def test_a_call_under_glm_ends_with_the_token_that_opens_its_result(under):
    row = {"messages": [Q, CALLING, message("tool", "2"), A], "tools": TOOLS}
    (learned,) = rendered(under("glm4moe"), row)[1]
    assert learned.endswith("</tool_call><|observation|>\n<think></think>\nA<|user|>")


@pytest.mark.parametrize("flag", [{"loss": False}, {"Train": "false"}, {"loss_weight": 0.0}, {"masked": True}])
def test_a_flag_keeps_a_turn_out_of_the_loss(qwen, flag):
    assert rendered(qwen, {"messages": [Q, message("assistant", "Bad") | flag, Q, A]})[1] == ["A<|im_end|>"]


@pytest.mark.parametrize("row_format", ["sft", "rl"])
def test_answers_that_kto_marks_as_bad_are_left_out_and_counted(qwen, row_format):
    dataset = build(qwen, [{"messages": [Q, A], "label": label} for label in (True, False, "False")], row_format)
    assert (len(dataset.train), dataset.dropped) == (1, {"data.train": {'a bad answer ("label" is false)': 2}})


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "qwen2_5"])
@pytest.mark.parametrize(
    "answer",
    [
        message("assistant", "A", reasoning_content="Hm."),
        message("assistant", "<think>\nHm.\n</think>\n\nA"),
        message("assistant", [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "value": "A"}]),
    ],
)
def test_reasoning_is_learned_as_the_model_would_write_it(under, name, answer):
    tokenizer = under(name)
    (sample,) = build(tokenizer, [{"messages": [Q, answer]}]).train[0].samples
    prompt = tokenizer.encode("Q").tolist()
    assert sample.ids[: len(prompt)].tolist() == prompt and sample.loss_mask.argmax() == len(prompt)
    assert "<think>\nHm.\n</think>\n\nA" in tokenizer.decode(sample.ids.tolist())
    assert tokenizer.hf_tokenizer.convert_tokens_to_ids("</think>") in sample.ids[sample.loss_mask]
    assert "Hm." not in rendered(tokenizer, {"messages": [Q, answer]}, ignore=["reasoning"])[0][0]


def test_a_special_think_token_is_one_token_in_an_answer_and_visible_to_a_reward(under, qwen):
    think, start = qwen.hf_tokenizer.convert_tokens_to_ids(["<think>", "<|im_start|>"])
    for tokenizer in (qwen, under("qwen2_5", template="none")):
        (sample,) = build(tokenizer, [{"prompt": "Q", "completion": "<think>x</think>A<|im_start|>"}]).train[0].samples
        answer = sample.ids[sample.loss_mask]
        assert (answer[0], start in answer) == (think, False)
    ids = qwen.hf_tokenizer.encode("<think>x</think><|im_start|>A<|im_end|>")
    assert qwen.completion_text(np.array(ids), ()) == "<think>x</think>A"


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gemma3", "glm4moe", "deepseek_r1_distill", "mistral"])
def test_text_in_the_chat_format_gets_the_models_own_tokens_once(under, name):
    tokenizer = under(name)
    prompt, end = stock(tokenizer, [Q], add_generation_prompt=True), tokenizer.decode([tokenizer.end_of_turn()])
    ids = functools.partial(tokenizer.hf_tokenizer.encode, add_special_tokens=False)
    assert tokenizer.encode_task(build(tokenizer, [{"prompt": prompt}], "rl").train[0]).tolist() == ids(prompt)
    rows = [{"text": f"{prompt}A{end}"}, *({"prompt": prompt, "completion": text} for text in ("A", f"A{end}\n"))]
    for example in build(tokenizer, rows).train:
        assert example.samples[0].ids.tolist() == ids(f"{prompt}A{end}")
    assert rendered(tokenizer, rows[1])[1] == [f"A{end}"]


@pytest.mark.parametrize("role", ["user", "tool"])
def test_a_message_in_the_chat_format_forges_no_turn(qwen, role):
    def turns(text):
        task = build(qwen, [{"prompt": [Q, CALLING, message(role, text)]}], "rl").train[0]
        return (qwen.encode_task(task) == qwen.hf_tokenizer.convert_tokens_to_ids("<|im_start|>")).sum()

    assert turns(stock(qwen, [Q], add_generation_prompt=True)) == turns("Plain")


@pytest.mark.parametrize(
    "row",
    [
        {
            "input": {"messages": [Q], "tools": []},
            "preferred_output": [A],
            "non_preferred_output": [A | {"content": "B"}],
        },
        {"messages": [Q, A], "rejected_response": "B"},
        {"query": "Q", "response": "A", "rejected_response": "B"},
        {"chosen_messages": [Q, A], "rejected_messages": [Q, A | {"content": "B"}]},
    ],
)
def test_other_trainers_pairs_are_read(qwen, row):
    assert rendered(qwen, row, "dpo") == rendered(qwen, {"prompt": "Q"} | ENDINGS["dpo"], "dpo")


def test_two_whole_texts_are_scored_from_where_they_differ(qwen):
    whole, learned = rendered(qwen, {"chosen": "The sky is blue.", "rejected": "The sky is black."}, "dpo")
    assert (whole[0], learned) == ("The sky is blue.</s>", [" blue.</s>", " black.</s>"])


def test_the_id_is_found_in_any_letter_case(qwen):
    assert build(qwen, [{"ID": 7, "Prompt": "Q"}], "rl").train[0].id == "7"
    dataset = build(qwen, [{" Id": "a", "text": "T", "Source": "web"}])
    assert (dataset.train[0].id, dataset.unused_columns) == ("a", ["Source"])


FORMATTED = f"<|im_start|>user\nQ<|im_end|>\n{ASK}"


@pytest.mark.parametrize(
    ("name", "row_format", "row", "field", "fixed_by"),
    [
        ("qwen2_5", "sft", {"messages": [Q, A | {"weight": 0.5}]}, '"weight": 0.5', {"ignore": "weight"}),
        ("qwen2_5", "sft", {"messages": [Q, A | {"do_not_learn": 1}]}, "do_not_learn", {"ignore": "do_not_learn"}),
        ("qwen2_5", "sft", {"messages": [Q, A | {"use": False}]}, "has use", {"ignore": "use"}),
        ("qwen2_5", "rl", {"prompt": [Q | {"file": "notes"}]}, "has file", {"ignore": "file"}),
        ("qwen2_5", "sft", {"messages": [Q | {"train": True}, A]}, '"train"', {"train_on": "all"}),
        ("qwen2_5", "sft", {"messages": [Q, A], "label": 0}, '"label" is 0', {"ignore": "label"}),
        ("qwen2_5", "sft", {"messages": [Q, A], "weight": 0}, '"weight"', {"ignore": "weight"}),
        ("qwen2_5", "sft", {"messages": [Q, A], "videos": ["a.mp4"]}, '"videos"', {"ignore": "videos"}),
        ("qwen2_5", "sft", {"messages": [Q, A], "cot": "Hm"}, '"cot"', {"columns": {"reasoning": "cot"}}),
        ("qwen2_5", "sft", {"text": "T", "system": "S"}, '"system"', {"ignore": "system"}),
        ("qwen2_5", "rl", {"prompt": "Q", "choices": ["x"]}, '"choices"', {"columns": {"prompt_suffix": "choices"}}),
        ("qwen2_5", "rl", {"prompt": [message("system", "S"), Q], "system": "T"}, '"system"', {"ignore": "system"}),
        ("qwen2_5", "rl", {"prompt": "P", "messages": [Q, A, Q, A]}, "turns", {"columns": {"messages": "messages"}}),
        ("qwen2_5", "rl", {"prompt": FORMATTED, "system": "S"}, "chat format", {"ignore": "system"}),
        ("qwen2_5", "rl", {"prompt": "Q", "enable_thinking": False}, "enable_thinking", {"ignore": "enable_thinking"}),
        ("qwen2_5", "rl", {"messages": [Q, A], "answer": 4}, '"messages"', {"columns": {"prompt": "messages"}}),
        ("qwen2_5", "rl", {"prompt": [Q, A], "answer": "A"}, "answer away", {"columns": {"messages": "prompt"}}),
        ("qwen2_5", "dpo", {"ask": "Q", "chosen": "So A", "rejected": "So B"}, "ask", {"columns": {"prompt": "ask"}}),
        ("llama3_1", "sft", {"messages": [Q, CALLING | {"content": "So"}]}, "text", {"ignore": "text_beside_calls"}),
        ("gemma4", "sft", {"messages": [Q, A | {"thinking": "Hm"}]}, "reasoning of message 2", {"ignore": "reasoning"}),
    ],
)  # fmt: skip
def test_a_field_that_would_be_lost_is_refused_with_the_key_that_fixes_it(
    under, name, row_format, row, field, fixed_by
):
    with pytest.raises(InputError, match=f"data.train row 1: .*{field}") as refusal:
        build(under(name), [row], row_format)
    assert f"data.{next(iter(fixed_by))}" in str(refusal.value)
    assert len(build(under(name), [row], row_format, **fixed_by).train) == 1


def test_a_late_row_of_a_new_shape_is_refused_before_training(under, monkeypatch):
    monkeypatch.setitem(scan._FIRST_ROWS, "rl", 5)
    rows = [{"prompt": f"A question that is longer than the last row, {number}"} for number in range(100)]
    with pytest.raises(InputError, match=r"row 101: the chat template leaves out the text of message 3 \(system\)"):
        build(under("gptoss"), [*rows, {"prompt": [Q, A, message("system", "S"), Q]}], "rl", context=4096)


def test_a_stored_run_reads_its_rows_as_it_did(qwen):
    row = {"prompt": [Q, A], "system": "S", "history": [["H", "B"]], "choices": ["x"]}
    task = build(qwen, [row], "rl", reader_version=1).train[0]
    assert (task.prompt, task.roles["answer"]) == ([Q], "A")
    row = {"messages": [Q, A | {"loss": False, "note": "n"}], "label": False}
    assert rendered(qwen, row, reader_version=1)[1] == ["A<|im_end|>"]


@pytest.mark.parametrize(
    ("row_format", "row", "settings"),
    [
        ("rl", lambda text: {"prompt": text}, {}),
        ("rl", lambda text: {"prompt": [Q, CALLING, message("tool", text)]}, {}),
        ("sft", lambda text: {"prompt": "Q", "completion": text}, {}),
        ("sft", lambda text: {"messages": [Q, A | {"reasoning_content": text}]}, {}),
        ("sft", lambda text: {"text": text}, {"overlong": "drop"}),
        ("dpo", lambda text: {"prompt": "Q", "chosen": "A", "rejected": text}, {}),
    ],
)
def test_a_huge_row_is_dropped_without_tokenizing_all_of_it(qwen, monkeypatch, row_format, row, settings):
    sizes, encode = [], qwen.hf_tokenizer.encode
    monkeypatch.setattr(qwen.hf_tokenizer, "encode", lambda text, **k: sizes.append(len(text)) or encode(text, **k))
    dataset = build(qwen, [row("the " * 2_500_000), row("short")], row_format, context=4096, **settings)
    assert (len(dataset.train), dataset.counts()["dropped"]) == (1, 1)
    assert sum(sizes) < 200_000


def test_a_long_conversation_stays_if_each_of_its_sequences_fits(under):
    messages = [Q, A | {"reasoning_content": "x" * 10_000}] * 7
    assert len(build(under("qwen3"), [{"messages": messages}], context=12_000).train) == 1


@pytest.mark.slow
def test_a_run_samples_from_all_of_a_row_and_keeps_held_out_rows_out(recipe):
    template = "{{ mood }}{% for m in messages %}[{{ m.content }}]{% endfor %}"
    rows = [
        {"ID": f"r{n}", "prompt": f"Q{n}", "system": "S", "chat_template_kwargs": {"mood": "Calm"}} for n in range(4)
    ]

    def length(prompts, completions, **columns):
        assert all(isinstance(text, str) for text in prompts + completions)
        return [float(len(text)) for text in completions]

    asked, encode = [], ChatTokenizer.encode_with_images
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            ChatTokenizer,
            "encode_with_images",
            lambda self, *a: asked.append(self.decode(self.encode(*a))) or encode(self, *a),
        )
        settings = recipe(
            data={"train": rows, "eval": rows[:2]},
            chat={"template": template},
            reward=[{"use": length, "isolate": False, "on_error": "stop"}],
        )
        trimtab.train(settings)
    assert set(asked) == {f"Calm[S][Q{n}]" for n in range(4)}
    assert {line["task_id"] for line in lines("samples")} == {"r2", "r3"}
    assert summary()["rows"] == {"train": 2, "eval": 2, "dropped": 2}


def test_rl_names_the_columns_that_reach_neither_the_model_nor_a_reward():
    row = {"question": "Q", "A": "One", "B": "Two", "Level": 1, "answer": "A"}
    recipe = trimtab.Recipe(model="any/model", data={"train": [row]}, reward=lambda completion, level: 1.0)
    assert list(scan_rows(recipe, scorer_for(recipe))[0].parser.unused_columns) == ["A", "B"]


@pytest.mark.parametrize(("column", "skips"), [("train", False), ("Use for training", False), ("skip", True)])
@pytest.mark.parametrize("row_format", [*ENDINGS, "text"])
def test_a_flag_that_may_say_not_to_learn_a_row_is_refused(qwen, row_format, column, skips):
    row, row_format = (
        ({"text": "T"}, "sft") if row_format == "text" else ({"prompt": "Q"} | ENDINGS[row_format], row_format)
    )
    with pytest.raises(InputError, match=f'"{column}" is {skips}, which may say not to learn'):
        build(qwen, [row | {column: skips}], row_format)
    assert len(build(qwen, [row | {column: not skips}, row | {column: "Express"}], row_format).train) == 2
    assert len(build(qwen, [row | {column: skips}], row_format, ignore=[column]).train) == 1


def test_a_messages_metadata_is_accepted_and_not_shown(qwen):
    notes = {"language": "English", "redacted": False, "toxic": False, "country": "Peru", "turn_identifier": 7}
    assert rendered(qwen, {"messages": [Q | notes, A | notes]}) == rendered(qwen, {"messages": [Q, A]})


def test_a_conversation_beside_a_prompt_for_rl_may_go_on_from_it(qwen):
    more = [message("user", "More"), A]
    assert build(qwen, [{"prompt": "Q", "messages": [Q, A, *more]}], "rl").train[0].prompt == "Q"
    for row in (
        {"prompt": "More", "messages": [Q, A, *more]},
        {"prompt": "Q", "messages": [message("system", "S"), Q, A]},
    ):
        with pytest.raises(InputError, match="has turns that the prompt lacks"):
            build(qwen, [row], "rl")
