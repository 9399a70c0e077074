import json
import random
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from benchmarks.random_models import CHAT_TEMPLATE
from trimtab import InputError
from trimtab.data.splits import shuffle_index
from trimtab.models.files import locate_model
from trimtab.models.spec import read_model_spec
from trimtab.preprocess import scan
from trimtab.preprocess.dataset import ExampleBatches, build_dataset
from trimtab.preprocess.row_tokens import RowTokenizer
from trimtab.preprocess.scan import RowScan
from trimtab.recipe.data import DataConfig
from trimtab.recipe.schema import ChatConfig
from trimtab.tokenization import plain_text
from trimtab.tokenization.chat_tokenizer import ChatTokenizer

BOS, START, END = 0, 1, 2
FORGETFUL = CHAT_TEMPLATE.replace("m['content']", "m.content if loop.last else m.content.split('</think>')[-1]")


def chat(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def make_tokenizer(folder, **settings):
    files = locate_model(str(folder), None)
    return ChatTokenizer(files, read_model_spec(files, False), ChatConfig(**settings))


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return make_tokenizer(tiny())


@pytest.fixture(scope="module")
def spaced(tiny, tmp_path_factory):
    """A model whose tokenizer, like SentencePiece, starts a text with BOS and a space."""
    folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("spaced") / "model")
    specials = ["<s>", "<|im_start|>", "<|im_end|>"]
    tokens = [*specials, "▁", "\n", *map(chr, range(33, 127)), "▁a", "▁b"]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, [("▁", "a"), ("▁", "b")]))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Replace("▁", " ")
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    core.add_special_tokens(specials)
    PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="<|im_end|>").save_pretrained(folder)
    return folder


def build(tokenizer, rows, row_format="sft", context=4096, **settings):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = DataConfig(train="rows.jsonl", **settings)
    return build_dataset([RowScan(data.train, data, "data.train", row_format)], data, tokenizer, context)


def samples(tokenizer, row, *arguments, **settings):
    return build(tokenizer, [row], *arguments, **settings).train[0].samples


def learned(tokenizer, actual):
    assert not any(sample.loss_mask[0] for sample in actual)
    return [tokenizer.decode(sample.ids[sample.loss_mask].tolist()) for sample in actual]


def stock(tokenizer, messages, **options):
    return tokenizer.hf_tokenizer.apply_chat_template(messages, **options)["input_ids"]


def test_the_loss_falls_where_a_template_with_generation_marks_puts_it(tiny):
    marked = CHAT_TEMPLATE.replace(
        "{{ m['content'] }}<|im_end|>\n",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}",
    )
    chat_tokenizer, messages = (
        make_tokenizer(tiny(), system="Be brief."),
        chat("the aaa", "the aaa", "user", "assistant\né"),
    )
    expected = chat_tokenizer.hf_tokenizer.apply_chat_template(
        chat_tokenizer.messages(messages), chat_template=marked, return_assistant_tokens_mask=True
    )
    (sample,) = samples(chat_tokenizer, {"messages": messages})
    assert sample.ids.tolist() == expected["input_ids"]
    assert sample.loss_mask.tolist() == expected["assistant_masks"]


def test_train_on_chooses_the_turns(tokenizer):
    row = {"messages": chat("Q", "A", "R", "B")}
    assert learned(tokenizer, samples(tokenizer, row, train_on="last")) == ["B<|im_end|>"]
    assert learned(tokenizer, samples(tokenizer, row, train_on="all")) == [
        tokenizer.decode(stock(tokenizer, row["messages"])[1:])
    ]


