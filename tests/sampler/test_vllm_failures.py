import asyncio
import tempfile
from contextlib import closing
from importlib.metadata import PackageNotFoundError
from unittest.mock import Mock

import psutil
import pytest
import torch
from transformers.core_model_loading import Chunk, WeightConverter

import trimtab
from tests.model_support import make_policy
from tests.sampler import fake_vllm
from trimtab.core.errors import InputError, TrimtabError
from trimtab.models.files import locate_model
from trimtab.recipe.schema import TuningConfig
from trimtab.sampler.vllm import bucket_buffer, checks, weight_sync
from trimtab.sampler.vllm.client import VllmClient
from trimtab.sampler.vllm.sampler import VllmSampler
from trimtab.sampler.vllm.weight_sync import AdapterSync, FullSync
from trimtab.training.resolve import job_to_plan

LORA = {"rank": 16, "dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("tuning", "adapter", "backend", "cause"),
    [
        ({"dtype": "float32"}, None, "cuda", "tuning.dtype"),
        ({"dtype": "float32", "method": "qlora"}, None, "cpu", "tuning.dtype"),
        ({"train_modules": ["norm"]}, None, "cuda", "tuning.train_modules"),
        ({"rank": 513}, None, "cuda", "tuning.rank"),
        ({"targets": ["q_proj", "lm_head"]}, None, "cuda", "adapter on lm_head"),
        ({}, {"use_dora": True}, "cuda", "DoRA"),
        ({}, {"rank_pattern": {"q_proj": 600}}, "cuda", "tuning.rank"),
        ({"expert_rank": 513}, None, "cuda", "tuning.expert_rank"),
        ({}, None, "rocm", "not on rocm"),
    ],
)
def test_what_vllm_would_sample_wrongly_is_refused(tuning, adapter, backend, cause):
    checks.check_tuning(TuningConfig(**LORA), {}, None, "cuda")
    with pytest.raises(InputError, match=f"{cause}.*sampling.engine to builtin"):
        checks.check_tuning(TuningConfig(**LORA | tuning), {}, adapter, backend)


@pytest.mark.parametrize(
    ("method", "model", "backend", "cause"),
    [
        ("qlora", {"num_experts": 4}, "cuda", "quantize a mixture"),
        ("lora", {"num_experts": 4}, "cpu", "CPU build"),
        ("qlora", {"text_config": {"hidden_size": 96}}, "cpu", "multiples of 64"),
    ],
)
def test_a_method_is_refused_for_a_model_that_vllm_cannot_run_with_it(method, model, backend, cause):
    tuning = TuningConfig(**LORA, method=method)
    checks.check_tuning(tuning, {}, None, backend)
    with pytest.raises(InputError, match=f"tuning.method.*{cause}"):
        checks.check_tuning(tuning, model, None, backend)


@pytest.mark.slow
def test_vllm_keeps_adapters_for_experts_only_if_they_are_trained_and_needs_both_stacks(tiny):
    def engine_args(**tuning):
        return AdapterSync(make_policy(tiny("qwen3_moe"), **tuning).tuned).engine_args

    assert engine_args(expert_rank=3)["max_expert_lora_rank"] == 3
    assert engine_args(expert_rank=0)["lora_target_modules"] == ["k_proj", "o_proj", "q_proj", "v_proj"]
    for target in ("gate_proj", "down_proj"):
        with pytest.raises(InputError, match="both gate_up_proj and down_proj"):
            engine_args(targets=["q_proj", target])


def test_weights_that_a_checkpoint_joins_wait_for_each_other_and_survive_the_reuse_of_their_memory(tiny, monkeypatch):
    policy, sent = make_policy(tiny(), method="full"), {}
    join = WeightConverter("gate_up_proj.weight", ["gate_proj.weight", "up_proj.weight"], [Chunk(dim=0)])
    monkeypatch.setattr(weight_sync, "get_model_conversion_mapping", lambda *_, **__: [join])
    policy.tuned._weight_conversions = [join]
    buffer = Mock(pack=lambda tensors: sent.update({key: tensor.clone() for key, tensor in tensors.items()}))
    sync, weights = FullSync(policy.tuned, locate_model(str(tiny()), None), buffer), policy.trainable()
    for name, weight in weights.items():
        sync.add({name: (reused := weight.detach().clone())}, Mock())
        reused.zero_()
    sync.finish(Mock())
    halves = [weights[f"model.layers.1.mlp.{name}_proj.weight"] for name in ("gate", "up")]
    assert torch.equal(sent["model.layers.1.mlp.gate_up_proj.weight"], torch.cat(halves))


