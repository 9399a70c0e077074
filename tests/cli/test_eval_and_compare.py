"""`trimtab eval` and `trimtab compare`, on two runs that have each learned one answer."""

import asyncio
import csv
import gc
import json
import logging
import os
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer

import trimtab
from tests.runs_support import lines, snapshot, write_rows
from trimtab.cli import main
from trimtab.commands.eval import run_eval
from trimtab.core.progress import Progress
from trimtab.learner.learner import LocalLearner
from trimtab.recipe.yaml_io import dump_yaml
from trimtab.training.model_factory import ModelFactory

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("eval")]


def rows(numbers, answer="yes"):
    return [{"prompt": f"Row {n}", "completion": answer} for n in numbers]


def sft(model, name, **changes):
    recipe = {
        "model": str(model),
        "data": {"train": "rows.jsonl", "eval": 0.4},
        "reward": {"use": "exact", "isolate": False},
        "algorithm": {"name": "sft", "rows_per_step": 2},
        "tuning": {"method": "full"},
        "optimizer": {"lr": 0.01},
        "run": {"dir": name, "steps": 25},
        "resources": {"device": "cpu"},
    }
    return recipe | changes


@pytest.fixture(scope="module")
def project(tiny, tmp_path_factory):
    """`yes` always answers yes, and `no` always no. They hold out different rows of files with the same prompts."""
    folder, home = tmp_path_factory.mktemp("project"), Path.cwd()
    os.chdir(folder)
    write_rows("rows.jsonl", rows(range(20)))
    write_rows("no.jsonl", rows(range(20), "no"))
    write_rows("new.jsonl", rows(range(100, 103)) + rows(range(103, 108), "no"))
    Path("yes.yaml").write_text(dump_yaml(sft(tiny(), "yes")))
    trimtab.train("yes.yaml")
    trimtab.train(sft(tiny(), "no", data={"train": "no.jsonl", "eval": 0.25}))
    os.chdir(home)
    return folder


