import gc
import json
import re
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from transformers import AutoConfig

import trimtab
from benchmarks.gpu_workloads import QWEN25_1_5B
from tests.runs_support import write_rows
from trimtab.cli import main
from trimtab.hardware.machine import Host
from trimtab.hardware.machine_spec import load_machine
from trimtab.job import disk_cache
from trimtab.job.device_budget import device_budget
from trimtab.models.files import locate_model
from trimtab.models.policy import Policy
from trimtab.models.spec import read_model_spec
from trimtab.planner.trace.queries import SamplerMemory

CONFIGS = Path(__file__).parents[3] / "shared/data/models"
GIB = 2**30


@pytest.fixture
def job():
    """A recipe file for a model of which there is only config.json."""
    AutoConfig.for_model("qwen2", **QWEN25_1_5B).save_pretrained("model")
    write_rows("rows.jsonl", [{"prompt": "word " * (20 + n), "answer": "1"} for n in range(20)])
    Path("job.yaml").write_text("{model: model, data: {train: rows.jsonl, eval: 0.2}, reward: exact}")
    return lambda *overrides: trimtab.Recipe.load("job.yaml", overrides)


def test_a_plan_needs_only_the_config_and_its_parts_add_up(job):
    plan = trimtab.plan(job(), "h100")
    assert (plan.fits, plan.rough, plan.parameters, plan.dtype) == (True, False, 1_543_714_304, "bfloat16")
    assert list(plan.phases) == ["load", "sample", "learn", "optimizer", "evaluate", "save"]
    for phase in plan.phases.values():
        parts = [phase[kind] for kind in ("weights", "gradients", "optimizer", "activations", "cache")]
        assert sum(parts) + sum(phase["overheads"].values()) == phase["peak_bytes"] <= plan.peak_bytes
        assert 1 < phase["weights"] / (2 * plan.parameters) < 1.035  # LoRA, and the sampler's copy of it, add 3%.
    assert plan.phases["sample"]["cache"] == plan.resources["cache_tokens"] * 28 * 2 * 2 * 128 * 2
    assert plan.serving_bytes["16bit"] == pytest.approx(2 * plan.parameters, rel=0.01)
    assert plan.serving_bytes["4bit"] == pytest.approx(1.15e9, rel=0.02)
    assert "estimated" in plan.notes[0]


@pytest.mark.slow
def test_less_memory_gives_a_slower_plan_that_fits(job):
    plans = [trimtab.plan(job(f"resources.memory_limit={gib}GiB"), "h100") for gib in (60, 8, 5)]
    assert all(plan.fits and plan.peak_bytes <= plan.capacity_bytes for plan in plans)
    assert [plan.capacity_bytes for plan in plans] == [60 * GIB, 8 * GIB, 5 * GIB]
    assert plans[0].step_seconds < plans[2].step_seconds
    assert (plans[0].resources["checkpointing"], plans[2].resources["checkpointing"]) == (False, True)
    assert "recomputed" in plans[2].reasons[0]


@pytest.mark.slow
def test_what_the_recipe_pins_stays_pinned_and_a_plan_can_be_pinned_whole(job):
    pins = {"micro_batch_tokens": 777, "checkpointing": True, "offload": ["optimizer"], "parallel_episodes": 5}
    plan = trimtab.plan(job(f"resources={json.dumps(pins)}"), "h100")
    assert plan.resources.items() >= pins.items()
    assert trimtab.plan(job(f"resources={json.dumps(plan.resources)}"), "h100").phases == plan.phases


@pytest.mark.slow
def test_when_nothing_fits_every_suggestion_does(job, capsys):
    overrides = ["tuning.method=full", "resources.memory_limit=7GiB"]
    job()
    with pytest.raises(SystemExit) as stop:
        main(["plan", "job.yaml", *overrides, "--machine", "rtx4090", "--json"])
    plan = json.loads(capsys.readouterr().out)
    assert (stop.value.code, plan["fits"], plan["parameters"]) == (3, False, 1_543_714_304)
    keys = [[override.partition("=")[0] for override in each["overrides"]] for each in plan["suggestions"]]
    assert keys == [["resources.memory_limit"], ["tuning.method"]]
    for suggestion in plan["suggestions"]:
        assert trimtab.plan(job(*overrides, *suggestion["overrides"]), "rtx4090").fits


