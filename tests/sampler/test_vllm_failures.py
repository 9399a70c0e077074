import asyncio
import tempfile
from contextlib import closing
from importlib.metadata import PackageNotFoundError

import psutil
import pytest

import trimtab
from tests.sampler import fake_vllm
from trimtab.core.errors import InputError, TrimtabError
from trimtab.recipe.schema import TuningConfig
from trimtab.sampler.vllm import checks
from trimtab.sampler.vllm.client import VllmClient
from trimtab.training.resolve import job_to_plan

LORA = {"rank": 16, "dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("tuning", "adapter", "backend", "cause"),
    [
        ({"method": "qlora"}, None, "cuda", "tuning.method"),
        ({"dtype": "float32"}, None, "cuda", "tuning.dtype"),
        ({"train_modules": ["norm"]}, None, "cuda", "tuning.train_modules"),
        ({"rank": 513}, None, "cuda", "tuning.rank"),
        ({"targets": ["q_proj", "lm_head"]}, None, "cuda", "adapter on lm_head"),
        ({}, {"use_dora": True}, "cuda", "DoRA"),
        ({}, {"rank_pattern": {"q_proj": 600}}, "cuda", "tuning.rank"),
        ({"expert_rank": 2}, None, "cuda", "tuning.expert_rank"),
        ({}, {"target_parameters": ["experts.down_proj"]}, "cuda", "routed experts"),
        ({}, None, "rocm", "not on rocm"),
    ],
)
def test_what_vllm_would_sample_wrongly_is_refused(tuning, adapter, backend, cause):
    checks.check_tuning(TuningConfig(**LORA), None, "cuda")
    with pytest.raises(InputError, match=f"{cause}.*sampling.engine to builtin"):
        checks.check_tuning(TuningConfig(**LORA | tuning), adapter, backend)


def test_the_default_adapter_leaves_out_the_experts_that_vllm_is_not_sent(recipe, tiny):
    settings = recipe(model=str(tiny("qwen3_moe")), sampling={"engine": "vllm"})
    job = job_to_plan(trimtab.Recipe(**settings), None)
    assert job.recipe.tuning.expert_rank == 0
    job.check_sampler()


@pytest.mark.parametrize(
    ("version", "changes", "cause"),
    [
        (None, {}, "needs vllm. Install it: pip install"),
        ("0.3.5", {}, "0.3.5 is installed"),
        (f"{checks.RELEASE}.1", {}, "built for GPUs, and this run is on the CPU"),
        (f"{checks.RELEASE}.1+cpu", {"tuning": {"train_modules": ["norm"]}}, "tuning.train_modules"),
    ],
)
def test_a_run_is_refused_before_its_weights_load(recipe, monkeypatch, version, changes, cause):
    def installed(name):
        if version is None:
            raise PackageNotFoundError(name)
        return version

    monkeypatch.setattr(checks, "version", installed)
    monkeypatch.setattr("trimtab.models.loading._load_base", None)
    with pytest.raises(InputError, match=cause):
        trimtab.train(trimtab.Recipe(**recipe(sampling={"engine": "vllm"}, **changes)))


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a vLLM whose engine has the given body. Afterwards, neither a process nor a file may be left."""
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    before = set(psutil.Process().children(recursive=True))

    def started(body):
        lines = [f"from {fake_vllm.__name__} import *", "provide_modules()", "class LLMEngine(LLMEngine):"]
        fake_vllm.install(tmp_path, "\n".join([*lines, *(f"    {line}" for line in body)]))
        monkeypatch.syspath_prepend(tmp_path)
        return VllmClient({"tensor_parallel_size": 1}, ())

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


def test_every_request_fails_when_vllm_is_killed(start):
    body = ["def __init__(self, arguments): import os; self.step = lambda: os.kill(os.getpid(), 9)"]

    async def ask(engine):
        return await asyncio.gather(*(anext(engine.stream([1], {})) for _ in range(3)), return_exceptions=True)

    with closing(start([*body, "def add_request(self, *_, **__): pass"])) as engine:
        assert all("vLLM has stopped" in str(error) for error in asyncio.run(asyncio.wait_for(ask(engine), 60)))
        with pytest.raises(TrimtabError, match="vLLM has stopped"):
            engine.call("sleep", 1)
