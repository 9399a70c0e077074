import asyncio
import json
import shlex
from pathlib import Path

import pytest

from tests.export.saved_run_support import make_run
from tests.inference.greedy_support import greedy_answers
from trimtab.core.errors import InputError
from trimtab.data.errors import RowError
from trimtab.inference.answers import generate_texts
from trimtab.inference.model import open_model
from trimtab.inference.prompts import PromptFormat

USER, SYSTEM = {"role": "user", "content": "Why?"}, {"role": "system", "content": "Be brief."}
SECRET = {"role": "assistant", "content": "Secret"}
OPENING = {"role": "assistant", "content": "Because"}


@pytest.fixture
def prompt_of(tiny):
    """The text that a row becomes, for a run of this algorithm with this `data` section."""
    make_run(tiny())
    stored = json.loads(Path("run/recipe.yaml").read_text())

    summary = json.loads(Path("run/summary.json").read_text())

    def text(row, algorithm="sft", overrides=(), name="run", roles=None, **data):
        Path("run/summary.json").write_text(json.dumps(summary | {"column_roles": roles}))
        Path("run/recipe.yaml").write_text(
            json.dumps(stored | {"algorithm": {"name": algorithm}, "data": {"reader_version": 2} | data})
        )
        model = open_model(name, overrides)
        return model.tokenizer.decode(PromptFormat(model).encode_row(row).ids.tolist())

    text.rendered = lambda *messages: open_model("run").tokenizer.render_prompt(list(messages))
    return text


def test_a_row_gives_the_prompt_of_training_with_or_without_its_answer(prompt_of):
    plain, mapped = prompt_of.rendered(USER), {"prompt": "Review", "completion": "Mood"}
    for row in (
        {"question": "Why?", "answer": "Secret"},
        {"prompt": "Why?", "completion": "Secret", "label": False, "exclude": True},
        {"input": "Why?", "output": "Secret"},
        {"input": "Why?"},
        {"query": "Why?"},
        {"messages": [USER, SECRET], "answer": "Other", "output": "Other"},
        {"messages": json.dumps([USER, SECRET])},
        {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Secret"}]},
    ):
        assert prompt_of(row) == plain, row
    for row in ({"Review": "Why?", "Mood": "Secret"}, {" review": "Why?"}, {"prompt": "Why?"}):
        assert prompt_of(row, columns=mapped) == plain, row
    assert prompt_of({"instruction": "Why?", "input": "Secret"}, columns={"completion": "input"}) == plain
    assert prompt_of({"Q": "Why?"}, overrides=["data.columns.prompt=Q"], columns={"messages": "chat"}) == plain
    assert prompt_of({"prompt": "Why?", "choices": "Secret"}, "grpo", columns={"target": "gone"}) == plain


def test_a_row_is_read_with_the_own_columns_and_map_of_a_source(prompt_of):
    plain = prompt_of.rendered(USER)
    Path("ask.py").write_text("def ask(row):\n    return {'prompt': row['word'] + '?'}\n")
    reviews = {"path": "/gone/a.csv", "columns": {"prompt": "Review", "system": None}}
    words = {"path": "/gone/b.csv", "map": f"{Path('ask.py').absolute()}:ask"}
    assert prompt_of({"Review": "Why?", "question": "Other"}, train=[reviews], columns={"system": "Tone"}) == plain
    assert prompt_of({"word": "Why"}, train=[words]) == plain
    mixed = [reviews, words, {"path": "/gone/c.csv"}]
    for row in ({"Review": "Why?"}, {"word": "Why"}, {"question": "Why?"}, {"prompt": "Why?"}):
        assert prompt_of(row, train=mixed) == plain, row
    both = {"Review": "Why?", "question": "Other"}
    with pytest.raises(RowError, match="would make different prompts"):
        prompt_of(both, train=mixed)
    assert prompt_of(both, train=mixed, overrides=["data.columns.prompt=Review"]) == plain


def test_the_rest_of_a_prompt_reaches_the_model(prompt_of):
    with_system = prompt_of.rendered(SYSTEM, USER)
    assert prompt_of({"prompt": "Why?", "system": "Be brief."}) == with_system
    assert prompt_of({"prompt": "Why?", "system": "Be brief."}, reader_version=1) == with_system
    assert prompt_of({"prompt": "Why?"}, overrides=["chat.system=Be brief."]) == with_system
    assert "Why?\n\nNow" in prompt_of({"instruction": "Why?", "input": "Now"})
    assert prompt_of({"messages": [USER, OPENING, USER, SECRET]}) == prompt_of.rendered(USER, OPENING, USER)
    assert prompt_of({"messages": [USER, OPENING | {"prefix": True}]}) == prompt_of.rendered(USER) + "Because"
    assert prompt_of({"body": "Once upon"}, columns={"text": "body"}) == "Once upon"


@pytest.mark.parametrize("algorithm", ["sft", "dpo", "grpo"])
def test_a_column_that_had_no_role_in_training_stays_out_of_the_prompt(prompt_of, caplog, algorithm):
    strays = {"System": "Windows", "history": "long", "tools": "saw", "image": "a.png", "enable_thinking": "no"}
    strays |= {"input": "USB", "context": "home", "problem": "crash", "messages": 3}
    row = {"instruction": "Why?", "chosen": "a", "rejected": "b"} | strays
    assert prompt_of(row, algorithm, roles={"prompt": ["instruction"]}) == prompt_of.rendered(USER)
    assert [caplog.text.count(f'The column "{name}" was not part') for name in strays] == [1] * len(strays)


def test_a_role_is_kept_if_training_had_it_or_an_override_gives_it(prompt_of, caplog):
    row, roles = {"prompt": "Why?", "system": "Be brief."}, {"prompt": ["question"]}
    with_system = prompt_of.rendered(SYSTEM, USER)
    assert prompt_of(row, roles=roles | {"system": ["system_prompt"]}) == with_system
    assert prompt_of(row, roles=roles, overrides=["data.columns.system=system"]) == with_system
    assert "Why?\n\nNow" in prompt_of({"instruction": "Why?", "input": "Now"}, roles=roles)
    assert "The column" not in caplog.text
    assert prompt_of(row) == with_system and "may not have had in training" in caplog.text
    Path("old.csv").write_text("prompt,completion\na,b")
    assert prompt_of(row, train=[{"path": str(Path("old.csv").absolute())}]) == prompt_of.rendered(USER)


def test_one_column_is_not_put_in_the_prompt_twice(prompt_of):
    row, columns = {"The body": "Why?"}, {"prompt": "Subject", "prompt_suffix": "The body"}
    with pytest.raises(RowError, match=r"both the prompt and the prompt_suffix.*prompt_suffix=null"):
        prompt_of(row, overrides=["data.columns.prompt=the body"], columns=columns)
    with pytest.raises(RowError) as refusal:
        prompt_of(row, columns=columns)
    advice = shlex.split(refusal.value.remedy.partition("alone, set ")[2].rstrip("."))
    assert prompt_of(row, overrides=advice, columns=columns) == prompt_of.rendered(USER)


def test_a_failed_lookup_in_data_map_is_not_taken_for_a_missing_column(prompt_of):
    Path("m.py").write_text("def f(row):\n    return {'prompt': row['q'], 'completion': {'a': 'b'}[row['y']]}\n")
    for row, words in (({"y": ""}, 'KeyError.*"y" is blank. If it'), ({"y": "c"}, "KeyError: 'c'"), ({}, 'no "y"')):
        with pytest.raises(RowError, match=f"(?s){words}"):
            prompt_of({"q": "Why?"} | row, map=f"{Path('m.py').absolute()}:f")


def test_step_0_is_the_starting_model_and_a_missing_prompt_is_named(tiny):
    make_run(tiny(), size=0.2)
    prompts, short = ["One", "Two"], ["sampling.max_new_tokens=6"]
    at_start = generate_texts("run", prompts, short, step="0")
    assert at_start == generate_texts(str(tiny()), prompts, short) != generate_texts("run", prompts, short)
    with pytest.raises(InputError, match=r"prompts\[1\]: the prompt is missing"):
        generate_texts("run", ["One", None])


def test_a_pair_gives_what_comes_before_its_answers(prompt_of):
    pair = {"prompt": "Why?", "chosen": [SYSTEM, USER, SECRET], "rejected": [SYSTEM, USER, OPENING]}
    assert prompt_of(pair, "dpo") == prompt_of.rendered(SYSTEM, USER)
    for row in ({"prompt": "Why?"}, {"prompt": "Why?", "chosen": "Secret", "rejected": "Secret"}):
        assert prompt_of(row, "dpo") == prompt_of.rendered(USER)
    assert prompt_of({"chosen": "Q: Why? A: Secret", "rejected": "Q: Why? A: No"}, "dpo") == "Q: Why? A:"


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": " "}, "empty prompt"),
        ({"prompt": "b" * 300}, "context"),
        ({"text": "Why?"}, "Set data.columns.prompt. Or set data.columns.text"),
        ({"prompt": "Why?", "context": "Needed"}, "would not reach the model"),
        ({"prompt": [USER, SECRET], "completion": "Secret"}, "gives the answer away"),
        ("Why?", "the row is a str"),
    ],
)
def test_a_row_without_a_sound_prompt_is_refused(prompt_of, row, words):
    with pytest.raises(RowError, match=words):
        prompt_of(row)