@pytest.fixture
def run(project, capsys):
    """Move a copy of the project here, and return a function that runs a command in it."""
    shutil.copytree(project, ".", dirs_exist_ok=True)
    for stored in Path().glob("*/recipe.yaml"):
        stored.write_text(stored.read_text().replace(str(project), str(Path.cwd())))

    def command(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        command.out, command.err = capsys.readouterr()
        return json.loads(command.out) if "--json" in arguments else command.out

    return command


def refusal(run, capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        run(*arguments)
    return capsys.readouterr().err


@pytest.fixture
def loads(monkeypatch):
    """For each time that a model was loaded, how many of the earlier ones were still in memory."""
    original, policies, alive = ModelFactory.build_local, [], []

    def build(*arguments):
        gc.collect()
        alive.append(sum(policy() is not None for policy in policies))
        learners, sampler = original(*arguments)
        policies.append(weakref.ref(next(iter(learners.policy.weights().values()))))
        return learners, sampler

    monkeypatch.setattr(ModelFactory, "build_local", build)
    return alive


def test_json_is_the_runs_own_line_and_nothing_is_written(run):
    before = snapshot(".")
    assert run("eval", "yes", "--json") == lines("evals", "yes")[-1]
    assert snapshot(".") == before


def test_a_new_system_column_is_not_scored_as_the_system_prompt(run):
    Path("rows.jsonl").unlink()
    strays = [row | {"system": "Windows", "context": "home"} for row in rows(range(100, 103))]
    write_rows("os.jsonl", strays)
    result = trimtab.load("yes")
    assert result.evaluate(strays)["samples"] == result.evaluate(rows(range(100, 103)))["samples"]
    assert "Windows" in str(result.evaluate(strays, None, ["data.columns.system=system"])["samples"][0]["messages"])
    run("compare", "yes", "no", "data.eval=os.jsonl", "--out", "both.jsonl")
    assert (run.out + run.err).count('"system" was not part') == 1 and "Windows" not in Path("both.jsonl").read_text()
    run("compare", "yes", "no", "data.eval=os.jsonl", "data.columns.system=system")
    assert "no was trained without it" in run.out + run.err


def test_rows_with_a_blank_answer_are_counted_and_training_rows_are_not_called_all(run, tiny):
    write_rows("blank.jsonl", [{"prompt": f"Q{n}", "answer": "yes" if n else ""} for n in range(3)])
    assert (
        run("eval", tiny(), "data.eval=blank.jsonl", "reward=exact", "sampling.max_new_tokens=2", "--json")["count"]
        == 2
    )
    assert "leaves out 1 row with a blank answer." in run.err
    assert "The reward (includes training rows) at step 25" in run("eval", "yes", "data.eval=rows.jsonl")


def test_a_new_file_is_scored_before_and_after_without_the_training_rows(run):
    Path("rows.jsonl").unlink()
    write_rows("test.jsonl", [{"Text": "=1+1", "Label": "yes"}, {"Text": "b", "Label": "x" * 40}])
    columns = "data.columns={prompt: Text, completion: Label}"
    line = run("eval", "yes", "data.eval=test.jsonl", columns, "--json", "--out", "out/answers.csv")
    assert (line["values"], line["change"]["score"], line["on_training_rows"]) == ([1, 0], 0.5, False)
    assert "cannot be read again" in run.err
    with Path("out/answers.csv").open(newline="") as file:
        first, second = csv.DictReader(file)
    assert (first["prompt"], first["answer"], first["completion"], first["reward"]) == ("'=1+1", "yes", "yes", "1.0")
    assert (second["completion"], second["reward"]) == ("yes", "0.0")


def test_any_model_is_scored_on_the_runs_rows_and_a_model_needs_no_run(run, tiny):
    own = lines("evals", "yes")
    assert run("eval", "yes", f"model={tiny()}", "--json")["others"] == own[0]["others"]
    shutil.copytree("yes/model", "copy")
    assert run("eval", "yes.yaml", "model=copy", "--json")["values"] == own[-1]["values"]
    assert run("eval", "copy", "data.eval=new.jsonl", "reward=exact", "--json")["score"] == 3 / 8
    assert run("eval", "copy", "data.eval=new.jsonl", "--json")["metric"] == "loss"
    assert run("eval", "no", "data.eval=new.jsonl", "reward=null", "--json")["metric"] == "loss"
    adapter = trimtab.train(sft(tiny(), "lora", tuning={}, run={"dir": "lora", "steps": 2})).model_dir
    shutil.copytree(adapter, "adapter")
    loss = run("eval", "yes", "model=adapter", "--json")["others"]["loss"]["score"]
    assert loss == pytest.approx(lines("evals", "lora")[-1]["others"]["loss"]["score"])


def test_rows_that_were_trained_on_are_counted_and_left_out_of_the_verdict(run):
    held_out = [line["prompt"] for line in lines("eval_samples", "yes")]
    learned = [row for row in rows(range(20)) if row["prompt"] not in held_out][:2]
    write_rows("mixed.jsonl", [*learned, {"prompt": held_out[0], "completion": "yes"}, *rows([100, 101])])
    shown = run("eval", "yes/model", "data.eval=mixed.jsonl")
    assert "yes/model was trained on 2 of these 5 rows" in shown
    assert "There is no verdict" in shown
    write_rows("mixed.jsonl", [*learned, *rows(range(100, 104), "no")])
    line = run("eval", "yes", "data.eval=mixed.jsonl", "--json")
    assert (line["score"], line["on_training_rows"], line["change"]["count"]) == (2 / 6, True, 4)
    assert "The reward on the rows that it was not trained on: 0.000" in run.err


def test_a_fully_tuned_run_is_scored_without_its_starting_model_or_its_checkpoints(run, tiny):
    own = lines("evals", "yes")[-1]
    shutil.rmtree("yes/checkpoints")
    assert run("eval", "yes", "--json") == own
    stored = Path("yes/recipe.yaml")
    stored.write_text(stored.read_text().replace(str(tiny()), str(Path("gone").absolute())))
    line = run("eval", "yes", "--json")
    assert (line["step"], line["others"], line["change"]) == (25, own["others"], None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["optimizer.lr=1"], "optimizer.lr: this key has no effect on a score"),
        (["eval.limt=1"], "Did you mean eval.limit"),
        (["tuning.method=lora"], "the tuning that it was trained with"),
        (["data.eval=new.jsonl", "data.train=no.jsonl"], "only the rows of data.eval"),
        (["eval.metric=exat"], "Did you mean exact"),
        (["model=./missing"], "no such folder"),
        (["--out", "new.jsonl"], "exists. Choose another name, or add --force"),
        (["--out", "rows.jsonl", "--force"], "holds the rows of data.train"),
        (["data.eval=new.jsonl", "--out", "./new.jsonl", "--force"], "holds the rows of data.eval"),
        (["--out", "no/evals.jsonl", "--force"], "belongs to a run"),
        (["--out", "rows.jsonl/a.csv"], "rows.jsonl"),
        (["--out", "a.xlsx"], "not a kind of file"),
        (["reward=null", "--out", "a.csv"], "there are no completions"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(run, capsys, loads, arguments, message):
    before = snapshot(".")
    assert message in refusal(run, capsys, "eval", "yes", *arguments)
    assert (loads, snapshot(".")) == ([], before)


def test_a_folders_code_needs_consent_and_the_users_own_override_does_not(run, capsys):
    for folder in ("yes", "."):
        Path(folder, "score.py").write_text("def one(completion):\n    return 1\n")
    stored = Path("yes/recipe.yaml")
    stored.write_text(stored.read_text().replace("use: exact", f"use: {Path('yes/score.py').absolute()}:one"))
    for command in (["eval", "yes"], ["eval", "yes", "reward.weight=2"], ["compare", "yes", "no"]):
        assert "runs none of its code" in refusal(run, capsys, *command)
    assert run("eval", "yes", "reward.use=yes/score.py:one", "--step", "0", "--json")["score"] == 1


def test_python_rows_and_rewards_are_scored_inside_a_running_event_loop(run):
    async def cell():
        values = {"data.eval": rows([1000, 1001]), "reward": lambda completion, answer: completion == answer}
        return run_eval("yes", values=values, screen=logging.NullHandler(), progress=Progress())

    evaluation = asyncio.run(cell())
    assert (evaluation.line["score"], [sample["completion"] for sample in evaluation.samples]) == (1, ["yes", "yes"])


@pytest.mark.parametrize("name", ["dpo", "ppo"])
def test_scoring_holds_only_the_weights_wherever_the_run_was_trained(recipe, run, monkeypatch, name):
    write_rows("pairs.jsonl", [{"prompt": f"Row {n}", "chosen": "yes", "rejected": "no"} for n in range(10)])
    dpo = {"reward": None, "sampling": None, "algorithm": {"name": "dpo", "group_size": None}}
    sections = dpo if name == "dpo" else {"algorithm": {"name": "ppo", "kl_coef": 0.1}}
    Path("score.py").write_text("def letters(completion):\n    return len(completion)\n")
    data, tuning = {"train": "pairs.jsonl", "eval": 0.4}, {"method": "full", "dtype": "bfloat16"}
    trimtab.train(recipe(data=data, tuning=tuning, **sections))
    stored = Path("run/recipe.yaml")
    stored.write_text(stored.read_text().replace("device: cpu", "device: cuda\n  workers: 64\n  sharding: true"))

    def tensor_bytes():
        gc.collect()
        tensors = [value for value in gc.get_objects() if type(value) in (torch.Tensor, torch.nn.Parameter)]
        storages = [tensor.untyped_storage() for tensor in tensors if tensor.device.type == "cpu"]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    original, held, at_rest = LocalLearner.set_weights, [], tensor_bytes()

    def measure(learner, weights):
        original(learner, weights)
        held.append((tensor_bytes() - at_rest) / sum(weight.nbytes for weight in learner.weights().values()))

    monkeypatch.setattr(LocalLearner, "set_weights", measure)
    assert run("eval", "run", "--json")["values"] == lines("evals")[-1]["values"]
    assert 1 <= held[0] < 1.2


def test_compare_pairs_each_model_with_the_first_and_holds_one_at_a_time(run, loads):
    first, second, start = run("compare", "yes", "no", "yes@0", "data.eval=new.jsonl", "--json", "--out", "all.jsonl")
    assert loads == [0, 0, 0]
    assert [(entry["model"], entry["score"]) for entry in (first, second, start)] == [
        ("yes", 3 / 8),
        ("no", 5 / 8),
        ("yes@0", 0),
    ]
    assert (first["change"], second["change"]["score"], second["verdict"]) == (None, 0.25, "inconclusive")
    assert [row["prompt"] for row in second["broken"]] == ["Row 100", "Row 101", "Row 102"]
    assert {(row["answer"], row["completion_before"], row["completion_after"]) for row in second["mended"]} == {
        ("no", "yes", "no")
    }
    assert [line["model"] for line in lines("all", ".")] == ["yes"] * 8 + ["no"] * 8 + ["yes@0"] * 8


def test_compare_leaves_out_the_rows_that_any_model_was_trained_on(run):
    shown = run("compare", "yes", "no", "--rows", "1")
    assert "no was trained on 3 of these 8 rows, so every model is scored on the other 5" in shown
    assert "Compared with yes, no mended 0 rows and broke 5" in shown
    assert all(text in shown for text in ("wanted        yes", "before  1.00  yes", "after   0.00  no", "and 4 more"))


def test_losses_under_another_tokenizer_are_shown_and_not_compared(run, tiny):
    shutil.copytree(tiny(), "other")
    tokenizer = json.loads(Tokenizer.from_file("other/tokenizer.json").to_str())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["y"], vocabulary["z"] = vocabulary["z"], vocabulary["y"]
    Path("other/tokenizer.json").write_text(json.dumps(tokenizer))
    _, same, other = run("compare", tiny(), "yes", "other", "--recipe", "yes.yaml", "reward=null", "--json")
    assert (same["verdict"], same["change"]["count"]) == ("better", 8)
    assert (other["change"], other["verdict"], "tokenizers differ" in other["caveat"]) == (None, None, True)
    name = "other" * 30  # Too long for the table, so it gets a line of its own.
    Path("other").rename(name)
    shown = run("compare", "yes", name)
    assert f"\n{name}\n  0.000 (" in shown
    assert "* This loss" in shown


def test_compare_checks_every_model_before_it_loads_the_first(run, capsys, loads, tiny):
    shutil.copytree(tiny(), "broken")
    Path("broken/model.safetensors").unlink()
    short = tiny(max_position_embeddings=8)
    for name, message in [("broken", "has no weights"), ("no@7", "Kept steps"), (short, "more than 8 tokens")]:
        assert message in refusal(run, capsys, "compare", "yes", name)
    assert "yes@0 yes" in refusal(run, capsys, "compare", "yes")
    assert "no rows to score it on" in refusal(run, capsys, "compare", tiny(), "broken")
    assert loads == []
