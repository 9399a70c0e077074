"""The Python API page documents every public name, with its parameters and fields."""

import dataclasses
import inspect
import re
import typing
from pathlib import Path

import pytest

import trimtab

PAGE = (Path(__file__).parents[2] / "docs" / "python-api.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^## [^`\n]*`(\w+)`[^\n]*\n(.*?)(?=^## |\Z)", PAGE, re.MULTILINE | re.DOTALL))


def parameters(function):
    """The parameters as the page writes them: with defaults, and without annotations or `self`."""
    listed = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([p for p in listed if p.name != "self"]))


def fields(annotation):
    """The fields of a dataclass or TypedDict, and of all those that it contains."""
    if dataclasses.is_dataclass(annotation) or typing.is_typeddict(annotation):
        own = {name: kind for name, kind in annotation.__annotations__.items() if not name.startswith("_")}
        return set(own).union(*map(fields, own.values()))
    return set().union(*map(fields, typing.get_args(annotation)))


def members(public):
    if inspect.isfunction(public):
        return set(inspect.signature(public).parameters)
    if dataclasses.is_dataclass(public):
        return fields(public) | (public_attributes(public) if public is trimtab.Result else set())
    if public is trimtab.Recipe:
        return set(public.model_fields)
    if issubclass(public, Exception):  # An error's fields are the parameters of its own constructor, if it has one.
        return members(public.__init__) - {"self"} if "__init__" in vars(public) else set()
    return public_attributes(public)


def public_attributes(public):
    return {name for name in vars(public) if not name.startswith("_")}


def test_there_is_a_section_for_each_public_name_and_for_no_other():
    assert set(SECTIONS) == set(trimtab.__all__)


@pytest.mark.parametrize("name", trimtab.__all__)
def test_each_section_names_every_parameter_and_field_and_has_an_example(name):
    assert members(getattr(trimtab, name)) - set(re.findall(r"`(\w+)`", SECTIONS[name])) == set()
    assert "```python" in SECTIONS[name]


@pytest.mark.parametrize(
    "name",
    [
        "train",
        "load",
        "plan",
        "detect",
        "Reply",
        "Recipe.load",
        "Env.reset",
        "Env.step",
        "Env.close",
        "Result.generate",
        "Result.evaluate",
        "Result.export",
    ],
)
def test_each_signature_is_the_real_one(name):
    owner, _, method = name.partition(".")
    function = getattr(getattr(trimtab, owner), method) if method else getattr(trimtab, owner)
    assert (method or owner) + parameters(function) in SECTIONS[owner]


def test_the_examples_that_need_no_model_run(capsys):
    examples = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    without_a_model = [code for code in examples if not re.search(r"trimtab\.(train|load|plan)\(", code)]
    for code in without_a_model:
        exec(code, {"trimtab": trimtab})
    assert "Did you mean data.train?" in capsys.readouterr().out