def test_the_buffer_is_allocated_without_expandable_segments_and_other_options_stay(monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", ours := "max_split_size_mb:512,expandable_segments:True")
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", (settings := []).append)
    with bucket_buffer._without_expandable_segments():
        assert settings == ["max_split_size_mb:512,expandable_segments:False"]
    assert settings[1:] == [ours]


def test_the_default_adapter_leaves_out_the_experts(recipe, tiny):
    settings = recipe(model=str(tiny("qwen3_moe")), sampling={"engine": "vllm"}, resources={"device": "cuda"})
    settings["tuning"] = {"dtype": "bfloat16"}
    job = job_to_plan(trimtab.Recipe(**settings), "h100")
    assert job.recipe.tuning.expert_rank == 0
    job.check_sampler()


@pytest.mark.parametrize(
    ("version", "changes", "cause"),
    [
        (None, {}, "needs vllm. Install it: pip install"),
        ("0.3.5", {}, "0.3.5 is installed"),
        (f"{checks.RELEASE}.1", {}, "built for GPUs, and this run is on the CPU"),
        (f"{checks.RELEASE}.1+cpu", {"tuning": {"train_modules": ["norm"]}}, "tuning.train_modules"),
        (f"{checks.RELEASE}.1+cpu", {"tuning": {"method": "qlora"}}, "bitsandbytes plugin"),
    ],
)
def test_a_run_is_refused_before_its_weights_load(recipe, monkeypatch, version, changes, cause):
    def installed(name):
        if version is None:
            raise PackageNotFoundError(name)
        return version

    monkeypatch.setattr(checks, "version", installed)
    monkeypatch.setattr(checks, "find_spec", lambda name: None)
    monkeypatch.setattr("trimtab.models.loading._load_base", None)
    with pytest.raises(InputError, match=cause):
        trimtab.train(trimtab.Recipe(**recipe(sampling={"engine": "vllm"}, **changes)))


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a vLLM whose engine has the given body. Afterwards, neither a process nor a file may be left."""
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    before = set(psutil.Process().children(recursive=True))

    def started(body, **options):
        lines = [f"from {fake_vllm.__name__} import *", "provide_modules()", "class LLMEngine(LLMEngine):"]
        fake_vllm.install(tmp_path, "\n".join([*lines, *(f"    {line}" for line in body)]))
        monkeypatch.syspath_prepend(tmp_path)
        return VllmClient({"tensor_parallel_size": 1} | options, ())

    yield started
    assert set(psutil.Process().children(recursive=True)) <= before and not any(scratch.iterdir())


@pytest.mark.parametrize(
    ("raised", "kind", "cause"),
    [
        ("ValueError('No such architecture')", TrimtabError, "ValueError: No such architecture"),
        ("type('OutOfMemoryError', (Exception,), {})('2 GiB short')", MemoryError, "2 GiB short"),
    ],
)
def test_a_failure_to_start_reaches_the_user(start, raised, kind, cause):
    with pytest.raises(kind, match=cause):
        start([f"def __init__(self, arguments): raise {raised}"])


def test_the_stand_in_refuses_an_option_that_vllm_lacks(start):
    with pytest.raises(TrimtabError, match="unexpected keyword argument 'max_model_length'"):
        start(["pass"], max_model_length=90)


def test_sleep_does_not_raise_when_vllm_has_just_died_so_that_the_learner_can_save(start):
    sampler = VllmSampler.__new__(VllmSampler)
    sampler._sync, sampler._is_asleep = Mock(sleep_level=1), False
    sampler._client = start(["def sleep(self, level): import os; os.kill(os.getpid(), 15)"])
    with closing(sampler):
        sampler.sleep()
        with pytest.raises(TrimtabError, match="vLLM has stopped"):
            sampler.wake()


def test_every_request_fails_when_vllm_is_killed(start):
    body = ["def __init__(self, arguments): import os; self.step = lambda: os.kill(os.getpid(), 9)"]

    async def ask(engine):
        return await asyncio.gather(*(anext(engine.stream([1], {})) for _ in range(3)), return_exceptions=True)

    with closing(start(body)) as engine:
        assert all("vLLM has stopped" in str(error) for error in asyncio.run(asyncio.wait_for(ask(engine), 60)))
        with pytest.raises(TrimtabError, match="vLLM has stopped"):
            engine.call("sleep", 1)