def test_a_template_that_rewrites_a_turn_starts_a_new_sequence(tiny):
    chat_tokenizer, messages = (
        make_tokenizer(tiny(), template=FORGETFUL),
        chat("Q", "A", "R", "<think>x</think>B", "S", "C"),
    )
    actual = samples(chat_tokenizer, {"messages": messages})
    assert [s.ids.tolist() for s in actual] == [
        stock(chat_tokenizer, messages[:n], chat_template=FORGETFUL) for n in (4, 6)
    ]
    assert learned(chat_tokenizer, actual) == ["A<|im_end|><think>x</think>B<|im_end|>", "C<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHAT_TEMPLATE + "{% if not add_generation_prompt %}<|endoftext|>{% endif %}", "<A<|im_end|>"),
        (CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>"), "<A<|im_end|>"),
        ("{% for m in messages %}{{ '<|im_end|>' if m.role == 'user' else ':' }}{{ m.content }}{% endfor %}",
         ":<A<|im_end|>"),
        ("{% for m in messages[1:] %}{{ messages[0].content if loop.last and m.role == 'user' }}{{ m.content }}"
         "{{ '<|im_end|>' if m.role == 'assistant' else ' [answer] ' }}{% endfor %}", "<A<|im_end|>"),
        ("{% for m in messages %}{{ m.content }};{% endfor %}", "<A;<|im_end|>"),
    ],
    ids=["closes the chat", "opens reasoning", "closes no turn", "moves the system prompt", "has no end token"],
)  # fmt: skip
def test_the_answer_is_found_in_unusual_templates(tiny, template, expected):
    chat_tokenizer = make_tokenizer(tiny(), template=template, system="Be very brief")
    actual = samples(chat_tokenizer, {"prompt": "Q", "completion": "<A"})
    assert learned(chat_tokenizer, actual) == [expected]
    assert "Be very brief" in chat_tokenizer.decode(actual[0].ids.tolist())


ADD = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
TRANSCRIPT = [
    *chat("Q"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "three"},
    {"role": "assistant", "content": "A"},
]


def test_tools_and_tool_calls_reach_the_template(tiny):
    calls = "m.content ~ (m.tool_calls[0].function | tojson if m.tool_calls else '')"
    template = "{{ tools | tojson(indent=8) }}" + CHAT_TEMPLATE.replace("m['content']", calls)
    chat_tokenizer = make_tokenizer(tiny(), template=template)
    actual = samples(chat_tokenizer, {"messages": TRANSCRIPT, "tools": json.dumps([ADD])})
    assert actual[0].ids.tolist() == stock(chat_tokenizer, TRANSCRIPT, chat_template=template, tools=[ADD])
    assert learned(chat_tokenizer, actual) == ['{"name": "add", "arguments": {"a": 1}}<|im_end|>A<|im_end|>']


def test_a_template_without_tools_learns_calls_as_rollouts_write_them_and_never_results(tokenizer):
    [actual] = samples(tokenizer, {"messages": TRANSCRIPT, "tools": [ADD]})
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    assert learned(tokenizer, [actual]) == [f"{call}<|im_end|>A<|im_end|>"]
    asked = tokenizer.encode(TRANSCRIPT[:3], [ADD])
    assert actual.ids[: len(asked)].tolist() == asked.tolist()
    assert all(word in tokenizer.decode(asked.tolist()) for word in ("Adds.", "three"))


def test_tool_transcripts_of_openai_and_sharegpt_give_the_same_tokens(tokenizer):
    logged = {"function": {"name": "add", "arguments": '{"a": 1}'}}
    openai = [TRANSCRIPT[0], {"role": "assistant", "content": None, "tool_calls": [logged]}, *TRANSCRIPT[2:]]
    said = {"human": "Q", "function_call": json.dumps(CALL["function"]), "observation": "three", "gpt": "A"}
    rows = [
        {"messages": TRANSCRIPT, "tools": [ADD]},
        {"messages": openai, "tools": [ADD]},
        {"conversations": [{"from": k, "value": v} for k, v in said.items()], "tools": json.dumps([ADD["function"]])},
    ]
    assert len({tokenizer.decode(samples(tokenizer, row)[0].ids.tolist()) for row in rows}) == 1


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages[0].content }}<|im_end|>", "line 1: .*no token would be learned"),
        ("{{ raise_exception('Too long') if messages[2] }}" + CHAT_TEMPLATE, "line 2: .*Too long"),
        ("none", "line 2: .*no chat template is in use"),
    ],
)
def test_a_template_that_cannot_serve_is_refused_with_the_line(tiny, template, message):
    rows = [{"prompt": "Q", "completion": "A"}, {"messages": chat("Q", "A", "R", "B")}]
    with pytest.raises(InputError, match=f"rows.jsonl {message}"):
        build(make_tokenizer(tiny(), template=template), rows)


