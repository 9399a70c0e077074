import json
import re
import shutil
from pathlib import Path

import pytest

import trimtab
from tests.cli.test_commands import status_of
from tests.runs_support import summary
from trimtab.commands.init import recipe_text
from trimtab.commands.init_columns import ColumnChoice, read_sample
from trimtab.commands.init_goal import Goal, propose_goal
from trimtab.planner.presets import Preset
from trimtab.recipe.scalars import infer_types
from trimtab.recipe.yaml_io import parse_yaml

SUMS = [{"question": f"{n}+1?", "answer": str(n + 1)} for n in range(20)]
PAIRS = [{"prompt": f"Say {n}", "chosen": "yes", "rejected": "no"} for n in range(20)]


def saved(rows, name="rows.jsonl"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def tickets(header="Ticket body,Team", row="{text},{team}", count=12):
    """A CSV file that is sorted by its label."""
    teams = ["Billing", "Tech support", "Sales"]
    cells = ({"n": n, "text": f"Please help me with order {n}", "k": 3 * n // count} for n in range(count))
    Path("t.csv").write_text("\n".join([header, *(row.format(**c, team=teams[c["k"]]) for c in cells)]))
    return "t.csv"


def proposal(path):
    sample = read_sample(path)
    return propose_goal(sample, sample.guess())[0]


@pytest.fixture(autouse=True)
def _small_presets(monkeypatch):
    """All alike, so that one set of traces serves the three."""
    small = Preset(600, (2, 2), epochs=1, eval_rows=2, rl=(2, 8), supervised=(2, 256))
    for name in ("quick", "balanced", "thorough"):
        monkeypatch.setitem(trimtab.planner.presets.PRESETS, name, small)


@pytest.fixture
def typing(monkeypatch):
    """A dumb terminal at which these answers are typed. An exception is raised in its turn."""

    def type_(*answers):
        waiting = list(answers)

        def next_answer():
            if not isinstance(answer := waiting.pop(0), str):
                raise answer
            return answer

        monkeypatch.setenv("TERM", "dumb")
        monkeypatch.setattr("builtins.input", next_answer)
        monkeypatch.setattr("sys.stdin.isatty", lambda: True)
        monkeypatch.setattr("sys.stdout.isatty", lambda: True)
        return waiting

    return type_


@pytest.mark.parametrize(
    ("row", "goal"),
    [
        ({"question": "q", "answer": "So 3 + 4.\n#### 7"}, Goal("grpo", "math")),
        ({"problem": "q", "solution": r"It is \boxed{x^2}, as the steps above show."}, Goal("grpo", "math")),
        ({"prompt": "q", "answer": '{"a": N}'}, Goal("grpo", "json")),
        ({"prompt": "q", "answer": "Paris"}, Goal("sft", "exact")),
        ({"prompt": "q", "answer": "A whole sentence, which no reward could compare."}, Goal("sft")),
        ({"prompt": "q", "completion": "N"}, Goal("sft", "math")),
        (
            {"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "no"}]},
            Goal("sft", "exact"),
        ),
        ({"prompt": "q", "answer": ["Paris", "Lutetia"]}, Goal("grpo", "exact")),
        ({"prompt": "q", "answer": "1,200.N"}, Goal("grpo", "math")),
        ({"prompt": "q", "answer": "-N/7"}, Goal("grpo", "math")),
        ({"prompt": "q", "answer": "1N.03.2024"}, Goal("sft", "exact")),
        ({"prompt": "q", "answer": "3/1N/2024"}, Goal("sft", "exact")),
        ({"prompt": "q", "answer": "122,N"}, Goal("sft", "exact")),
        ({"prompt": "q", "answer": "City N"}, Goal("sft", "exact")),
        ({"prompt": "q", "answer": "4"}, Goal("grpo", "math")),
        ({"text": "Once upon a time"}, Goal("sft")),
        ({"text": "Once upon a time", "source": "books"}, Goal("sft")),
        ({"text": "Once upon a time", "label": 0}, Goal("sft", "exact")),
        ({"text": "Once upon a time", "label": False}, Goal("sft", "exact")),
        (PAIRS[0] | {"category": "chat"}, Goal("dpo")),
        ({"prompt": "q", "source": "web"}, None),
        (PAIRS[0], Goal("dpo")),
        ({"prompt": "q"}, None),
        ({"prompt": "q", "solution": "def f(): return N", "tests": ["assert f() == N"]}, Goal("grpo", "code")),
        ({"Question": "q", "Tests": '[{"input": "", "output": "N"}]'}, Goal("grpo", "code")),
        ({"text": "q", "code": "def f(): return N", "test_list": ["assert f() == N"]}, Goal("grpo", "code")),
        ({"prompt": "def f():", "test": "def check(g): assert g() == N", "entry_point": "f"}, Goal("grpo", "code")),
        ({"question": "q", "input_output": '{"inputs": [""], "outputs": ["N"]}'}, Goal("grpo", "code")),
        ({"description": "q", "public_tests": {"input": [""], "output": ["N"]}}, Goal("grpo", "code")),
        ({"prompt": "q", "answer": "4", "test": "midterm"}, Goal("grpo", "math")),
    ],
)
def test_the_proposed_goal_suits_the_rows(row, goal):
    assert proposal(saved([json.loads(json.dumps(row).replace("N", str(n))) for n in range(3)])) == goal


@pytest.mark.parametrize(
    ("header", "row", "prompt", "answer"),
    [
        ("text,label", "{text},{k}", "text", "label"),
        ("Ticket body,Team", "{text},{team}", "Ticket body", "Team"),
        ("Team;Ticket body", "{team};{text}", "Ticket body", "Team"),
        (",Number,Body,Team", "{n},T-{n},{text},{team}", "Body", "Team"),
        ("Body,Kind", "{text},Question", "Body", "Kind"),
        ("Question,Class,Country", "{text},{team},UK", "Question", "Class"),
        ("Body,Team,Country", "{text},{team},UK", None, None),
        ("English,French", "{text},{text}", None, None),
        ("question,answer,label", "{text},{n},{team}", None, None),
    ],
)
def test_a_classifiers_columns_are_guessed_only_where_that_is_clear(header, row, prompt, answer):
    assert read_sample(tickets(header, row)).guess() == ColumnChoice((prompt,) if prompt else (), answer)


def test_a_csv_of_labels_becomes_a_classifier_in_one_command(tiny, capsys):
    assert status_of("init", "--model", str(tiny()), "--data", tickets(count=330), "--machine", "cpu", "--yes") == 0
    shown, recipe = capsys.readouterr().out, trimtab.Recipe.load("recipe.yaml")
    assert recipe.data.columns == {"prompt": "Ticket body", "answer": "Team"}
    assert recipe.chat.system.endswith("one of: Billing, Sales, Tech support")  # Sales is not in the first rows.
    assert re.search(r"Tech support.*Please help me with order 0.*«Billing", shown, re.DOTALL)
    assert status_of("train", "recipe.yaml") == 0
    assert [(line["metric"], line["count"]) for line in trimtab.load("recipe.yaml").evals] == [("reward", 2)] * 2


@pytest.mark.parametrize(
    ("flags", "algorithm", "reward", "answer"),
    [
        (["--answer", "team"], "sft", ["exact"], {"answer": "Team"}),
        (["--answer", "Team", "--reward", "none"], "sft", [], {"answer": "Team"}),
        (["--answer", "Team", "--algorithm", "grpo"], "grpo", ["exact"], {"answer": "Team"}),
        (["--answer", "Team", "--reward", "score.py:short"], "grpo", ["short"], {}),
    ],
)
def test_options_choose_the_columns_and_the_goal(tiny, capsys, flags, algorithm, reward, answer):
    Path("score.py").write_text("def short(completion): return -len(completion)")
    Path("bare").mkdir()
    shutil.copy(tiny() / "config.json", "bare")
    data = tickets("[1],null: #a,Team,label,context", "Order {n},\x1b[2J[red]{n},{team},false,x")
    options = "--model", "bare", "--data", data, "--preset", "quick", "--machine", "rtx3070", "--system", "Route it."
    assert status_of("init", *options, "--prompt", "[1]", "--prompt", "null: #a", *flags) == 0
    recipe, shown = trimtab.Recipe.load("recipe.yaml"), capsys.readouterr().out
    assert recipe.data.columns == {"prompt": "[1]", "prompt_suffix": "null: #a", **answer}
    assert (recipe.algorithm.name, [each.use.rpartition(":")[2] for each in recipe.reward]) == (algorithm, reward)
    assert recipe.data.ignore == ("label", "context") and "does not see these columns: label, context" in shown
    assert re.search(r"system: Route it.\s+user: Order 0\s+\\x1b\[2J\[red]0", shown) and "\x1b" not in shown


def test_a_model_that_takes_no_system_prompt_gets_no_list_of_labels(tiny):
    shutil.copytree(tiny(), "base", ignore=shutil.ignore_patterns("*.jinja"))
    assert status_of("init", "--model", "base", "--data", tickets(), "--preset", "quick", "--machine", "rtx3070") == 0
    assert trimtab.Recipe.load("recipe.yaml").chat.system is None


@pytest.mark.slow
def test_a_text_column_and_a_label_that_is_false_are_only_a_prompt_and_an_answer(tiny):
    rows = [{"text": f"Mail {n}", "label": n % 2 == 0} for n in range(20)]
    assert (
        status_of("init", "--model", str(tiny()), "--data", saved(rows), "--preset", "quick", "--machine", "cpu") == 0
    )
    result = trimtab.train("recipe.yaml")
    assert trimtab.Recipe.load("recipe.yaml").chat.system.endswith("one of: false, true")
    assert summary(result.dir)["rows"] == {"train": 18, "eval": 2, "dropped": 0}
    assert result.generate(rows[:2]) == result.generate(["Mail 0", "Mail 1"])


def test_a_row_that_is_not_right_leads_back_to_the_columns(tiny, typing):
    waiting = typing(*(tickets(), "team", "1", "", "", "n"), *("", "", "", "", "y", "y"))
    assert status_of("init", "--model", str(tiny()), "--preset", "quick", "--machine", "rtx3070") == 0
    assert not waiting and trimtab.Recipe.load("recipe.yaml").data.columns["answer"] == "Team"


@pytest.mark.parametrize("typed", ["'my t.csv' ", '"my t.csv"', r"my\ t.csv"])
def test_enter_takes_the_longest_text_and_the_labels_of_a_dropped_file(tiny, typing, capsys, typed):
    Path(tickets("Ticket ID,Body,Team,Code", "T{n},{text},{team},{k}")).rename("my t.csv")
    waiting = typing("typo.csv", "", typed, *[""] * 7)
    assert status_of("init", "--model", str(tiny()), "--preset", "quick", "--machine", "rtx3070") == 0
    assert not waiting and trimtab.Recipe.load("recipe.yaml").data.columns == {"prompt": "Body", "answer": "Team"}
    assert "This needs an answer" in capsys.readouterr().out


def test_labels_that_differ_only_in_case_get_a_warning(tiny, capsys):
    Path(tickets()).write_text(Path("t.csv").read_text() + "\nHelp me,tech Support ")
    assert status_of("init", "--yes", "--model", str(tiny()), "--data", "t.csv", "--preset", "quick") == 0
    assert 'spacing: "Tech support" and "tech Support".' in " ".join("".join(capsys.readouterr()).split())


@pytest.mark.parametrize(("name", "answer"), [("spam", "spam"), ("exclude", None)])
def test_a_text_with_one_flag_is_a_classifier(name, answer):
    assert read_sample(saved([{"text": f"Mail {n}", name: n == 1} for n in range(4)])).guess().answer == answer


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            [{"ask": "q"}],
            r"not clear which columns to train on \(found: ask\)\. Choose the columns with --prompt and --answer\.$",
        ),
        ([{"prompt": "q"}, {"ask": "q"}], 'line 2: no "prompt" column'),
        ([{"prompt": "q", "question": "q"}], "could be prompt or question .* --prompt"),
        ([{"text": "T"}, {"text": ["T"]}], "line 2: message 1 of the text is not an object"),
        ([{"chosen": "So A", "rejected": "So B"}, {"chosen": {}, "rejected": ["B"]}], "line 2: .* rejected answer"),
    ],
)
def test_rows_that_suit_no_goal_get_an_error_that_needs_no_recipe(rows, message):
    with pytest.raises(trimtab.InputError, match=message):
        proposal(saved(rows))


@pytest.mark.parametrize(
    "text", ["null", "true", "007", "a: b # c", "\\d+'\"\n", "\x1b[2J\x85\u2028", "é😀", "*x", "a:"]
)
def test_any_text_is_read_back_as_it_was(text):
    tree = {"reward": {"args": {"pattern": text}}}
    assert infer_types(parse_yaml(recipe_text(tree), "recipe", Path.cwd())) == tree


def test_a_recipe_for_a_folder_of_source_files_trains_from_anywhere(tiny, monkeypatch):
    Path("my: #code").mkdir()
    for number in range(4):
        Path(f"my: #code/m{number}.py").write_text(f"print({number})\n" * 20)
    assert status_of("init", "jobs/a.yaml", "--model", str(tiny()), "--data", "my: #code", "--machine", "cpu") == 0
    text = Path("jobs/a.yaml").read_text()
    assert "train: '../my: #code'" in text and "name: sft" in text and "resources:" not in text
    monkeypatch.chdir("jobs")
    assert status_of("train", "a.yaml") == 0
    assert json.loads(Path("runs/a/summary.json").read_text())["eval_after"] > 0


def test_a_config_is_enough_and_the_memory_shown_is_the_plans(tiny, capsys):
    Path("bare").mkdir()
    shutil.copy(tiny() / "config.json", "bare")
    assert status_of("init", "--model", "bare", "--data", saved(PAIRS), "--machine", "rtx3070", "--yes") == 0
    plan, shown = trimtab.plan("recipe.yaml", "rtx3070"), capsys.readouterr().out
    assert plan.fits and trimtab.core.text.format_bytes(plan.peak_bytes) in shown
    assert "needs its weights" in shown and shown.endswith("trimtab train recipe.yaml\n")
    assert trimtab.Recipe.load("recipe.yaml").algorithm.name == "dpo"


def test_wrong_answers_are_explained_and_asked_again(tiny, typing, capsys):
    Path("recipe.yaml").write_text("mine")
    waiting = typing(
        *("maybe", "n", "new.yaml", "./\x1b[2J[red]", str(tiny()), "row.jsonl", saved(SUMS)),
        *("", "", "dpo", "none"),
        *("", "", "", "grpo", "maths", "regex", "("),
        *("", "", "", "grpo", "regex", r"\d: #", "", "4", "", ""),
    )
    assert status_of("init", "--machine", "rtx3070") == 0
    shown = "".join(re.sub("\x1b\\[[0-9;]*m", "", capsys.readouterr().out).split())  # A long path wraps anywhere.
    for words in (
        "yes or no",
        r"\x1b[2J[red]",
        "mean rows.jsonl?",
        '"chosen"',
        "mean math?",
        "not a regular",
        "4 is not",
    ):
        assert words.replace(" ", "") in shown
    assert not waiting and Path("recipe.yaml").read_text() == "mine"
    assert trimtab.Recipe.load("new.yaml").reward[0].args == {"pattern": r"\d: #"}


def test_the_users_function_is_found_from_the_recipe_which_replaces_another_if_agreed(tiny, typing):
    Path("score.py").write_text("def short(completion): return -len(completion)")
    saved([], "jobs/a.yaml")
    typing("y", "", "", "", "function", "score.py:short", "y", "y")
    options = "--model", str(tiny()), "--data", saved(SUMS), "--preset", "quick", "--machine", "rtx3070"
    assert status_of("init", "jobs/a.yaml", *options) == 0
    assert "reward: ../score.py:short\n" in Path("jobs/a.yaml").read_text()


@pytest.mark.parametrize(("last", "status"), [(KeyboardInterrupt, 130), (EOFError, 130), ("no", 0)])
def test_leaving_at_the_review_keeps_the_old_file(tiny, typing, last, status):
    Path("recipe.yaml").write_text("mine")
    typing("yes", *[""] * 6, last)
    assert status_of("init", "--model", str(tiny()), "--data", saved(SUMS), "--machine", "rtx3070") == status
    assert Path("recipe.yaml").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["rows.jsonl"], "never overwritten"),
        (["."], "is a folder"),
        (["a.json"], "a.yaml"),
        (["--preset", "fast"], "balanced"),
        (["--machine", "rtx3071"], "rtx3070"),
        (["--data", ""], "--data is empty"),
        (["--data", "rows.jsonl"], "Name an answer column with --answer"),
        (["--data", "rows.jsonl", "--prompt", "promt"], 'no column "promt". Did you mean prompt?'),
        (["--data", "rows.jsonl", "--prompt", "prompt", "--answer", "Prompt"], "chosen twice"),
        (["--data", "rows.jsonl", *["--prompt", "prompt"] * 3], "one or two columns"),
        (["--data", "rows.jsonl", "--reward", "exakt"], "Did you mean exact?"),
        (["--algorithm", "grpo", "--reward", "none"], "GRPO needs a reward"),
    ],
)
def test_bad_input_writes_nothing(tiny, capsys, arguments, words):
    before = Path(saved([{"prompt": "q"}])).read_text()
    assert status_of("init", *arguments, "--model", str(tiny()), "--yes") == 2
    assert words in capsys.readouterr().err
    assert [path.read_text() for path in Path().iterdir()] == [before]