@pytest.mark.slow
def test_the_longest_completions_that_fit_are_suggested(job):
    overrides = ["sampling.max_new_tokens=16384", "resources.memory_limit=5GiB"]
    plan = trimtab.plan(job(*overrides), "rtx3070")
    (length,) = (int(o[24:]) for each in plan.suggestions for o in each["overrides"] if o.startswith("sampling."))
    assert trimtab.plan(job(*overrides, f"sampling.max_new_tokens={length}"), "rtx3070").fits
    assert not trimtab.plan(job(*overrides, f"sampling.max_new_tokens={2 * length}"), "rtx3070").fits


@pytest.mark.slow
def test_the_emptiest_allowed_gpu_is_taken_and_the_plan_says_so(job):
    machine = load_machine("4xh100")
    free = [20 * GIB, 70 * GIB, 60 * GIB, 3 * GIB]
    machine = replace(
        machine, devices=tuple(replace(d, free_bytes=f) for d, f in zip(machine.devices, free, strict=True))
    )
    plan = trimtab.plan(job(), machine)
    assert (plan.resources["devices"], plan.capacity_bytes) == ([1], 70 * GIB)
    assert "1 GPU of 4" in plan.reasons[0]
    assert trimtab.plan(job("resources.devices=[3, 2]"), machine).resources["devices"] == [2]
    with pytest.raises(trimtab.InputError, match="Valid ids: 0, 1, 2, 3"):
        trimtab.plan(job("resources.devices=4"), machine)


@pytest.mark.slow
def test_a_card_without_bfloat16_gets_float16(job):
    assert trimtab.plan(job("algorithm={rows_per_step: 1, group_size: 2}"), "t4").dtype == "float16"
    with pytest.raises(trimtab.InputError, match="has no bfloat16"):
        trimtab.plan(job("tuning.dtype=bfloat16"), "t4")


@pytest.mark.slow
def test_a_critic_a_teacher_and_four_bits_are_planned(job):
    def weights(*overrides):
        return trimtab.plan(job("algorithm.rows_per_step=1", *overrides), "h100").phases["sample"]["weights"] / 1.5437e9

    alone = weights()
    assert alone == pytest.approx(2, rel=0.04)
    assert alone < weights("algorithm.name=ppo") < alone + 0.07  # The critic shares the frozen base.
    distill = ["algorithm.name=distill", "algorithm.teacher=model"]
    assert weights(*distill) == pytest.approx(alone + 2, rel=0.01)
    assert weights(*distill, "resources.offload=weights") == pytest.approx(alone, rel=0.01)
    assert weights("tuning.method=qlora") == pytest.approx(0.76, rel=0.02)


@pytest.mark.parametrize("thresholds", [(500, 7, 3), (0, 7, 3)])
def test_a_plan_leaves_the_callers_garbage_collector_as_it_was(job, request, thresholds):
    before = gc.get_threshold()
    request.addfinalizer(lambda: gc.set_threshold(*before))
    gc.set_threshold(*thresholds)
    trimtab.plan(job(), "h100")
    with pytest.raises(trimtab.InputError):
        trimtab.plan(job(), "no-such-card")
    assert (gc.get_threshold(), gc.isenabled(), gc.get_freeze_count()) == (thresholds, True, 0)


@pytest.mark.slow
def test_a_plan_for_a_gpu_does_not_compile_the_cpu_kernels(job, monkeypatch, tmp_path):
    AutoConfig.for_model("qwen2", **QWEN25_1_5B, dtype="bfloat16").save_pretrained("model")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    subprocess.run([sys.executable, "-m", "trimtab", "plan", "job.yaml", "--machine", "h100"], check=True)
    assert "kernels" not in [path.name for path in (tmp_path / "cache/trimtab").iterdir()]


