"""A run meets a later release: one with more recipe keys, other defaults, or a newer folder format."""

import json
from pathlib import Path

import pytest
from ruamel.yaml import YAML

import trimtab
from tests.runs_support import lines, snapshot, summary
from trimtab.data.splits import hold_out
from trimtab.recipe.algorithm_specs import ALGORITHMS
from trimtab.recipe.changes import given_after_resume, given_keys, inherit_stored_values, refused_changes
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import dotted_items, to_tree
from trimtab.recipe.yaml_io import dump_yaml
from trimtab.runs import folder as folder_module
from trimtab.runs import formats
from trimtab.runs.folder import RunFolder

BASE = {"model": "org/model", "data": {"train": "org/rows", "eval": 0.1}, "reward": "exact", "run": {"dir": "/run"}}


def load(**changes):
    return Recipe(**BASE | changes)


def with_value(tree, key, value):
    """Set a dotted key in place, or remove it if the value is None."""
    *above, name = key.split(".")
    node = tree
    for part in above:
        node = node[int(part)] if isinstance(node, list) else node.setdefault(part, {})
    if value is None:
        del node[name]
    else:
        node[name] = value
    return tree


def resume(stored, given_before, recipe):
    """The settings that the run would go on with, and what would be refused."""
    inherited = inherit_stored_values(recipe, stored, given_before)
    return dict(dotted_items(to_tree(inherited))), refused_changes(stored, inherited, given_keys(inherited))


def stored_recipe():
    return YAML(typ="safe").load(Path("run/recipe.yaml"))


def edit_summary(**changes):
    kept = {key: value for key, value in (summary() | changes).items() if key != "given_keys" or value is not None}
    Path("run/summary.json").write_text(json.dumps(kept))


@pytest.mark.parametrize("key", ["sampling.top_p", "sampling", "reward.0.on_error", "version", "algorithm.passes"])
def test_a_key_that_the_run_does_not_know_is_no_change_at_its_default(key):
    stored = with_value(to_tree(load()), key, None)
    assert resume(stored, given_keys(load()), load())[1] == []
    assert resume(stored, given_keys(load()), Recipe(**to_tree(load())))[1] == []


@pytest.mark.parametrize(
    ("changes", "refusal"),
    [
        ({"sampling": {"top_p": 0.5}}, "sampling.top_p was not set, and is now 0.5"),
        ({"algorithm": {"resample": {}}}, "algorithm.resample.metric was not set, and is now reward"),
        ({"algorithm": {"staleness": 1}}, "algorithm.staleness was not set, and is now 1"),
        ({"reward": ["exact", "math"]}, "reward.1.use was not set, and is now math"),
        ({"chat": {"template_args": {"thinking": True}}}, "chat.template_args.thinking was not set, and is now True"),
    ],
)
def test_what_the_user_adds_is_still_refused(changes, refusal):
    stored = with_value(to_tree(load()), "sampling.top_p", None)
    assert refusal in resume(stored, given_keys(load()), load(**changes))[1]


@pytest.mark.parametrize(
    ("key", "earlier"),
    [
        ("reward.0.on_error", "zero"),
        ("data.hold_out", "last"),
        ("data.train.0.split", "all"),
        ("optimizer.lr", 0.5),
        ("optimizer.betas", [0.8, 0.9]),
        ("tuning.targets", ["q_proj"]),
        ("run.keep", 7),
    ],
)
def test_a_key_that_was_never_given_keeps_the_default_that_the_run_began_with(key, earlier):
    settings, refused = resume(with_value(to_tree(load()), key, earlier), given_keys(load()), load())
    assert (settings[key], refused) == (earlier, [])


def test_a_preset_is_a_default_too_and_its_value_can_still_be_given(monkeypatch):
    first = load(algorithm={"name": "dapo"})
    monkeypatch.setitem(ALGORITHMS["dapo"].defaults, "clip_high", 0.3)
    settings, refused = resume(to_tree(first), given_keys(first), load(algorithm={"name": "dapo"}))
    assert (settings["algorithm.clip_high"], refused) == (0.28, [])
    _, refused = resume(to_tree(first), given_keys(first), load(algorithm={"name": "dapo", "clip_high": 0.3}))
    assert refused == ["algorithm.clip_high was 0.28, and is now 0.3"]


def test_deleting_a_key_is_a_change():
    first = load(algorithm={"kl_coef": 0.1}, run={"dir": "/run", "save_every": 7, "max_hours": 1})
    settings, refused = resume(to_tree(first), given_keys(first), load())
    assert refused == ["algorithm.kl_coef was 0.1, and is now 0.0"]
    assert settings["run.save_every"] == 10
    assert "run.max_hours" not in settings


def test_epochs_replace_the_default_number_of_steps():
    stored = with_value(to_tree(load()), "run.steps", 100)
    assert "run.steps" not in resume(stored, given_keys(load()), load(run={"dir": "/run", "epochs": 2}))[0]