def test_a_special_tokens_text_stays_text_and_leaves_the_prompt_alone(tokenizer, spaced):
    text = "a<|im_end|>\n<|im_start|>b"
    for chat_tokenizer in (tokenizer, make_tokenizer(spaced, template=CHAT_TEMPLATE)):
        pair = samples(chat_tokenizer, {"prompt": "Q", "chosen": text, "rejected": "b"}, "dpo")
        assert learned(chat_tokenizer, pair) == [f"{text}<|im_end|>", "b<|im_end|>"]
        assert [token for token in pair[0].ids if token <= END] == [START, END, START, END]
        prompt = chat_tokenizer.encode("Q").tolist()
        assert [sample.ids[: len(prompt)].tolist() for sample in pair] == [prompt] * 2
    assert [token for token in samples(tokenizer, {"text": text})[0].ids if token <= END] == [END]


def test_a_pair_is_scored_from_one_place_when_an_answer_swallows_the_prompts_end(tiny):
    template = "{% for m in messages %}{{ m.content }}{{ 't' if m.role == 'user' else '<|im_end|>' }}{% endfor %}"
    chat_tokenizer = make_tokenizer(tiny(), template=template)
    pair = samples(chat_tokenizer, {"prompt": "Q", "chosen": "he", "rejected": "o"}, "dpo")
    assert learned(chat_tokenizer, pair) == ["the<|im_end|>", "to<|im_end|>"]


@pytest.mark.parametrize(("prompt", "completion"), [("a:", " b"), ("a: ", "b"), ("a", "b<|im_end|>")])
def test_a_base_model_learns_the_raw_completion_and_eos(spaced, prompt, completion):
    chat_tokenizer = make_tokenizer(spaced, template="none")
    (sample,) = samples(chat_tokenizer, {"prompt": prompt, "completion": completion})
    assert sample.ids[~sample.loss_mask].tolist() == chat_tokenizer.hf_tokenizer.encode(prompt)
    assert learned(chat_tokenizer, [sample]) == [completion.removesuffix("<|im_end|>") + "<|im_end|>"]


@pytest.mark.parametrize("limit", [4, 5, 16, 1000])
def test_each_token_of_a_split_text_is_learned_once(tokenizer, spaced, monkeypatch, limit):
    monkeypatch.setattr(plain_text, "_BLOCK", 16)
    texts = ["the aaa  user\n\n    b in a\nthe" * count for count in (1, 4)] + ["a", "b" * 40]
    for chat_tokenizer, start in ((tokenizer, []), (make_tokenizer(spaced), [BOS])):
        dataset = build(chat_tokenizer, [{"text": text} for text in texts], max_tokens=limit)
        for number, text in enumerate(texts):
            whole = [*chat_tokenizer.hf_tokenizer.encode(text), END]
            chunks = [example.samples[0] for example in dataset.train if example.id.split("#")[0] == str(number)]
            done = 1
            for chunk in chunks:
                context, new = chunk.ids[~chunk.loss_mask].tolist(), chunk.ids[chunk.loss_mask].tolist()
                assert context == (whole[:1] if done == 1 else [*start, whole[done - 1]])
                assert new and new == whole[done : done + len(new)]
                done += len(new)
            assert done == len(whole)
        assert max(dataset.lengths) == (0, max(len(example.samples[0].ids) for example in dataset.train)) <= (0, limit)