def test_a_plan_from_the_cache_is_the_same_and_imports_no_torch(recipe):
    Path("job.json").write_text(json.dumps(recipe(resources={"device": None})))
    plan = json.loads(json.dumps(asdict(trimtab.plan("job.json", "rtx3070"))))
    code = "import sys; sys.modules['torch'] = None; from trimtab.cli import main; main()"
    again = subprocess.check_output([sys.executable, "-c", code, "plan", "job.json", "--machine", "rtx3070", "--json"])
    assert json.loads(again) == plan


@pytest.mark.parametrize("content", ["{}", "[[1]]", "null", '{"cache": "some", "activations": 1}', '{"cache'])
def test_a_cache_file_of_the_wrong_shape_is_computed_again(monkeypatch, tmp_path, content):
    monkeypatch.setattr(disk_cache, "versioned_folder", lambda: tmp_path / "cache")
    disk_cache.disk_cached("key", SamplerMemory, lambda: SamplerMemory(1, 2))
    assert disk_cache.disk_cached("key", SamplerMemory, lambda: SamplerMemory(3, 4)) == SamplerMemory(1, 2)
    (file,) = (tmp_path / "cache").iterdir()
    file.write_text(content)
    assert disk_cache.disk_cached("key", SamplerMemory, lambda: SamplerMemory(3, 4)) == SamplerMemory(3, 4)


@pytest.mark.parametrize("source", ["loading.py", "cpu_kernels/matmul.c", "cpu_kernels/vectors.h"])
def test_a_change_to_any_source_file_leads_to_another_cache_folder(monkeypatch, tmp_path, source):
    folders = []
    for name, content in (("old", "1"), ("same", "1"), ("changed", "2")):
        (tmp_path / name / "cpu_kernels").mkdir(parents=True)
        (tmp_path / name / source).write_text(content)
        monkeypatch.setattr(disk_cache, "_PACKAGE", tmp_path / name)
        folders.append(disk_cache.versioned_folder())
    assert folders[0] == folders[1] != folders[2]


def test_a_plan_is_the_same_after_every_cache_file_was_emptied(recipe, monkeypatch, tmp_path):
    monkeypatch.setattr(disk_cache, "versioned_folder", lambda: tmp_path / "cache")
    plan = trimtab.plan(recipe(), "cpu-16gb")
    for file in (tmp_path / "cache").iterdir():
        file.write_text("{}")
    assert trimtab.plan(recipe(), "cpu-16gb") == plan


def test_an_adapter_is_planned_on_its_base(recipe):
    result = trimtab.train(recipe(tuning={"rank": 4}, run={"steps": 1}))
    plan, direct = (trimtab.plan(recipe(**c)) for c in ({"model": result.model_dir}, {"tuning": {"rank": 4}}))
    assert (plan.parameters, plan.phases["learn"]["gradients"]) == (
        direct.parameters,
        direct.phases["learn"]["gradients"],
    )


def test_an_adapter_that_replicates_layers_is_refused(recipe, tmp_path):
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj"]}
    config |= {"base_model_name_or_path": str(recipe()["model"]), "layer_replication": [[0, 2], [1, 2]]}
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter" / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(trimtab.InputError, match=r"adds layers to its base \(layer_replication\).*Merge it"):
        trimtab.plan(recipe(model=str(tmp_path / "adapter")))


