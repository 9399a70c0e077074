import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trimtab.recipe.fields import schema_keys
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import to_tree
from trimtab.recipe.yaml_io import parse_yaml
from trimtab.studio.editor.form_model import (
    AUTOCOMPLETE,
    ESSENTIAL_KEYS,
    default_text,
    find_all_mistakes,
    hidden_keys,
    key_named,
    validate_leniently,
    validate_tree,
    value_at,
    with_value,
    without_defaults,
)
from trimtab.studio.editor.text_merge import merge_edits
from trimtab.studio.editor.yaml_edit import edit_yaml

COMMENTED = """\
# What to learn.
model: org/small   # the small one

data:
  # Rows.
  train: rows.jsonl
  eval: 0.1  # held out
chat:
  system: |  # two lines
    Be brief.
    # Not a comment.
reward:
  - exact  # first
  - {use: length, args: {target: 5}}
algorithm: {rows_per_step: 2, group_size: 8}  # small
# The end.
"""
MINIMAL = {"model": "org/small", "data": {"train": "rows.jsonl"}, "reward": "exact"}


def parse(text):
    return parse_yaml(text, "recipe", Path())


def edited(text, path, value):
    return edit_yaml(text, with_value(parse(text), path, value))


@pytest.mark.parametrize(
    ("path", "value", "old", "new"),
    [
        (("model",), "org/large", "org/small", "org/large"),
        (("algorithm", "group_size"), "4", "group_size: 8", "group_size: 4"),
        (("algorithm", "name"), "dapo", "group_size: 8}", "group_size: 8, name: dapo}"),
        (("algorithm", "rows_per_step"), None, "rows_per_step: 2, ", ""),
        (("data", "eval"), None, "eval: 0.1  # held out", "# eval: 0.1  # held out"),
        (("data", "train"), None, "train: rows.jsonl", "# train: rows.jsonl"),
        (("reward", 0, "weight"), "2", "- exact  # first", "- use: exact  # first\n    weight: 2"),
        (("reward", 1), None, "  - {use: length, args: {target: 5}}\n", ""),
        (("data", "map"), "a: #b", "# held out\n", '# held out\n  map: "a: #b"\n'),
        (("reward", 1, "weight"), "2", "{target: 5}}", "{target: 5}, weight: 2}"),
        (("run", "steps"), "5", "# small\n", "# small\nrun:\n  steps: 5\n"),
    ],
)
def test_an_edit_changes_only_its_own_place(path, value, old, new):
    assert edited(COMMENTED, path, value) == COMMENTED.replace(old, new)


PATHS = [
    *(tuple(name.split(".")) for name in (*ESSENTIAL_KEYS, "chat.system", "algorithm.kl_in_reward.coef")),
    *[("reward", 0), ("reward", 0, "weight"), ("data", "train", 0, "limit")],
]
VALUES = st.none() | st.text(max_size=6) | st.sampled_from(["null", "- a", "*a", "a # b", "1e-4", {}, ["a", "b"]])


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(PATHS), VALUES), max_size=4))
def test_any_edits_keep_every_comment_and_say_what_was_set(edits):
    text = COMMENTED
    for path, value in edits:
        tree = with_value(parse(text), path, value)
        text = edit_yaml(text, tree)
        assert parse(text) == tree
    for comment in set(re.findall("#.*", COMMENTED)) - {"# Not a comment."}:
        assert comment in text


def test_json_stays_json():
    assert edited('{"model": "a", "run": {"steps": 1}}', ("run", "seed"), parse("3")) == (
        '{"model": "a", "run": {"steps": 1, "seed": 3}}'
    )


def test_an_edit_does_not_reach_the_other_users_of_an_alias():
    text = "optimizer: &same {lr: 1}\nalgorithm: {critic: {optimizer: *same}}\n"
    tree = parse(edited(text, ("optimizer", "lr"), "2"))
    assert (tree["optimizer"], tree["algorithm"]["critic"]["optimizer"]) == ({"lr": "2"}, {"lr": "1"})


def test_shorthand_is_read_and_expanded_only_when_it_must_be():
    assert value_at(MINIMAL, ("reward", 0, "use")) == "exact"
    assert value_at({"env": {"tools": ["http://127.0.0.1/mcp"]}}, ("env", "tools", 0, "url")) == "http://127.0.0.1/mcp"
    assert with_value(MINIMAL, ("reward", 0, "weight"), "2")["reward"] == {"use": "exact", "weight": "2"}


