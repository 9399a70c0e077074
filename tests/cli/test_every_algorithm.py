"""`check`, `train` and `eval`, whatever the algorithm."""

import json
import logging
import shutil
from pathlib import Path

import pytest

import trimtab
from tests.runs_support import lines, snapshot, write_rows
from trimtab.cli import main
from trimtab.commands.eval import run_eval
from trimtab.core.progress import Progress
from trimtab.runs.lock import lock_folder


@pytest.fixture
def job(recipe, tiny):
    def write(name, **changes):
        pairs = [{"prompt": f"Row {n}", "chosen": "yes\x1b[2J", "rejected": "no"} for n in range(10)]
        rows = {"reward": None, "sampling": None, "algorithm": {"name": name, "group_size": None}}
        sections = {
            "grpo": {},
            "sft": rows
            | {
                "data": {"train": write_rows("sums.jsonl", [{"prompt": p["prompt"], "completion": "4"} for p in pairs])}
            },
            "dpo": rows | {"data": {"train": write_rows("pairs.jsonl", pairs)}},
            "ppo": {"algorithm": {"name": name, "group_size": 1}},
            "distill": {"reward": None, "algorithm": {"name": name, "teacher": str(tiny(seed=1))}},
        }
        tree = recipe(**sections[name] | changes)
        tree["data"]["eval"] = 0.4
        Path("job.json").write_text(json.dumps(tree))
        return "job.json"

    return write


def score(name, step=None):
    return run_eval(name, step, screen=logging.NullHandler(), progress=Progress()).score.values


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "checked", "trained"),
    [
        ("sft", ["assistant\n  «4<|im_end|>»", "Learned      shortest 2"], ["trained tokens/s", "held-out loss"]),
        (
            "dpo",
            [r"«yes\x1b[2J<|im_end|>»", "«no<|im_end|>»", "longer in 100%"],
            ["  preference accuracy", "), preference accuracy 1.000"],
        ),
        ("ppo", ["across the batch"], ["  value loss", "held-out reward"]),
        ("distill", ["Group 1: teacher KL", "nats per token"], ["step 2/2  teacher KL", "held-out loss"]),
    ],
)
def test_check_and_train_speak_of_the_algorithm_and_eval_repeats_its_scores(job, capsys, name, checked, trained):
    main(["check", job(name)])
    output = capsys.readouterr().out
    assert [part for part in checked if part not in output] == []
    main(["train", "job.json"])
    output = capsys.readouterr().out
    assert [part for part in trained if part not in output] == []
    assert "signal" not in output
    assert score("run") == lines("evals")[1]["values"] != lines("evals")[0]["values"]


def test_checking_rows_needs_no_weights(job, tiny, capsys):
    shutil.copytree(tiny(), "weightless", ignore=shutil.ignore_patterns("*.safetensors"))
    main(["check", job("sft", model="weightless")])
    assert "6 rows, with" in capsys.readouterr().out


def test_eval_scores_any_kept_step_of_a_busy_or_moved_run_and_writes_nothing(job, capsys, tmp_path, monkeypatch):
    Path("here").mkdir()
    monkeypatch.chdir("here")
    untrained = score(job("grpo", run={"save_every": 1, "keep_best": True}))
    assert not Path("run").exists()
    with pytest.raises(trimtab.InputError, match="has not been trained"):
        score("job.json", "best")
    trimtab.train("job.json")
    stored, before = [line["values"] for line in lines("evals")], snapshot("run")
    with lock_folder(Path("run")):
        assert [untrained, score("job.json", "1")] == stored[:2]
    capsys.readouterr()
    main(["eval", "run", "--step", "best"])
    assert f": {max(line['score'] for line in lines('evals')[1:]):.3f} (95% interval" in capsys.readouterr().out
    assert snapshot("run") == before
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(Path("here").rename("there") / "run/checkpoints")
    assert score("there/run") == stored[2]


def test_eval_takes_neither_trust_nor_code_from_a_run_folder(job, monkeypatch):
    trimtab.train(job("grpo", trust_remote_code=True))
    trusted = []

    def noting(recipe, *_, **__):
        trusted.append(recipe.trust_remote_code)
        raise trimtab.InputError("Far enough")

    monkeypatch.setattr("trimtab.commands.eval.open_inputs", noting)
    for name in ("run", "job.json"):
        with pytest.raises(trimtab.InputError, match="Far enough"):
            score(name)
    assert trusted == [False, True]
    stored = Path("run/recipe.yaml")
    stored.write_text(stored.read_text().replace("score.py", "run/score.py"))
    with pytest.raises(trimtab.InputError, match="runs none of its code"):
        score("run")