def test_a_model_that_cannot_be_traced_gets_a_larger_plan_marked_rough(tiny, recipe, monkeypatch):
    exact = trimtab.plan(recipe())
    run = Policy._run

    def reading_values(self, *arguments, **options):
        return (states := run(self, *arguments, **options))[:, (states[0] != 0).nonzero()[:, 0]]

    monkeypatch.setattr(Policy, "_run", reading_values)
    changed = recipe(model=tiny(rms_norm_eps=2e-6))  # Not in the cache.
    plan = trimtab.plan(changed)
    assert (plan.rough, plan.fits, plan.peak_bytes % 2**28) == (True, True, 0)
    assert "depends on computed values" in plan.notes[0]
    assert plan.phases["learn"]["activations"] > exact.phases["learn"]["activations"]
    assert trimtab.train(changed).steps == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--machine", "h10"], "Did you mean h100"),
        (["resources.memory_limit=8"], "Give it a unit"),
        (["resources.memory_limit=plenty"], "such as 4GiB"),
        (["resources.offload=optimiser"], "Did you mean optimizer"),
        (["resources.sampling_copy=true", "--machine", "h100"], "needs float32"),
    ],
)
def test_bad_input_is_named(job, capsys, arguments, words):
    job()
    with pytest.raises(SystemExit) as stop:
        main(["plan", "job.yaml", *arguments])
    assert (stop.value.code, words in capsys.readouterr().err) == (2, True)


@pytest.mark.parametrize(("text", "size"), [("4GiB", 2**32), ("1900 MiB", 1900 * 2**20), ("1.5gb", 15 * 10**8)])
def test_a_memory_limit_has_units(job, text, size):
    assert job(f"resources.memory_limit={text}").resources.memory_limit == size


@pytest.mark.slow
def test_the_bars_stand_against_the_capacity(job, capsys):
    job()
    main(["plan", "job.yaml", "resources.memory_limit=8GiB", "--machine", "h100"])
    bars = re.findall(r"^(\w+) +(\S+?)(·*)│ +([\d.]+) GiB$", capsys.readouterr().out, re.MULTILINE)
    assert len(bars) == 6
    for _, used, free, gib in bars:
        assert len(used) / len(used + free) == pytest.approx(float(gib) / 8, abs=0.02)


@pytest.mark.skipif(not CONFIGS.is_dir(), reason="needs the reference configurations")
def test_every_reference_config_has_the_right_parameter_count():
    rows = [
        line.split("|") for line in (CONFIGS / "SOURCES.md").read_text().splitlines() if re.match(r"\| \S+--\w", line)
    ]
    counts = {row[1].strip(): row[6].strip() or row[5].strip() for row in rows}
    counts["openai--gpt-oss-20b"] = "20,914,757,184"  # The published total counts quantization scales.
    assert len(counts) == len(list(CONFIGS.glob("*/config.json")))
    for name, count in counts.items():
        assert f"{read_model_spec(locate_model(str(CONFIGS / name), None, to_plan=True), False).parameters:,}" == count


def test_a_card_is_preferred_to_a_gpu_that_shares_the_hosts_memory(job):
    card = load_machine("rx7900xtx").devices[0]
    built_in = replace(card, index=1, shared_memory=True, memory_bytes=60 * GIB, free_bytes=60 * GIB)
    assert device_budget(trimtab.Machine(devices=(built_in, card)), job().resources, is_here=False).device == card


@pytest.mark.slow
def test_a_host_too_small_to_save_from_is_a_shortfall_that_a_limit_cannot_fix(job):
    machine = replace(load_machine("h100"), host=Host(memory_bytes=4 * GIB, free_bytes=4 * GIB))
    overrides = ["tuning.method=full", "sampling.max_new_tokens=16", "algorithm={rows_per_step: 1, group_size: 2}"]
    plan = trimtab.plan(job(*overrides), machine)
    assert (plan.fits, plan.peak_bytes < plan.capacity_bytes) == (False, True)
    assert [each["overrides"] for each in plan.suggestions] == [["tuning.method=lora"]]


def test_a_long_row_late_in_the_file_is_planned_for_when_a_longer_one_is_dropped(recipe):
    rows = [{"prompt": "x" * length} for length in [1] * 2001 + [150, 900]]
    plan = trimtab.plan(recipe(data={"train": rows, "max_prompt_tokens": 200}))
    assert 150 < plan.resources["cache_tokens"] / 2 < 230