def test_clearing_its_last_key_leaves_a_section_switched_on():
    tree = {"algorithm": {"kl_in_reward": {"coef": 1}}, "run": {"steps": 1}}
    assert with_value(tree, ("algorithm", "kl_in_reward", "coef"), None)["algorithm"] == {"kl_in_reward": {}}
    assert "run" not in with_value(tree, ("run", "steps"), None)


def test_keys_have_the_schemas_choices_and_bounds():
    assert {*ESSENTIAL_KEYS, *AUTOCOMPLETE} <= dict(schema_keys(Recipe)).keys()
    assert key_named("algorithm.name").choices[:2] == ["grpo", "dapo"]
    assert key_named("tuning.method").choices == ["lora", "qlora", "full"]
    assert key_named("resources.sharding").choices == ["true", "false"]
    assert key_named("resources.offload").choices == []
    bounds = [key_named(name).bounds for name in ("sampling.top_p", "run.steps", "optimizer.betas", "model")]
    assert bounds == ["> 0, ≤ 1", "≥ 1", "≥ 0, < 1", ""]
    assert key_named("chat.system").parse("[Be] brief") == "[Be] brief"
    assert key_named("chat.system").parse("Be brief. ") == "Be brief. "
    assert key_named("model").parse(" org/small ") == "org/small"
    assert key_named("sampling.stop").parse("[a, b]") == ["a", "b"]


@pytest.mark.parametrize(
    ("change", "path", "removable"),
    [
        ({"sampling": {"top_p": 2}}, ("sampling", "top_p"), False),
        ({"reward": ["exact", {"use": "exact", "weight": "x"}]}, ("reward", 1, "weight"), False),
        ({"algorithm": {"group_size": 1}}, ("algorithm", "group_size"), False),
        ({"algorithm": {"name": "distill"}}, ("algorithm", "teacher"), False),
        ({"algorithm": {"beta": 1}}, ("algorithm", "beta"), True),
        ({"algorithm": {"name": "sft"}}, ("reward",), True),
        ({"tuning": {"method": "full", "rank": 4}}, ("tuning", "rank"), True),
        ({"run": {"keep_best": True}}, ("run", "keep_best"), False),
        ({"data": None}, ("data", "train"), False),
    ],
)
def test_a_problem_stands_beside_the_key_at_fault(change, path, removable):
    assert [(mistake.path, mistake.removable) for mistake in validate_tree(MINIMAL | change)[1]] == [(path, removable)]


def test_keys_apply_by_algorithm_method_and_machine_even_in_a_wrong_recipe():
    def hidden(gpus=1, **change):
        return hidden_keys(validate_leniently(Recipe, {"model": None} | change), gpus=gpus)

    assert {"algorithm.critic.gamma", "resources.sharding", "algorithm.teacher"} <= hidden()
    assert "tuning.rank" in hidden(tuning={"method": "full", "rank": "x"}) - hidden()
    assert "algorithm.critic.gamma" not in hidden(algorithm={"name": "ppo", "group_size": "x"})
    assert "algorithm.teacher" not in hidden(algorithm={"name": "distill"})
    assert "resources.sharding" not in hidden(gpus=2) | hidden(resources={"workers": 2})


@settings(max_examples=150)
@given(st.sampled_from([name for name, _ in schema_keys(Recipe)]), VALUES | st.sampled_from([[[]], [{}], {"a": {}}]))
def test_no_value_at_any_key_breaks_the_reading_of_a_recipe(name, value):
    tree = with_value(MINIMAL, tuple(name.split(".")), value)
    recipe, mistakes = validate_tree(tree)
    assert (recipe is None) == bool(mistakes) == bool(find_all_mistakes(tree)[0])
    assert "model" not in hidden_keys(validate_leniently(Recipe, tree), gpus=1)


def test_a_stored_recipe_is_cut_to_what_it_says():
    given = MINIMAL | {"algorithm": {"name": "dapo", "clip_high": 0.2}, "data": {"train": [{"path": "org/rows"}]}}
    assert without_defaults(to_tree(Recipe(**given))) == given | {"reward": [{"use": "exact"}]}


