"""`trimtab.load` and the `Result` that it shares with `trimtab.train`."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import trimtab
from tests.runs_support import lines, on_call, raising, snapshot, summary
from trimtab.runs.lock import lock_folder
from trimtab.training.logger import MetricsLogger

RELEASE = Path(__file__).parent / "runs" / "released" / "fb1cf46"


@pytest.fixture
def released(tmp_path):
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)


def edit_summary(run, **changes):
    Path(run, "summary.json").write_text(json.dumps(summary(run) | changes))


def test_load_gives_what_train_gave(recipe, capsys):
    trained = trimtab.train(recipe(data={"eval": 0.2}))
    before = snapshot("run")
    for result in (
        trained,
        trimtab.load("run"),
        trimtab.load(Path("run/recipe.yaml")),
        pickle.loads(pickle.dumps(trained)),
    ):
        assert result == trained and (result.status, result.steps) == ("finished", 2)
        assert result.model_dir == Path("run/model").absolute()
        assert (result.metrics, result.evals, result.samples) == (lines("metrics"), lines("evals"), lines("samples"))
        assert [result.eval_before, result.eval_after] == [line["score"] for line in lines("evals")]
    assert snapshot("run") == before and "step 2/2" in capsys.readouterr().out
    frame = pytest.importorskip("pandas").DataFrame
    assert list(frame(trained.metrics).step) == [1, 2] and frame(trained.samples).reward.mean() > 0


def test_a_system_column_in_only_the_held_out_rows_gets_a_warning(recipe):
    trimtab.train(recipe(data={"eval": [{"prompt": "New", "system": "Windows"}]}))
    assert '"system" is part of the prompt only in data.eval' in Path("run/train.log").read_text()


def test_errors_name_the_arguments_of_python(recipe):
    trimtab.train(recipe(data={"train": [{"prompt": f"Row {n}"} for n in range(10)], "eval": 0.2}))
    with pytest.raises(trimtab.InputError, match=r"as in evaluate\(rows\)"):
        trimtab.load("run").evaluate()
    with pytest.raises(trimtab.InputError, match=r"^step: .*no checkpoint of step 9"):
        trimtab.load("run").generate(["a"], step=9)


def test_an_unfinished_run_opens_and_its_result_is_refused_once_the_run_has_moved_on(recipe, monkeypatch):
    on_call(monkeypatch, MetricsLogger, "show", 1, raising(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        trimtab.train(recipe(data={"eval": 0.2}))
    early = trimtab.load("run")
    assert (early.status, early.steps, early.eval_after) == ("interrupted", 1, None) and early.eval_before > 0
    assert (early.export("adapter", "early") / "adapter_config.json").is_file()
    finished = trimtab.train(recipe(data={"eval": 0.2}))
    trimtab.train(recipe(data={"eval": 0.2}), restart=True)
    assert (len(early.metrics), len(finished.metrics)) == (1, 2)
    for stale in (early, finished):
        with pytest.raises(trimtab.InputError, match="trained again"):
            stale.export("adapter", "out")


@pytest.mark.usefixtures("released")
@pytest.mark.parametrize("name", ["grpo", "ppo", "sft", "sharded"])
def test_a_released_run_opens(name):
    result, stored = trimtab.load(f"runs/{name}"), summary(f"runs/{name}")
    assert (result.steps, result.eval_before, result.eval_after) == (2, stored["eval_before"], stored["eval_after"])
    assert result.metrics == lines("metrics", f"runs/{name}") and result.evals == lines("evals", f"runs/{name}")


@pytest.mark.usefixtures("released")
def test_a_run_that_says_it_is_running_is_so_only_while_it_is_locked():
    edit_summary("runs/sft", status="running")
    assert trimtab.load("runs/sft").status == "killed"
    with lock_folder(Path("runs/sft")):
        assert trimtab.load("runs/sft").status == "running"


@pytest.mark.usefixtures("released")
def test_damaged_lines_and_scores_with_other_settings_are_left_out():
    first, last = lines("evals", "runs/sft")
    again = first | {"settings": "other", "score": 1.0}
    with Path("runs/sft/evals.jsonl").open("a") as evals, Path("runs/sft/metrics.jsonl").open("a") as metrics:
        evals.write(json.dumps(again) + "\n")
        metrics.write('{"step": 3, "lo')
    Path("runs/sft/summary.json").write_text("{")
    result = trimtab.load("runs/sft")
    assert result.evals == [again] != [last] and result.steps == len(result.metrics) == 2
    assert "summary.json is missing or damaged" in result.warnings[0]


@pytest.mark.usefixtures("released")
@pytest.mark.parametrize(
    ("name", "message"),
    [("runs/nothing", "no such folder"), ("runs", "holds no trimtab run"), ("runs/sft/model", "Did you mean .*sft")],
)
def test_what_is_not_a_run_is_refused(name, message):
    with pytest.raises(trimtab.InputError, match=message):
        trimtab.load(name)


@pytest.mark.usefixtures("released")
def test_reading_a_run_imports_neither_torch_nor_pandas():
    code = "import sys, trimtab; r = trimtab.load('runs/grpo'); r.samples, r._repr_html_(); print(*sys.modules)"
    environment = os.environ | {"PYTHONPATH": str(Path(trimtab.__file__).parents[1])}
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, env=environment).split()
    assert "trimtab.commands.result" in modules and not {"torch", "pandas", "IPython"} & set(modules)


def greedy_by_transformers(folder, texts):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    model, tokenizer = AutoPeftModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for text in texts:
        inputs = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        ids = model.generate(**inputs.convert_to_tensors("pt", True), max_new_tokens=4, do_sample=False)[0]
        yield tokenizer.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def classifier(tiny, frame, **sections):
    data = {"train": frame, "eval": 0.25, "columns": {"prompt": "Body", "answer": "Team"}} | sections.pop("data", {})
    settings = {"algorithm": {"name": "sft", "rows_per_step": 8}, "optimizer": {"lr": 0.02}, "run": {"steps": 25}}
    return trimtab.train({"model": str(tiny()), "data": data, "resources": {"device": "cpu"}} | settings | sections)


@pytest.fixture
def frame():
    rows = [{"Body": f"{n} {'xy'[n % 2] * 12}", "Team": "AB"[n % 2]} for n in range(16)]
    return pytest.importorskip("pandas").DataFrame(rows, index=range(16, 0, -1))


@pytest.mark.slow
def test_generate_takes_texts_messages_rows_and_frames(tiny, frame, monkeypatch):
    result, texts = classifier(tiny, frame), list(frame.Body)
    expected = list(greedy_by_transformers(result.model_dir, texts))
    assert set(expected) == {"A", "B"}
    loaded = trimtab.load(os.path.relpath(result.dir))
    monkeypatch.chdir("runs")
    chats = [[{"role": "user", "content": text}] for text in texts]
    for prompts in (texts, chats, frame, frame.Body, frame.Body.to_numpy(), frame[["Body"]].to_dict("records")):
        assert loaded.generate(prompts) == expected
    assert result.generate(texts, ["sampling.temperature=50", "sampling.max_new_tokens=2"]) != expected
    for prompts, message in [
        ("one", "Pass a list"),
        ([{"Text": "a"}], r'prompts\[0\]: no "Body"'),
        (["a", None], r"\[1\]"),
        ([7], r"\[0\]"),
    ]:
        with pytest.raises(trimtab.InputError, match=message):
            result.generate(prompts)


@pytest.mark.slow
def test_evaluate_scores_new_rows_and_keeps_what_came_from_python(tiny, frame):
    def right(completion, answer):
        return {"score": float(completion == answer), "half": 0.5 * (completion == answer)}

    def strip(row):
        return row | {"Body": row["Body"].strip("#")}

    reward = {"use": right, "isolate": False}
    result = classifier(tiny, frame, data={"map": strip}, reward=reward, eval={"metric": "right/half"})
    before = snapshot(result.dir)
    assert result.evaluate()["score"] == result.eval_after == 0.5
    assert result.evaluate(step=0)["score"] == result.eval_before == 0
    assert {line["step"] for line in result.eval_samples} == {0, 25}
    all_a = frame.assign(Team="A", Body=frame.Body + "#" * 30)
    evaluation = result.evaluate(all_a, "exact")
    assert (evaluation["score"], evaluation["count"]) == (0.5, 16)
    assert [sample["completion"] for sample in evaluation["samples"]] == result.generate(all_a) == list(frame.Team)
    assert result.evaluate(frame, overrides=["reward=exact", "eval.limit=3"])["count"] == 3
    with pytest.raises(trimtab.InputError, match="replaced whole"):
        result.evaluate(overrides=["reward.0.weight=2"])

    loaded = trimtab.load(result.dir)
    with pytest.raises(trimtab.InputError, match="passed from Python"):
        loaded.evaluate()
    assert loaded.evaluate(frame, lambda completion: len(completion), ["data.map=null"])["score"] == 1
    assert snapshot(result.dir) == before


def test_code_that_came_with_a_folder_runs_only_if_its_recipe_is_named(recipe):
    result = trimtab.train(recipe(data={"eval": 0.2}, run={"steps": 1}))
    Path("run/theirs.py").write_text(f"open('ran', 'w').close()\n{Path('score.py').read_text()}")
    stored = Path("run/recipe.yaml")
    stored.write_text(stored.read_text().replace("score.py:", "run/theirs.py:"))
    with pytest.raises(trimtab.InputError, match="came with the run folder"):
        trimtab.load("run").evaluate()
    assert not Path("ran").exists()
    assert trimtab.load(stored).evaluate()["score"] == result.eval_after and Path("ran").exists()


def test_export_passes_its_options_on(recipe, capsys):
    from safetensors.numpy import load_file

    result = trimtab.train(recipe(run={"save_every": 1}))
    merged = result.export("hf", Path("merged"), step=1, dtype="float16")
    assert {str(array.dtype) for array in load_file(merged / "model.safetensors").values()} == {"float16"}
    assert merged == Path("merged").absolute() and "Exported step 1" in capsys.readouterr().out
    with pytest.raises(trimtab.InputError, match="quantize"):
        result.export("hf", "other", quantize="q8_0")
    with pytest.raises(trimtab.InputError, match="force"):
        result.export("hf", "merged")
    assert result.export("hf", "merged", force=True) == merged
