import json
import pickle
from pathlib import Path

import pytest

from trimtab import InputError, Recipe
from trimtab.recipe.stored import to_tree
from trimtab.recipe.yaml_io import dump_yaml

MINIMAL = "model: some/model\ndata: {train: rows.jsonl}\nreward: exact\n"


def load(text, *overrides, name="project/job.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Recipe.load(name, overrides)


def refusal(text, *overrides):
    with pytest.raises(InputError) as caught:
        load(text, *overrides)
    return str(caught.value)


def test_paths_in_the_file_start_from_it_and_paths_in_overrides_from_the_shell(tmp_path):
    recipe = load(MINIMAL.replace("exact", r"lib\score.py:f"), r"data.eval=held\out.csv")
    assert recipe.model == "some/model"
    assert Path(recipe.data.train[0].path) == tmp_path / "project/rows.jsonl"
    assert recipe.reward[0].use == f"{tmp_path / 'project/lib/score.py'}:f"
    assert Path(recipe.data.eval[0].path) == tmp_path / "held/out.csv"
    assert Path(recipe.run.dir) == tmp_path / "project/runs/job"


@pytest.mark.parametrize("name", ["2026-01-02", "1.10", "007", "no", "1e3"])
def test_a_folder_is_named_as_it_was_typed(name):
    assert Path(load(f"{MINIMAL}run: {{dir: {name}}}").run.dir).name == name
    assert Path(load(MINIMAL, f"run.dir={name}").run.dir).name == name


@pytest.mark.parametrize("rate", ["1e-4", '"1e-4"', "0.0001", "1.0E-4"])
def test_a_rate_may_be_spelled_any_way(rate):
    assert load(f"{MINIMAL}optimizer: {{lr: {rate}}}").optimizer.lr == 1e-4


def test_aliases_and_merges_work_and_an_override_changes_only_its_own_key():
    text = (
        MINIMAL.replace("rows.jsonl", "rows.jsonl, eval: 0.1") + "sampling: &s {top_k: 5}\neval: {sampling: {<<: *s}}"
    )
    recipe = load(text.replace("{<<: *s}", "*s"), "sampling.top_k=9")
    assert (recipe.sampling.top_k, recipe.eval.sampling.top_k, recipe.data.eval) == (9, 5, 0.1)
    assert load(text).eval.sampling.top_k == 5


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbf" + MINIMAL.replace("\n", "\r\n").encode(),
        f"---\n{MINIMAL}tuning:\nchat: {{}}\n...\n",
        json.dumps(
            {"model": "some/model", "data": {"train": ["rows.jsonl"]}, "reward": [{"use": "exact"}]}, indent="\t"
        ),
    ],
)
def test_other_spellings_give_the_same_recipe(text):
    assert load(text) == load(MINIMAL)


def test_overrides_reach_into_lists_and_shorthand():
    recipe = load(
        MINIMAL + "run: {epochs: 2}",
        "data.train.limit=5",
        "reward=[exact, {use: regex, args: {pattern: '1', flags: 2}}]",
        "reward.1.weight=0.5",
        "chat.system=Answer: briefly # always",
        "sampling.stop=</answer>",
        "run.steps=3",
    )
    assert (recipe.data.train[0].limit, recipe.reward[1].weight) == (5, 0.5)
    assert recipe.reward[1].args == {"pattern": "1", "flags": 2}
    assert (recipe.chat.system, recipe.sampling.stop) == ("Answer: briefly # always", ("</answer>",))
    assert (recipe.run.steps, recipe.run.epochs) == (3, None)


def test_all_problems_come_at_once_each_with_its_place_and_nearest_name():
    text = MINIMAL.replace("exact", "exakt") + "optimiser: {}\nsampling:\n  temprature: 1\n  top_p: 2\nlr: 1\n"
    message = refusal(text + "tuning: {method: lorra}", "algorithm.group_size=1", "run.steps=ten")
    for part in [
        "8 problems",
        "job.yaml line 3: reward: no built-in reward is named exakt. Did you mean exact?",
        "job.yaml line 4: optimiser: unknown key. Did you mean optimizer?",
        "job.yaml line 6: sampling.temprature: unknown key. Did you mean sampling.temperature?",
        "job.yaml line 7: sampling.top_p: must be less than or equal to 1, not '2'",
        "job.yaml line 8: lr: unknown key. Did you mean optimizer.lr?",
        "job.yaml line 9: tuning.method: cannot be 'lorra'. Did you mean lora?",
        "override: algorithm.group_size: must be 2 or more, because grpo compares the completions of a group",
        "override: run.steps: must be a valid integer, not 'ten'",
    ]:
        assert part in message


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("optimizer: {lr: .nan}", "line 4: optimizer.lr: .nan is not a finite number"),
        ("optimizer: {lr: inf}", "optimizer.lr: must be a finite number"),
        ("model: other/model", "line 4: the key model is repeated"),
        ("revision: !!python/object/apply:os.getcwd []", "line 4: revision: YAML tags"),
        ("chat: &c {template_args: *c}", "forms a cycle"),
        pytest.param(BOMB, "more than 100,000 nodes", id="aliases"),
        pytest.param("#" * 2**20, "larger than 1 MiB", id="size"),
        pytest.param("chat: " + "[" * 500 + "]" * 500, "more than 100 deep", id="depth"),
        ("run:\n\tsteps: 1", "line 5: not valid YAML"),
        ("---\nrun: {}", "a second document"),
        ("run: {steps: true}", "run.steps: must be a valid integer"),
        ("run: {steps: 1, epochs: 1}", "steps and epochs are both set"),
        ("run: 5", "run: must be a mapping"),
        ("version: 2", "version: cannot be 2"),
        ("tuning: {method: full, rank: 8}", "line 4: tuning.rank: full fine-tuning has no use for it"),
        ("eval: {limit: 5}", "nothing is held out"),
        ("algorithm: {rows_per_step: 2, updates_per_step: 3}", "cannot exceed rows_per_step"),
    ],
)
def test_what_cannot_work_is_refused(extra, message):
    assert message in refusal(MINIMAL + extra)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("", [], "a recipe is a mapping"),
        ((MINIMAL + "# café").encode("cp1252"), [], "Save the file as UTF-8"),
        (MINIMAL, ["steps"], "written key=value"),
        (MINIMAL, ["model.name=x"], "model is a single value"),
        (MINIMAL, ["data.eval=1.5"], "between 0 and 1"),
        (MINIMAL, ["data.eval={path: a.csv, limt: 1}"], "Did you mean data.eval.limit?"),
        (MINIMAL, ["reward=score.py"], "file.py:function"),
    ],
)
def test_bad_files_and_overrides_are_refused(text, overrides, message):
    assert message in refusal(text, *overrides)