def test_null_is_a_value_that_can_be_set_and_removed():
    assert edited("model: a\nbogus:\n", ("bogus",), None) == "model: a\n"
    text = edited("data: {train: {path: a}}", ("data", "train", 0, "columns"), {"system": None})
    assert text == "data: {train: {path: a, columns: {system: null}}}"


@pytest.mark.parametrize(("section", "main", "other"), [("agent", "use", "cwd"), ("hud", "python", "url")])
def test_a_section_that_is_one_value_keeps_it_when_a_key_is_added(section, main, other):
    tree = {"env": {section: "mine"}}
    assert value_at(tree, ("env", section, main)) == "mine"
    assert with_value(tree, ("env", section, other), "x") == {"env": {section: {main: "mine", other: "x"}}}


def test_all_mistakes_are_found_at_once_and_the_rest_can_still_be_checked():
    wrong = {"bogus": 1, "algorithm": {"name": "sft", "clip_low": 0.1}, "optimizer": {"lr": -1}, "reward": None}
    data = parse("{train: [{path: a.csv, shet: A}], max_prompt_tokens: 5}")
    mistakes, valid = find_all_mistakes(MINIMAL | wrong | {"data": data, "sampling": {"top_k": 3}})
    removable = {"bogus", "algorithm.clip_low", "data.train.0.shet", "data.max_prompt_tokens", "sampling"}
    assert {m.key: m.removable for m in mistakes} == dict.fromkeys(removable, True) | {"optimizer.lr": False}
    assert Recipe(**valid).algorithm.name == "sft"


def test_a_misspelt_algorithm_does_not_make_its_keys_look_wrong():
    mistakes, valid = find_all_mistakes(MINIMAL | {"algorithm": {"name": "dpoo", "beta": 1}})
    assert ([mistake.key for mistake in mistakes], valid) == (["algorithm.name"], None)


def test_a_default_is_what_an_empty_field_would_mean():
    def default(name, algorithm):
        data = {"train": "a.csv", "eval": 0.1}
        return default_text(key_named(name), Recipe(**MINIMAL | {"algorithm": {"name": algorithm}, "data": data}))

    assert default("algorithm.name", "sft") == "grpo"
    assert (default("sampling.temperature", "sft"), default("sampling.temperature", "grpo")) == ("0", "1.0")
    assert default("algorithm.clip_high", "dapo") == "0.28"


def test_every_key_applies_in_some_recipe():
    changes = [
        *({"algorithm": {"name": name}} for name in key_named("algorithm.name").choices),
        {"algorithm": {"loss": "a.py:f", "advantage": "a.py:g", "kl_in_reward": {"target": 1}}},
        {"data": {"train": "a.csv", "eval": 0.1}, "env": {"use": "a.py:E"}},
        {"resources": {"ray_address": "auto"}, "sampling": {"engine": "vllm"}},
        *({"export": {"megatron": {"recompute_granularity": kind}}} for kind in ("full", "selective")),
    ]
    hidden = [hidden_keys(validate_leniently(Recipe, MINIMAL | change), gpus=1) for change in changes]
    assert set.intersection(*hidden) == {"data.eval.weight"}  # A held-out source has the key only to refuse it.
    assert {"algorithm.loss_args", "env.args", "resources.expert_parallel", "eval.patience"} <= hidden[0]
    assert "env.tools" in hidden_keys(Recipe(**MINIMAL, env={"agent": "a.py:f"}), gpus=1) - hidden[0]


@pytest.mark.parametrize(
    ("typed", "other", "merged"),
    [
        ("a: 1\nb: 2\n# x", "a: 100\nb: 2\n", "a: 100\nb: 2\n# x"),
        ("a: 1\nb: 2\n#", "a: 1\nb: 2\nc: 3\n", "a: 1\nb: 2\nc: 3\n#"),
        ("a: 12\nb: 2\n", "a: 5\nb: 7\n", "a: 12\nb: 7\n"),
        ("a: 1\n", "z: 0\na: 1\nb: 2\n", "z: 0\na: 1\n"),
    ],
)
def test_typing_is_merged_with_a_change_that_crossed_it(typed, other, merged):
    assert merge_edits("a: 1\nb: 2\n", typed, other) == merged
