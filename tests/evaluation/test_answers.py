"""SFT and DPO with a reward, which scores their generated answers and is not trained on."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import trimtab
from tests.runs_support import lines, outcome, summary, write_rows
from trimtab.cli import main
from trimtab.job.inputs import scan_rows, scorer_for
from trimtab.recipe.yaml_io import dump_yaml

ROWS = [{"prompt": f"Row {n}", "completion": "yes"} for n in range(10)]
PAIRS = [{"prompt": f"Row {n}", "chosen": "yes", "rejected": "no"} for n in range(10)]
EXACT = [{"use": "exact", "isolate": False}]


@pytest.fixture
def sft(tiny):
    def make(rows=ROWS, name="sft", **changes):
        recipe = {
            "model": str(tiny()),
            "data": {"train": write_rows("rows.jsonl", rows), "eval": 0.4},
            "reward": EXACT,
            "algorithm": {"name": name, "rows_per_step": 2},
            "optimizer": {"lr": 0.01},
            "run": {"dir": "run", "steps": 2},
            "resources": {"device": "cpu"},
        }
        return recipe | {key: recipe.get(key, {}) | v if isinstance(v, dict) else v for key, v in changes.items()}

    return make


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def test_a_scored_runs_model_generates_with_its_own_settings(sft):
    result = trimtab.train(sft(tuning={"method": "full"}))
    for folder in (result.model_dir, result.export("hf", "merged")):
        model, prompt = AutoModelForCausalLM.from_pretrained(folder), torch.tensor([[5, 6, 7]])
        greedy = model.generate(prompt, max_new_tokens=4, do_sample=False)
        assert torch.equal(model.generate(prompt, max_new_tokens=4), greedy)


def test_the_score_is_the_reward_of_transformers_greedy_answers(sft):
    seen = []

    def right(completion, prompt, answer):
        seen.append((prompt, completion))
        return float(completion == answer)

    changes = {"tuning": {"method": "full"}, "run": {"steps": 25}, "reward": [{"use": right, "isolate": False}]}
    result = trimtab.train(sft(**changes))
    assert (result.eval_before, result.eval_after, summary()["eval_metric"]) == (0, 1, "reward")
    first, last = (line["others"]["loss"]["score"] for line in lines("evals"))
    assert last < first / 2
    start = sft()["model"]
    model, tokenizer = AutoModelForCausalLM.from_pretrained(start), AutoTokenizer.from_pretrained(start)
    for prompt, completion in seen[:4]:
        ids = tokenizer.apply_chat_template([say("user", prompt)], add_generation_prompt=True)["input_ids"]
        answer = model.generate(torch.tensor([ids]), max_new_tokens=32, do_sample=False)[0, len(ids) :]
        assert tokenizer.decode(answer, skip_special_tokens=True) == completion


@pytest.mark.slow
@pytest.mark.parametrize(("name", "rows"), [("sft", ROWS), ("dpo", PAIRS)])
def test_neither_the_reward_nor_sampling_changes_what_is_learned(sft, name, rows):
    trimtab.train(sft(rows, name, reward=None, run={"dir": "plain"}))
    trimtab.train(sft(rows, name, sampling={"temperature": 0.5}))
    (metrics, _, evals, weights), (plain_metrics, _, plain_evals, plain_weights) = outcome("run"), outcome("plain")
    assert (metrics, weights) == (plain_metrics, plain_weights)
    assert evals[-1]["others"]["loss"]["score"] == plain_evals[-1]["score"]
    assert evals[-1]["others"].get("accuracy") == plain_evals[-1]["others"].get("accuracy")


@pytest.mark.slow
def test_a_reward_can_be_added_to_a_finished_run_and_the_loss_can_stay_the_score(sft):
    loss = trimtab.train(sft(reward=None)).eval_after
    weights = outcome("run")[-1]
    assert trimtab.train(sft()).eval_after == 0
    assert trimtab.train(sft(eval={"metric": "loss"})).eval_after == loss
    assert (lines("evals")[-1]["lower_is_better"], list(lines("evals")[-1]["others"])) == (True, ["reward"])
    assert trimtab.train(sft(reward=None)).eval_after == loss
    assert outcome("run")[-1] == weights
    assert "Defaults have changed" not in Path("run/train.log").read_text()


CHAT = [say("user", "a"), say("assistant", "b"), say("user", "c"), say("assistant", "d")]


@pytest.mark.parametrize(
    ("name", "row", "columns", "prompt", "answer"),
    [
        ("sft", {"Text": "q", "Label": 3}, {"prompt": "Text", "completion": "Label"}, "q", "3"),
        ("sft", {"prompt": "q", "completion": "So it is 4.", "answer": 4}, {}, "q", 4),
        ("sft", {"prompt": "q", "completion": "4", "answer": ""}, {}, "q", "4"),
        ("sft", {"prompt": "q", "why": "So 4.", "n": 4}, {"completion": "why", "answer": "n"}, "q", 4),
        ("sft", {"answer": "q", "grade": "A"}, {"prompt": "answer", "completion": "grade"}, "q", "A"),
        ("sft", {"messages": CHAT}, {}, CHAT[:3], "d"),
        ("sft", {"messages": CHAT, "answer": "D"}, {}, CHAT[:3], "D"),
        ("sft", {"system": "s", "prompt": "q", "completion": "r"}, {}, [say("system", "s"), say("user", "q")], "r"),
        ("sft", {"prompt": CHAT[:2], "completion": "ig"}, {}, CHAT[:2], "ig"),
        ("dpo", {"prompt": "q", "chosen": "y", "rejected": "n"}, {}, "q", "y"),
        ("dpo", {"prompt": "q", "chosen": "y", "rejected": "n", "gold": "g"}, {"answer": "gold"}, "q", "g"),
        ("dpo", {"chosen": CHAT, "rejected": [*CHAT[:3], say("assistant", "e")]}, {}, CHAT[:3], "d"),
    ],
)
def test_the_reference_is_the_rows_own_answer_or_else_the_one_it_teaches(sft, name, row, columns, prompt, answer):
    recipe = trimtab.Recipe(**sft([row], name, data={"columns": columns}))
    task = scan_rows(recipe, scorer_for(recipe))[0].index[0].task
    assert (task.prompt, task.roles["answer"], task.row) == (prompt, answer, row)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"eval": None}}, "only to score held-out rows"),
        ({"rows": [{"text": "a document"}] * 4}, "line 1: the row is plain text"),
        ({"eval": {"samples": 4}}, "eval.samples: has no effect, because sft decodes greedily"),
        ({"eval": {"metric": "exat"}}, "Did you mean exact"),
        ({"data": {"columns": {"anser": "completion"}}}, "no reward takes anser"),
        ({"env": {"max_turns": 2}}, "no use for an environment"),
        ({"reward": None, "sampling": {"temperature": 0.5}}, "without a reward, sft samples nothing"),
        ({"name": "grpo", "sampling": {"temperature": 0}}, "set eval.sampling.temperature to 0"),
    ],
)
def test_what_could_not_be_scored_is_refused_before_anything_is_written(sft, changes, message):
    with pytest.raises(trimtab.InputError, match=message):
        trimtab.train(sft(**changes))
    assert not Path("run/summary.json").exists()


def test_the_plan_counts_a_kv_cache_with_room_for_the_longest_answer(sft):
    def cache(answer, **changes):
        rows = [row | {"completion": answer} for row in ROWS]
        return trimtab.plan(sft(rows, **changes)).phases["evaluate"]["cache"]

    pinned = {"resources": {"parallel_episodes": 4, "micro_batch_tokens": 32}}
    assert cache("y", reward=None) == 0
    assert 0 < cache("y", **pinned) == cache("y", sampling={"max_new_tokens": 32}, **pinned)
    assert cache("y", sampling={"max_new_tokens": 200}, **pinned) > 3 * cache("y", **pinned)


def test_check_shows_scored_answers_and_an_export_says_that_it_leaves_them_out(sft, capsys):
    Path("job.yaml").write_text(dump_yaml(sft([row | {"completion": "y" * 59} for row in ROWS])))
    main(["check", "job.yaml"])
    shown = capsys.readouterr().out
    assert "Score    exact, on held-out answers of up to 9" in shown
    assert shown.count(f"wanted  {'y' * 59}") == 4
    main(["export", "job.yaml", "--to", "trl", "--out", "job"])
    assert "reward: TRL generates no answers in sft" in capsys.readouterr().out
