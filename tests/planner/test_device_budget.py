"""What a plan says about the device that it is for."""

import sys
from types import SimpleNamespace

import pytest

import trimtab
from trimtab.hardware.machine import Host, Machine
from trimtab.hardware.machine_spec import load_machine
from trimtab.job.defaults import fill_defaults
from trimtab.job.device_budget import device_budget
from trimtab.models.files import locate_model
from trimtab.recipe.resources import ResourcesConfig
from trimtab.training.resolve import available_budget, locate_other_models

GIB = 2**30


def host(system="Linux", instructions=("avx2",), threads=8):
    return Host(system=system, instructions=instructions, threads=threads, physical_cores=16, memory_bytes=GIB)


@pytest.mark.parametrize(
    ("variables", "imported", "expected"),
    [
        ({}, None, 8),
        ({}, 16, 8),
        ({}, 3, 3),
        ({"OMP_NUM_THREADS": "1"}, None, 1),
        ({"OMP_NUM_THREADS": "4,2"}, None, 4),
        ({"OMP_NUM_THREADS": "4", "MKL_NUM_THREADS": "2"}, None, 2),
        ({"OMP_NUM_THREADS": "12"}, 12, 12),
        ({"OMP_NUM_THREADS": "99"}, None, 16),
        ({"OMP_NUM_THREADS": "1"}, 5, 5),
        ({"OMP_NUM_THREADS": "many"}, 16, 8),
    ],
)
def test_the_cpu_is_named_with_the_threads_that_torch_will_use(monkeypatch, variables, imported, expected):
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.setenv(name, variables.get(name, ""))
    monkeypatch.setitem(sys.modules, "torch", imported and SimpleNamespace(get_num_threads=lambda: imported))
    budget = available_budget(ResourcesConfig(), Machine(host=host()))
    assert budget.name.removesuffix("s") == f"CPU, {expected} thread"
    assert budget.using(3).name == f"CPU, {3 * min(2, expected)} threads"


@pytest.mark.parametrize(
    ("machine", "kind"),
    [
        (Machine(host=host()), None),
        (Machine(host=host("Windows")), "CPU"),
        (Machine(host=host(instructions=("neon",))), "CPU"),
        (load_machine("h100"), None),
        (load_machine("a100"), "NVIDIA"),
        (load_machine("mi300x"), "AMD"),
        (load_machine("arc-a770"), "Intel"),
        (load_machine("m4"), "Apple"),
    ],
)
def test_only_predictions_for_linux_on_x86_and_for_an_h100_were_checked(machine, kind):
    found = device_budget(machine, ResourcesConfig(), is_here=False).unchecked_kind
    assert found is None if kind is None else kind in found


def test_a_plan_for_an_unchecked_device_says_so_once(recipe):
    notes = trimtab.plan(trimtab.Recipe(**recipe() | {"resources": {}}), "t4").notes
    assert [note for note in notes if "checked" in note] == [
        "No prediction of memory or speed has yet been checked against a run on an NVIDIA GPU other than a single H100."
    ]


def dtype_on(machine, recipe, earlier=None):
    recipe = trimtab.Recipe(**recipe | {"resources": {}})
    budget = device_budget(load_machine(machine), recipe.resources, is_here=False)
    others = locate_other_models(recipe.algorithm, {}).values()
    return fill_defaults(recipe, locate_model(recipe.model, None), budget, others, earlier).tuning.dtype


@pytest.mark.parametrize(
    ("machine", "family", "earlier", "expected"),
    [
        ("t4", "llama", None, "float16"),
        ("t4", "gemma2", None, "float32"),
        ("v100", "gemma3", None, "float32"),
        ("t4", "gemma2", "float16", "float16"),
        ("rtx3070", "gemma2", None, "bfloat16"),
        ("m1-max", "llama", None, "float32"),
        ("m4", "llama", None, "bfloat16"),
        ("m4", "llama", "float32", "float32"),
    ],
)
def test_auto_suits_the_device_and_the_model_and_a_resumed_run(recipe, tiny, machine, family, earlier, expected):
    assert dtype_on(machine, recipe(model=str(tiny(family))), earlier) == expected


def test_auto_suits_a_teacher_too_and_a_named_dtype_stands(recipe, tiny):
    gemma = str(tiny("gemma2"))
    assert dtype_on("t4", recipe(algorithm={"name": "distill", "teacher": gemma})) == "float32"
    assert dtype_on("t4", recipe(model=gemma, tuning={"dtype": "float16"})) == "float16"
