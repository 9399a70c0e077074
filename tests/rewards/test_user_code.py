"""Loading a reward's files, pinning them for the length of a run, and telling one version from another."""

import functools
import importlib
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.rewards_support import score
from trimtab import Recipe
from trimtab.recipe.fingerprints import fingerprint
from trimtab.recipe.user_code import load_function
from trimtab.rewards.scorer import Scorer


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def fingerprint_of(reward):
    return Scorer(Recipe(model="a/b", data={"train": [{"prompt": "Q"}]}, reward=reward).reward, 16).fingerprint


@pytest.mark.parametrize(
    ("statement", "others"),
    [
        ("from .values import VALUE", {"a/b/values.py": "VALUE = 7"}),
        ("from . import values; VALUE = values.VALUE", {"a/b/values.py": "VALUE = 7", "a/b/__init__.py": ""}),
        ("from ..c.values import VALUE", {"a/c/values.py": "VALUE = 7", "a/b/__init__.py": "", "a/__init__.py": ""}),
        ("from . import VALUE", {"a/b/__init__.py": "from .values import VALUE", "a/b/values.py": "VALUE = 7"}),
        ("from b.values import VALUE", {"a/b/values.py": "VALUE = 7", "a/b/__init__.py": ""}),
    ],
)
def test_a_reward_file_imports_from_its_package(statement, others):
    write({"a/b/score.py": f"{statement}\ndef f(completion):\n    return VALUE\n"} | others)
    assert load_function("a/b/score.py:f", "reward")("x") == 7


def test_two_rewards_each_get_the_module_beside_them():
    code = "import shared_name\ndef f(completion):\n    return shared_name.VALUE\n"
    write({"a/score.py": code, "a/shared_name.py": "VALUE = 1", "b/score.py": code, "b/shared_name.py": "VALUE = 10"})
    assert score(["a/score.py:f", "b/score.py:f"], ["x"])[0][0].reward == 11


EDITS_ITSELF = """
import os, pathlib
def f(completion):
    import edited_late
    if completion == "edit":
        for path in pathlib.Path().glob("*.py"):
            path.write_text(path.read_text().replace("= 1", "= 100"))
        os._exit(1)
    return OWN + edited_early.VALUE + edited_late.VALUE
import edited_early
OWN = 1
"""


@pytest.mark.parametrize("as_callable", [False, True])
def test_a_worker_that_restarts_keeps_the_code_that_the_run_began_with(as_callable, monkeypatch):
    write({"edits_itself.py": EDITS_ITSELF, "edited_early.py": "VALUE = 1", "edited_late.py": "VALUE = 1"})
    reward = "edits_itself.py:f"
    if as_callable:
        monkeypatch.syspath_prepend(Path.cwd())
        monkeypatch.setattr(sys, "meta_path", [finder for finder in sys.meta_path if "Pinned" not in repr(finder)])
        for name in ("edited_early", "edited_late"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        reward = importlib.import_module("edits_itself").f
    episodes, _ = score(reward, ["a", "edit", "b"])
    assert (episodes[0].reward, episodes[2].reward) == (3, 3)
    assert Path("edited_late.py").read_text() == "VALUE = 100"


def test_the_next_run_in_the_same_process_takes_an_edited_module():
    write({"score.py": "from between_runs import VALUE\nasync def f(completion):\n    return VALUE\n"})
    for value in (1, 2):
        write({"between_runs.py": f"VALUE = {value}"})
        assert score("score.py:f", ["x"])[0][0].reward == value


def test_the_fingerprint_follows_the_source_and_what_it_imports_but_not_its_place():
    code = "def f(completion):\n    from .near import VALUE\n    return VALUE\ng = f\n"
    write({"a/score.py": code, "a/near.py": "from .far import VALUE", "a/far.py": "VALUE = 1", "a/other.py": ""})
    first = fingerprint_of("a/score.py:f")
    shutil.copytree("a", "moved")
    write({"moved/other.py": "UNUSED = 1"})
    assert fingerprint_of("moved/score.py:f") == first
    seen = {first, fingerprint_of("a/score.py:g")}
    for edit in ({"a/far.py": "VALUE = 2"}, {"a/score.py": code.replace("n VALUE", "n VALUE + 0.5")}):
        write(edit)
        seen.add(fingerprint_of("a/score.py:f"))
    assert len(seen) == 4


def test_the_fingerprint_follows_the_settings_that_change_scores(monkeypatch):
    def of(pattern="${PATTERN}${SERVICE_TOKEN}", **settings):
        return fingerprint_of({"use": "regex", "args": {"pattern": pattern}} | settings)

    monkeypatch.setenv("PATTERN", "a")
    monkeypatch.setenv("SERVICE_TOKEN", "first")
    first = of()
    monkeypatch.setenv("SERVICE_TOKEN", "second")
    assert of(name="other", timeout_seconds=1, concurrency=3, isolate=False) == first
    changed = [of("b"), of(weight=2), of(on_error="zero")]
    monkeypatch.setenv("PATTERN", "c")
    assert len({first, of(), *changed}) == 5


def test_callables_differ_by_code_closure_globals_and_state():
    def closing_over(value):
        return lambda completion: value

    def reading(value):
        return eval("lambda completion: helper()", {"helper": eval("lambda: VALUE", {"VALUE": value})})

    class Scaled:
        def __init__(self, factor):
            self.factor, self.lock = factor, threading.Lock()

        def __call__(self, completion):
            return self.factor

    def make():
        pairs = (closing_over, reading, Scaled, lambda v: Scaled(v).__call__, lambda v: functools.partial(max, v))
        cached = [functools.cache(closing_over(value)) for value in (1, 2)]
        return [*(maker(value) for maker in pairs for value in (1, 2)), *cached, lambda c: 1, lambda c: 2]

    first = list(map(fingerprint, make()))
    assert len(set(first)) == len(first)
    assert list(map(fingerprint, make())) == first


def test_a_callables_fingerprint_is_the_same_in_every_process():
    code = (
        "import re, random\nfrom trimtab.recipe.fingerprints import fingerprint\n"
        "WORDS, PATTERN, NOISE = {'a', 'b', 'c', 'd'}, re.compile('x'), random.Random()\n"
        "print(fingerprint(lambda completion: (completion in {'e', 'f', 'g'}, WORDS, PATTERN, NOISE, object())))"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second