def test_a_single_mistake_is_an_error_with_fields_that_survive_pickling():
    with pytest.raises(InputError) as caught:
        load(MINIMAL + "algorithm:\n  name: ppo\n  beta: 1")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.place, error.key) == ("project/job.yaml line 6", "algorithm.beta")
    assert (error.problem, error.remedy) == (
        "ppo has no use for it. The weight of the KL penalty is algorithm.kl_coef.",
        "Remove it, or override it: algorithm.beta=null.",
    )
    assert str(error) == f"{error.place}: {error.key}: {error.problem} {error.remedy}"


def test_python_gets_the_same_errors():
    with pytest.raises(InputError, match=r"run\.steps: cannot be true"):
        Recipe(model="a/b", data={"train": [{"prompt": "Hi"}]}, reward=len, run={"steps": True})


def test_a_stored_recipe_opens_as_the_same_recipe():
    odd = "chat: {system: 'null', template_args: {a: '1e3', b: 1e-5, c: 'true', d: [], e: null}}"
    recipe = load(MINIMAL + odd, "data.eval=0.25", 'sampling.stop="\\n"', "data.map=m.py:f", "run.dir=${HOME}/run")
    assert load(dump_yaml(to_tree(recipe)), name="elsewhere/recipe.yaml") == recipe
    assert recipe.run.dir == "${HOME}/run"


@pytest.mark.parametrize("text", ["tRue", ".nAn", "a\x85b", "a\u2028 b", "1.", "+1", "~", "a\n\n"])
def test_any_text_in_a_stored_recipe_is_read_back_unchanged(text):
    recipe = load(f"{MINIMAL}chat: {json.dumps({'template_args': {'a': text}})}")
    assert load(dump_yaml(to_tree(recipe))).chat.template_args == {"a": text}


def test_the_reference_page_matches_the_schema():
    from scripts import recipe_reference as page

    assert page.PAGE.read_text(encoding="utf-8").partition(page.MARK)[2] == page.reference()


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("examples/*.yaml")))
def test_the_examples_are_valid(path):
    assert Path(Recipe.load(path).run.dir).name == path.stem


@pytest.mark.slow
def test_mypy_accepts_a_recipe_that_is_built_from_dicts(monkeypatch):
    mypy = pytest.importorskip("mypy.api")
    monkeypatch.setenv("MYPYPATH", str(Path(__file__).parents[2] / "src"))
    Path("mypy.ini").write_text(  # Following the other imports would take a minute, because they lead to torch.
        "[mypy]\nfollow_imports = skip\n[mypy-trimtab,trimtab.recipe.*,pydantic.*]\nfollow_imports = silent\n"
    )
    code = "import trimtab\nreveal_type(trimtab.Recipe(model='a', data={'train': 'b'}, reward='exact').run.seed)"
    report, _, status = mypy.run(["-c", code])
    assert status == 0, report
    assert 'int"' in report


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("optimizer.betas=0.9", "a list of two numbers"),
        ("optimizer.betas=[0.9]", "a list of two numbers"),
        ("optimizer.betas=[0.9,0.9,0.9]", "a list of two numbers"),
        ("algorithm.beta=0.04", "algorithm.kl_coef"),
        ("resources.device=gpu", "cuda"),
    ],
)
def test_a_habit_from_another_trainer_gets_the_right_remedy(override, words):
    assert words in refusal(MINIMAL, override)


def test_one_override_needs_no_list():
    Path("job.yaml").write_text(MINIMAL)
    assert Recipe.load("job.yaml", "run.steps=2").run.steps == 2
