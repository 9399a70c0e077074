"""Recipe files as people save and type them, and the limits on their size."""

from pathlib import Path

import pytest

from trimtab import InputError, Recipe

CLEAN = "model: a/b\ndata:\n  train: demo:train\n  eval: 0.25\nchat:\n  system: Café\n"


def load(text, encoding="utf-8"):
    Path("r.yaml").write_bytes(text.encode(encoding))
    return Recipe.load("r.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_recipe_as_windows_saves_it_is_the_clean_one(encoding):
    assert load(CLEAN.replace("\n", "\r\n"), encoding) == load(CLEAN)


@pytest.mark.parametrize("fraction", ['"0.25"', "' .25 '", "25%", "0,25", "2.5e-1"])
def test_a_fraction_is_a_fraction_however_it_is_typed(fraction):
    assert load(CLEAN.replace("0.25", fraction)).data.eval == 0.25
    assert Recipe(model="a/b", data={"train": "demo:train", "eval": fraction.strip("'\"")}).data.eval == 0.25


def test_a_number_in_quotes_that_is_no_fraction_may_name_a_folder():
    with pytest.raises(InputError, match="fraction lies between 0 and 1"):
        load(CLEAN.replace("0.25", '"2026"'))
    Path("2026").mkdir()
    assert Path(load(CLEAN.replace("0.25", '"2026"')).data.eval[0].path).samefile("2026")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"```yaml\n{CLEAN}```\n", "line 1: .*Markdown code fence"),
        (f"// mine\n{CLEAN}", "line 1: .*comment starts with #"),
        (CLEAN.replace("  eval", "\teval"), "line 4: .*not with tabs"),
        (CLEAN.replace("model: ", "model:\xa0"), "line 1: .*no-break space"),
    ],
    ids=["fence", "comment", "tab", "no-break space"],
)
def test_a_mistake_of_copying_is_named(text, message):
    with pytest.raises(InputError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (f"a: &a {'x' * 20_000}, b: [{'*a,' * 1000}]", "aliases add more than 4,000,000 characters"),
        (f"a: &a {'x' * 20_000}, *a : [{'1,' * 1000}]", "aliases add more than 4,000,000 characters"),
        (f"a: &a {'[' * 60}{']' * 60}, b: {'[' * 60}*a{']' * 60}", "nested more than 100 deep"),
    ],
    ids=["long value", "long key", "depth"],
)
def test_aliases_cannot_take_a_recipe_past_its_limits(args, message):
    with pytest.raises(InputError, match=message):
        load(f"{CLEAN}  template_args: {{{args}}}\n")
