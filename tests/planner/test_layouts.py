"""How a run is spread over devices."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoConfig

import trimtab
from tests.runs_support import write_rows
from trimtab.cli import main
from trimtab.cluster.resources import ClusterState
from trimtab.core.errors import DoesNotFitError, InputError
from trimtab.core.settings import ParallelDims
from trimtab.hardware.machine import Host, Machine
from trimtab.hardware.machine_spec import load_machine
from trimtab.planner.explain import explain_layout
from trimtab.planner.layout_search import LayoutSearch
from trimtab.planner.plan import make_plan, parse_stored_settings
from trimtab.planner.prediction import Predictor
from trimtab.training.resolve import job_to_plan

GIB = 2**30
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 131072}
FULL_SFT = ("algorithm={name: sft, rows_per_step: 64}", "reward=null", "tuning.method=full")
VLLM = "sampling.engine=vllm"


@pytest.fixture
def large():
    """A recipe for a model of 70B, of which there is only config.json."""
    AutoConfig.for_model("llama", **LLAMA_70B).save_pretrained("model")
    write_rows("rows.jsonl", [{"question": "word " * 100, "answer": "word " * 200}] * 100)
    Path("job.yaml").write_text("{model: model, data: {train: rows.jsonl}, reward: exact}")
    return lambda *overrides: trimtab.Recipe.load("job.yaml", overrides)


def chosen(recipe, machine):
    """By the formula alone, which is quick: the layout, whether it fits, and why it was chosen."""
    predictor = Predictor.of(job_to_plan(recipe, machine)).optimistic()
    settings = (search := LayoutSearch(predictor)).best()
    predictor = predictor.on(settings.dims)
    return predictor.dims, predictor.fits(settings), " ".join(explain_layout(predictor, search))


def with_free(machine, gibs):
    machine = load_machine(machine)
    devices = (replace(gpu, free_bytes=free * GIB) for gpu, free in zip(machine.devices, gibs, strict=True))
    return replace(machine, devices=tuple(devices))


@pytest.mark.slow
def test_a_model_that_no_card_holds_is_sharded_and_a_large_batch_takes_more_cards(large):
    layout, fits, why = chosen(large(*FULL_SFT), "4x8xh100")
    assert (fits, layout.sharding, layout.workers) == (True, True, 32)
    assert "sharded over all 32" in why
    layout, fits, why = chosen(large(*FULL_SFT, "tuning.method=lora", "algorithm.rows_per_step=1"), "4x8xh100")
    assert (fits, layout.is_replicated, 2 <= layout.workers <= 8) == (True, False, True)


@pytest.mark.slow
def test_full_cards_are_passed_over(large):
    machine = with_free("8xh100", [5, 79, 5, 78, 77, 5, 5, 76])
    layout, fits, why = chosen(large(*FULL_SFT, "tuning.method=lora"), machine)
    assert (fits, layout.workers) == (True, 4)
    assert "4 GPUs of 8, numbers 1, 3, 4, 7" in why


@pytest.mark.slow
def test_vllm_splits_a_sampler_that_no_card_holds_and_staleness_sets_it_apart(large):
    assert not chosen(large(), "8xh100")[1]
    # In a step this short, moving the engine's weights to the host and back would cost more than idle devices do.
    layout, fits, why = chosen(large(VLLM), "8xh100")
    assert (fits, layout.sampler_parallel > 1, layout.sampler_devices, "It waits" in why) == (True, True, 4, True)
    layout, fits, why = chosen(large(VLLM, "algorithm.rows_per_step=64"), "8xh100")
    assert (fits, layout.sampler_parallel > 1, layout.sampler_devices, "turns" in why) == (True, True, 0, True)
    layout, fits, why = chosen(large(VLLM, "algorithm={staleness: 1, rows_per_step: 16}"), "8xh100")
    assert (fits, layout.sampler_devices > 0, "next batch" in why) == (True, True, True)


@pytest.mark.slow
def test_nothing_is_offloaded_if_the_same_batches_fit_without_it(large):
    write_rows("rows.jsonl", [{"question": "word " * 45, "answer": "7"}] * 100)
    layout = "resources={workers: 16, sharding: true, tensor_parallel: 1, sequence_parallel: 1, sampler_parallel: 8}"
    recipe = large(VLLM, "algorithm.rows_per_step=64", "sampling.max_new_tokens=1024", layout)
    predictor = Predictor.of(job_to_plan(recipe, "2x8xh100")).optimistic()
    settings = LayoutSearch(predictor).best()
    assert (settings.learner.checkpointing, settings.learner.offload) == (True, ())


@pytest.mark.slow
def test_without_ray_one_gpu_is_taken(large, monkeypatch):
    monkeypatch.setattr("trimtab.training.resolve.detect", lambda: load_machine("8xh100"))
    monkeypatch.setattr("trimtab.job.device_budget.torch_supports", lambda *_: True)
    recipe = large(*FULL_SFT, "tuning.method=lora")
    assert chosen(recipe, None)[0].workers > 1
    monkeypatch.setattr("trimtab.job.device_budget.find_spec", lambda _: None)
    assert chosen(recipe, None)[:2] == (ParallelDims(), False)


@pytest.mark.parametrize(
    ("overrides", "machine", "words"),
    [
        ("workers=16", "8xh100", "16 workers need 16 GPUs, and the run may choose from 8"),
        ("workers=2 sampler_devices=1 devices=[0,1]", "8xh100", "2 workers and 1 sampler device need 3 GPUs"),
        ("workers=6 tensor_parallel=4", "8xh100", "multiple of sequence_parallel × tensor_parallel, which is 4"),
        ("tensor_parallel=3", "8xh100", "3 does not divide the 8 key-value heads"),
        ("sequence_parallel=5", "8xh100", "5 does not divide the 64 attention heads"),
        ("sampler_parallel=2", "8xh100", "needs sampling.engine: vllm"),
        ("sampler_parallel=3 vllm", "8xh100", "does not divide the model's 64 heads"),
        ("sampler_parallel=4 sampler_devices=6 vllm", "8xh100", "does not divide the 6 devices"),
        ("sampler_parallel=8 vllm", "4x4xh100", "over two nodes"),
        ("vllm", "mi300x", "not on rocm"),
    ],
)
def test_a_layout_that_cannot_run_is_refused(large, overrides, machine, words):
    AutoConfig.for_model("llama", **LLAMA_70B | {"num_hidden_layers": 1}).save_pretrained("model")
    overrides = [VLLM if each == "vllm" else f"resources.{each}" for each in overrides.split()]
    with pytest.raises(trimtab.InputError, match=re.escape(words)):
        trimtab.plan(large(*overrides), machine)


def test_on_a_cpu_the_peak_is_that_of_all_the_processes(recipe):
    plan = trimtab.plan(recipe(resources={"workers": 2, "sampler_devices": 1, "sharding": False}), "cpu-16gb")
    each, lines = plan.process_bytes, max(plan.phases.values(), key=lambda phase: phase["peak_bytes"])["overheads"]
    assert plan.peak_bytes == 2 * each["learner"] + each["sampler"] + lines["driver"] + lines["Ray's own processes"]
    assert parse_stored_settings(json.loads(json.dumps(plan.resources))).dims == ParallelDims(2, sampler_devices=1)


def test_a_joined_cluster_is_planned_for_in_place_of_this_machine(recipe, monkeypatch):
    cluster = Machine(host=Host(memory_bytes=7 * GIB, free_bytes=5 * GIB, threads=4), nodes=2)
    state = ClusterState(machine=cluster, gpus=0, cpus=8, has_worker_node=True, has_autoscaler=False)
    monkeypatch.setattr("trimtab.cluster.waiting.inspect_cluster", {"head:6379": state}.__getitem__)

    def job(**resources):
        return job_to_plan(trimtab.Recipe(**recipe(resources={"ray_address": "head:6379"} | resources)), None)

    planned = make_plan(job(workers=4))
    assert (planned.plan.capacity_bytes, planned.threads, planned.uses_ray) == (5 * GIB, 2, True)
    assert 2 < planned.plan.peak_bytes / planned.plan.process_bytes["learner"] < 4.5  # Two, the driver and Ray.
    with pytest.raises(DoesNotFitError, match=r"needs 9 CPUs, and the cluster has 8 now.*--machine"):
        make_plan(job(workers=9))


def test_sharding_with_one_worker_is_said_to_do_nothing(recipe):
    plan = trimtab.plan(recipe(resources={"workers": 1, "sharding": True}))
    assert (plan.resources["sharding"], "nothing to shard" in plan.notes[-1]) == (False, True)


@pytest.mark.slow
def test_a_sampler_too_large_for_one_card_gets_vllm_suggested_and_then_fits(large, capsys):
    plan = make_plan(job_to_plan(large(), "2x8xh100")).plan
    assert (plan.fits, plan.suggestions[0]["overrides"], plan.more_gpus) == (False, [VLLM], None)
    assert "built-in sampler needs all the weights" in plan.notes[0]
    small_nodes = make_plan(job_to_plan(large(VLLM), "2x2xrtx4090"), suggest=False).plan
    assert "More nodes would not help" in small_nodes.notes[0]
    main(["plan", "job.yaml", VLLM, "--machine", "2x8xh100"])
    shown = capsys.readouterr().out
    counts, sizes = (
        " ".join(re.findall(rf"^{label}(.*)", shown, re.MULTILINE)).split() for label in ("GPUs", "GiB each")
    )
    assert ("sampler_parallel=" in shown, "It fits" in shown, counts) == (True, True, [str(2**n) for n in range(11)])
    sizes = list(map(float, sizes))
    assert sizes == sorted(sizes, reverse=True)
    # The learner's weights and the engine's, over all the GPUs. An engine has eight at most.
    weights = 2 * plan.parameters / GIB
    assert (sizes[0], sizes[1]) == pytest.approx((2 * weights, weights), rel=0.08)
    assert weights / 8 < sizes[-1] < weights / 8 + 6


@pytest.mark.slow
def test_the_fewest_gpus_that_would_do_are_named(large):
    recipe = large(*FULL_SFT, "tuning.method=lora", "algorithm.rows_per_step=1", "resources.offload=false")
    count = trimtab.plan(recipe, "rtx4090").more_gpus["gpus"]
    machines = [f"{-(-n // 8)}x{min(n, 8)}xrtx4090" for n in (count // 2, count)]
    assert [make_plan(job_to_plan(recipe, each), suggest=False).plan.fits for each in machines] == [False, True]


@pytest.mark.slow
def test_qlora_fits_a_vllm_engine_on_one_card_which_it_cannot_split(large):
    recipe = large(VLLM, "tuning.method=qlora")
    layout, fits, _ = chosen(recipe, "2xh100")
    assert (fits, layout.sampler_parallel) == (True, 1)
    predictor = Predictor.of(job_to_plan(recipe, "h100")).optimistic()
    assert 1.05 < predictor.sampler.weight_bytes / predictor.stats.weight_bytes < 1.1
    with pytest.raises(InputError, match=r"sampler_parallel.*differently from the learner"):
        chosen(large(VLLM, "tuning.method=qlora", "resources.sampler_parallel=2"), "2xh100")


@pytest.mark.slow
def test_a_weight_sync_to_vllm_is_priced_by_its_route(large):
    def sync(method, machine, sampler_parallel):
        dims = ParallelDims(workers=8, sharding=True, sampler_devices=8, sampler_parallel=sampler_parallel)
        predictor = Predictor.of(job_to_plan(large(VLLM, f"tuning.method={method}"), machine)).optimistic().on(dims)
        size = predictor.stats.trainable * predictor.stats.dtype_bytes
        return size / predictor._roofline.vllm_sync_seconds(predictor.stats), predictor.sampler.transfer_bytes

    (one, buffers), (eight, _) = sync("full", "2x8xh100", 1), sync("full", "2x8xh100", 8)
    through_a_file, no_buffers = sync("lora", "2x8xh100", 8)
    assert one > eight > 5 * through_a_file
    assert (buffers, no_buffers) == (3 * 2 * LLAMA_70B["vocab_size"] * LLAMA_70B["hidden_size"], 0)