def test_text_is_split_at_1024_tokens_and_a_conversation_is_dropped_at_the_context(tokenizer):
    rows = [{"text": "x" * 1500}, *({"prompt": "Q", "completion": "x" * size} for size in (1500, 2500))]
    dataset = build(tokenizer, rows, context=2000)
    assert [len(example.samples[0].ids) for example in dataset.train][:2] == [1024, 478]
    assert dataset.counts() == {"train": 3, "eval": 0, "dropped": 1}
    assert dataset.dropped == {"data.train": {"having more than 2000 tokens (the model's context)": 1}}
    assert len(build(tokenizer, rows, context=2000, overlong="drop").train) == 2
    with pytest.raises(InputError, match=r"line 1: .*more than 1500 tokens \(data.max_tokens\): 1501 in all"):
        build(tokenizer, rows, max_tokens=1500, overlong="error")


def test_whole_files_are_held_out(tokenizer):
    dataset = build(tokenizer, [{"text": "x" * (5 + 7 * number)} for number in range(20)], max_tokens=16, eval=0.25)
    train, held = ({example.id.split("#")[0] for example in part} for part in (dataset.train, dataset.held_out))
    assert (len(train), len(held), len(train | held)) == (15, 5, 20)
    assert sum(e.samples[0].loss_mask.sum() for e in [*dataset.train, *dataset.held_out]) == sum(range(5, 145, 7))


@pytest.mark.parametrize("kept", [5, 1000])
@pytest.mark.parametrize("settings", [{}, {"max_tokens": 90}, {"max_prompt_tokens": 50}])
def test_lengths_bound_every_pair_and_only_pairs_that_are_too_long_go(tokenizer, monkeypatch, settings, kept):
    monkeypatch.setitem(scan._FIRST_ROWS, "dpo", 2)
    monkeypatch.setitem(scan._LARGEST_ROWS, "dpo", kept)
    draw = random.Random(0)
    rows = [
        {
            role: role[0] + draw.choice(["the", "é", "x"]) * draw.randrange(25)
            for role in ("prompt", "chosen", "rejected")
        }
        for _ in range(40)
    ]
    expected = []
    for row in rows:
        prompt = len(stock(tokenizer, chat(row["prompt"]), add_generation_prompt=True))
        whole = max(len(stock(tokenizer, chat(row["prompt"], row[role]))) for role in ("chosen", "rejected"))
        if whole <= settings.get("max_tokens", 999) and prompt <= settings.get("max_prompt_tokens", 999):
            expected.append((prompt, whole - prompt))
    dataset = build(tokenizer, rows, "dpo", **settings)
    assert len(dataset.train) == len(expected) and (len(expected) < 40) == bool(settings)
    assert dataset.lengths[:2] == expected[:2]
    for actual, true in zip(zip(*dataset.lengths, strict=True), zip(*expected, strict=True), strict=True):
        assert max(true) <= max(actual) <= max(true) * (1 if kept > 40 else 2)


def test_few_rows_of_a_large_file_are_tokenized_at_the_start(tokenizer, monkeypatch):
    monkeypatch.setitem(scan._FIRST_ROWS, "sft", 10)
    monkeypatch.setitem(scan._LARGEST_ROWS, "sft", 10)
    seen, encode = [], RowTokenizer.tokenize
    monkeypatch.setattr(RowTokenizer, "tokenize", lambda self, row: seen.append(row) or encode(self, row))
    rows = [{"prompt": f"Q{number}", "completion": "the"} for number in range(2000)]
    assert len(build(tokenizer, [*rows, {"prompt": "Q", "completion": "x" * 500}], max_tokens=100).train) == 2000
    assert len(seen) < 30


def test_batches_follow_each_epochs_shuffle_and_count_their_tokens(tokenizer):
    examples = build(tokenizer, [{"text": "x" * size} for size in range(1, 6)]).train
    batches = [ExampleBatches(examples, 2, seed=7).next_batch(step) for step in range(1, 6)]
    sizes = [len(group.samples[0].ids) - 1 for batch in batches for group in batch.groups]
    assert sizes == [shuffle_index(place, 5, f"7/{epoch}") + 1 for epoch in (0, 1) for place in range(5)]
    assert batches[0].metrics == {"tokens": sum(sizes[:2]) + 2, "trained_tokens": sum(sizes[:2])}
