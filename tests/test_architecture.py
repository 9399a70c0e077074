"""What is known about a model family or an algorithm stands in its entry, and other code asks the entry."""

import ast
import re
from pathlib import Path

import pytest

import trimtab
from benchmarks.random_models import FAST, VISION
from trimtab.models.families import FAMILIES, OVERFLOWING_NAMES, Capabilities, family_of

SOURCE = Path(trimtab.__file__).parent
MODEL_TYPE = re.compile(r"model_type")
ALGORITHM_NAME = re.compile(r"(algorithm|spec)\w*('\]|'\))?\.(kind|name)")


def is_literal(node):
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return any(map(is_literal, node.elts))
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def compared_with_literals(node):
    """The expressions that this node compares with a string literal."""
    match node:
        case ast.Compare(left=left, comparators=others) if any(map(is_literal, (left, *others))):
            return [left, *others]
        case ast.Call(func=ast.Attribute(attr="startswith" | "endswith", value=value), args=[text]) if is_literal(text):
            return [value]
        case ast.Match(subject=subject, cases=cases):
            parts = [part for case in cases for part in ast.walk(case.pattern)]
            return [subject] if any(map(is_literal, parts)) else []
    return []


def assignments(node):
    """The pairs of a target and its value that this node assigns."""
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            return list(zip(targets, values, strict=False))
        case ast.Assign(targets=[target], value=value) | ast.NamedExpr(target=target, value=value):
            return [(target, value)]
        case ast.AnnAssign(target=target, value=value) if value:
            return [(target, value)]
    return []


def reads(node, pattern):
    """Whether the expression is the value that `pattern` finds, and not something that was looked up with it."""
    match node:
        case ast.NamedExpr(value=value) | ast.Call(func=ast.Name(id="str"), args=[value]):
            return reads(value, pattern)
        case ast.Call(func=ast.Attribute(attr="lower", value=value)):
            return reads(value, pattern)
        case ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(value=name), *_]):
            text = f"{ast.unparse(owner)}.{name}"
        case ast.Call(func=ast.Attribute(attr="get", value=owner), args=[ast.Constant(value=name), *_]):
            text = f"{ast.unparse(owner)}.{name}"
        case ast.Subscript(value=owner, slice=ast.Constant(value=name)):
            text = f"{ast.unparse(owner)}.{name}"
        case ast.Name() | ast.Attribute():
            text = ast.unparse(node)
        case _:
            return False
    return any(found.end() == len(text) for found in pattern.finditer(text))


def comparisons(source, pattern):
    """The lines that compare what `pattern` finds with a string literal, directly or through a variable."""
    lines = set()
    for statement in ast.parse(source).body:
        nodes = list(ast.walk(statement))
        aliases = {
            ast.unparse(target) for node in nodes for target, value in assignments(node) if reads(value, pattern)
        }
        for node in nodes:
            if any(reads(part, pattern) or ast.unparse(part) in aliases for part in compared_with_literals(node)):
                lines.add(node.lineno)
    return sorted(lines)


def comparisons_in_source(pattern, exempt):
    files = {path.relative_to(SOURCE).as_posix(): path.read_text(encoding="utf-8") for path in SOURCE.rglob("*.py")}
    assert all(any(name.startswith(prefix) for name in files) for prefix in exempt)
    return [
        f"{name}:{line}"
        for name, source in files.items()
        if not name.startswith(exempt) and re.search("model_type|algorithm|spec", source)
        for line in comparisons(source, pattern)
    ]


def test_only_the_family_entries_compare_a_model_type_with_a_string():
    found = comparisons_in_source(MODEL_TYPE, exempt=("models/families.py", "export/trainers/wrappers/"))
    assert not found, "Add a field to ModelFamily, and read it with family_of."


def test_only_the_algorithm_entries_compare_an_algorithms_name_with_a_string():
    exempt = "recipe/algorithm_specs.py", "export/trainers/wrappers/", "runs/formats.py"
    assert not comparisons_in_source(ALGORITHM_NAME, exempt), "Add a field to AlgorithmSpec, and read that."


@pytest.mark.parametrize(
    ("pattern", "code", "is_found"),
    [
        (MODEL_TYPE, "config.model_type == 'gpt2'", True),
        (MODEL_TYPE, "'gemma' in str(config.get('model_type'))", True),
        (MODEL_TYPE, "config['model_type'] not in ('llama', 'qwen2')", True),
        (MODEL_TYPE, "getattr(config, 'model_type', '').lower().startswith('gemma')", True),
        (MODEL_TYPE, "rope, kind = 1, config.model_type; kind != 'qwen2'", True),
        (MODEL_TYPE, "match model_type:\n  case 'llama' | 'qwen2': pass", True),
        (MODEL_TYPE, "config.model_type in TABLE", False),
        (MODEL_TYPE, "'model_type' in config", False),
        (MODEL_TYPE, "family_of(config.model_type).norm_class == 'LlamaRMSNorm'", False),
        (ALGORITHM_NAME, "recipe.algorithm.name == 'ppo'", True),
        (ALGORITHM_NAME, "kind = self._algorithm.spec.kind; kind in {'sft', 'dpo'}", True),
        (ALGORITHM_NAME, "recipe['algorithm']['name'] != 'grpo'", True),
        (ALGORITHM_NAME, "recipe.optimizer.name == 'adamw_8bit'", False),
    ],
)
def test_the_search_tells_a_comparison_from_a_lookup(pattern, code, is_found):
    source = "def f():\n " + code
    assert comparisons(source, pattern) == ([2] if is_found else [])


def test_every_family_on_the_fast_path_has_a_tiny_model_to_compare_with_the_stock_forward():
    assert {name for name, family in FAMILIES.items() if family.capabilities != Capabilities()} == set(FAST)


def test_every_family_that_takes_images_has_a_tiny_processor():
    assert {name for name, family in FAMILIES.items() if family.images} == set(VISION)


def test_a_family_that_is_not_listed_has_no_capabilities():
    assert family_of("mamba").capabilities == Capabilities()


def test_a_family_that_overflows_float16_is_known_whether_or_not_it_is_listed():
    listed = [model_type for model_type in FAMILIES if any(name in model_type for name in OVERFLOWING_NAMES)]
    assert all(family_of(model_type).overflows_float16 for model_type in (*listed, "recurrent_gemma", "glm4_moe"))
    assert not any(family_of(model_type).overflows_float16 for model_type in ("llama", "mamba"))