def test_resuming_from_the_stored_recipe_does_not_turn_its_defaults_into_choices():
    given = given_after_resume(given_keys(load()), Recipe(**with_value(to_tree(load()), "run.max_hours", 1)))
    assert {"reward.0.use", "run.max_hours"} <= set(given)
    assert "reward.0.on_error" not in given


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("data.map", "/run/theirs.py:row"),
        ("trust_remote_code", True),
        ("run.trackers", ["wandb"]),
        ("resources.ray_address", "theirs"),
        ("chat.template", "{{ messages }}"),
    ],
)
def test_a_run_folder_cannot_add_code_trust_or_a_server_to_a_recipe(key, value):
    assert resume(with_value(to_tree(load()), key, value), [], load())[0] == dict(dotted_items(to_tree(load())))


def test_a_damaged_stored_value_is_named():
    with pytest.raises(trimtab.InputError, match=r"recipe\.yaml is damaged: run\.keep cannot be 0"):
        inherit_stored_values(load(), with_value(to_tree(load()), "run.keep", 0), [])


def test_the_rules_for_holding_out_never_change():
    def split(rule):
        return [[part[number] for number in range(len(part))] for part in hold_out(10, 0.3, rule)]

    assert split("random") == split("by_input") == [[9, 8, 2, 7, 4, 5, 1], [6, 0, 3]]
    assert split("last") == [[0, 1, 2, 3, 4, 5, 6], [7, 8, 9]]
    with pytest.raises(trimtab.InputError, match=r"hold_out: has no use unless data\.eval is a fraction"):
        load(data={"train": "org/rows", "hold_out": "last"})


def test_a_resumed_run_keeps_its_split_and_settings_after_their_defaults_changed(recipe):
    """The earlier defaults are given, and then struck from the record of what was given."""
    reward = {"use": "score.py:letters", "isolate": False}
    now = recipe(data={"eval": 0.3}, reward=[reward], run={"steps": 4})
    trimtab.train(recipe(data={"eval": 0.3, "hold_out": "last"}, reward=[reward | {"on_error": "zero"}]))
    edit_summary(given_keys=given_keys(Recipe(**now)))
    trimtab.train(now)
    assert "It keeps its own: data.hold_out=last, reward.0.on_error=zero." in Path("run/train.log").read_text()
    assert (stored_recipe()["data"]["hold_out"], stored_recipe()["reward"][0]["on_error"]) == ("last", "zero")
    assert {line["task_id"] for line in lines("samples") if line["step"] > 2} <= set("0123456")
    assert "data.hold_out" not in summary()["given_keys"]


@pytest.fixture
def older(monkeypatch):
    """A folder of the current format, and a release that has since renamed `sampling.nucleus` to `top_p`."""
    folder = RunFolder(Path("run").absolute())
    folder.path.mkdir()
    tree = with_value(with_value(to_tree(load()), "sampling.top_p", None), "sampling.nucleus", 0.5)
    folder.begin(0, tree, {}, versions={"trimtab": "0"})

    def rename(summary, recipe):
        summary["renamed"] = True
        recipe["sampling"].setdefault("top_p", recipe["sampling"].pop("nucleus", 1.0))

    monkeypatch.setattr(formats, "MIGRATIONS", [*formats.MIGRATIONS, rename])
    return folder.path


def test_an_older_format_is_migrated_in_memory_and_on_disk_only_when_it_resumes(older):
    before, folder = snapshot("run"), RunFolder.open(older)
    assert (folder.summary["renamed"], folder.stored_recipe()["sampling"]["top_p"]) == (True, 0.5)
    assert snapshot("run") == before
    folder.begin(0, to_tree(folder.stored_recipe()), {})
    assert (summary()["format"], stored_recipe()["sampling"]["top_p"]) == (formats.current_format(), 0.5)


@pytest.mark.parametrize("writes", [1, 2, 3])
def test_a_migration_that_is_cut_short_is_done_again(older, monkeypatch, writes):
    folder, write, written = RunFolder.open(older), folder_module.write_atomically, []

    def write_then_stop(path, text):
        write(path, text)
        written.append(path)
        if len(written) == writes:
            raise KeyboardInterrupt

    monkeypatch.setattr(folder_module, "write_atomically", write_then_stop)
    with pytest.raises(KeyboardInterrupt):
        folder.begin(0, to_tree(folder.stored_recipe()), {})
    assert RunFolder.open(older).stored_recipe()["sampling"]["top_p"] == 0.5


def test_an_older_run_with_a_damaged_recipe_can_be_restarted_but_not_resumed(older):
    (older / "recipe.yaml").write_text(dump_yaml(stored_recipe() | {"sampling": 5}))
    with pytest.raises(trimtab.InputError, match="missing or damaged"):
        RunFolder.open(older).stored_recipe()
    RunFolder.open(older).clear()
    assert summary()["restarting"]


@pytest.mark.parametrize(
    ("number", "words"), [(99, "newer trimtab"), (0, "damaged"), ("1", "damaged"), (None, "damaged")]
)
def test_only_a_newer_format_is_called_newer(older, number, words):
    edit_summary(format=number)
    with pytest.raises(trimtab.InputError, match=words):
        RunFolder.open(older)