def test_data_map_may_read_an_answer_that_the_row_lacks(prompt_of):
    code = "def f(row):\n    return {'prompt': row['q'] + '?', 'completion': ['no', 'yes'][int(row['y'])]}\n"
    for file in ("mine.py", "run/theirs.py"):
        Path(file).write_text(code)
    mine, theirs = (f"{Path(file).absolute()}:f" for file in ("mine.py", "run/theirs.py"))
    assert prompt_of({"q": "Why"}, map=mine) == prompt_of.rendered(USER)
    with pytest.raises(RowError, match='no "q" column'):
        prompt_of({"y": 1}, map=mine)
    with pytest.raises(InputError, match="came with the run folder"):
        prompt_of({"q": "Why"}, map=theirs)
    assert prompt_of({"q": "Why"}, name="run/recipe.yaml", map=theirs) == prompt_of.rendered(USER)
    with pytest.raises(InputError, match="passed from Python"):
        prompt_of({"q": "Why"}, map="<python f>")


def test_texts_messages_and_rows_are_answered_inside_a_running_event_loop(tiny):
    stock = make_run(tiny(), recipe={"data": {"columns": {"prompt": "Q"}}}, size=0.2)
    prompts = ["One", [{"role": "user", "content": "Two"}, SECRET], {"Q": "Three"}]

    async def cell():
        return generate_texts("run", prompts, ["sampling.max_new_tokens=6"])

    assert asyncio.run(cell()) == greedy_answers(stock, tiny(), ["One", "Two", "Three"])
    with pytest.raises(InputError, match=r"prompts\[1\]: .*empty"):
        generate_texts("run", ["One", ""])
