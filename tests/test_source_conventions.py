"""The conventions of CONTRIBUTING.md that a program can check."""

import ast
from collections import Counter
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import trimtab

SOURCE = Path(trimtab.__file__).parent
DEFINITIONS = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef


@cache
def modules():
    """By name. The wrappers are scripts that are copied into exports, and other trainers dictate their names."""
    paths = (path for path in SOURCE.rglob("*.py") if "wrappers" not in path.parts)
    names = ((".".join(path.relative_to(SOURCE.parent).with_suffix("").parts), path) for path in paths)
    return {name.removesuffix(".__init__"): ast.parse(path.read_bytes()) for name, path in names}


def public_definitions():
    nodes = (node for module in modules().values() for node in module.body)
    return [node for node in nodes if isinstance(node, DEFINITIONS) and not node.name.startswith("_")]


def imported_by(node):
    """The modules that are imported at run time, inside functions too."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            submodule = f"{node.module}.{alias.name}"
            yield submodule if submodule in modules() else node.module
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported_by(child)


def test_no_public_name_is_defined_twice():
    counts = Counter(node.name for node in public_definitions())
    assert [name for name, count in counts.items() if count > 1 and name != "main"] == []


def test_every_public_class_has_a_docstring():
    classes = [node for node in public_definitions() if isinstance(node, ast.ClassDef)]
    assert [node.name for node in classes if not ast.get_docstring(node)] == []


def test_the_source_does_not_use_unittest():
    assert [name for name, module in modules().items() if any("unittest" in each for each in imported_by(module))] == []


def test_no_modules_import_each_other():
    graph = {name: set(imported_by(module)) & set(modules()) for name, module in modules().items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(modules())  # A cycle raises CycleError.