def init_large(machine, layers=8):
    """For a model of 4B parameters, with 0.47B in each layer."""
    saved(
        [{"model_type": "llama", "num_hidden_layers": layers, "intermediate_size": 2**15, "dtype": "bfloat16"}],
        "large/config.json",
    )
    return status_of("init", "--model", "large", "--data", saved([{"text": "a"}] * 2), "--machine", machine)


def test_a_model_too_large_for_lora_gets_four_bits():
    assert init_large("rtx3070") == 0
    assert trimtab.Recipe.load("recipe.yaml").tuning.method == "qlora"


@pytest.mark.slow
def test_when_no_preset_fits_the_planners_suggestions_are_shown(capsys):
    assert init_large("cpu-5gb", layers=6) == 3
    assert "  tuning.dtype=bfloat16" in capsys.readouterr().err and not Path("recipe.yaml").exists()


def test_a_file_that_is_not_utf_8_gets_a_question_for_its_encoding(typing, tiny):
    rows = "".join(f"{n}+1 für Sie?,{n + 1}\n" for n in range(20))
    Path("t.csv").write_text(f"question,answer\n{rows}", encoding="cp1252")
    left = typing("no-such-encoding", "", "cp1252", "y")
    options = ["--prompt", "question", "--answer", "answer", "--algorithm", "sft", "--reward", "none"]
    assert status_of("init", "--model", str(tiny()), "--data", "t.csv", "--preset", "quick", *options) == 0
    assert not left and trimtab.Recipe.load("recipe.yaml").data.train[0].encoding == "cp1252"
