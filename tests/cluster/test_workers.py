"""Whole runs on real Ray workers and real collectives, compared with the same runs in one process."""

import os
import signal
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from safetensors.numpy import load_file

import trimtab
from tests.runs_support import checkpoints, lines, on_call, outcome, raising, summary, write_rows
from trimtab import Env, Reply, TrimtabError
from trimtab.cli import main
from trimtab.training.logger import MetricsLogger

ray = pytest.importorskip("ray")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]

TWO = {"workers": 2, "sharding": False}
SHARDED = {"workers": 2, "sharding": True}
SPLIT = {"workers": 1, "sampler_devices": 1}
SCORED = {"data": {"eval": 0.4}, "run": {"steps": 3, "save_every": 1}}
GENTLE = {"optimizer": {"lr": 1e-3}}
"""Adam magnifies the rounding of small gradients, and at a high rate that flips a draw now and then."""


@pytest.fixture(scope="module")
def actors():
    """One Ray, whose workers serve run after run, since each takes seconds to import torch."""
    from trimtab.cluster.actor import WorkerActor
    from trimtab.cluster.connection import start_local_ray
    from trimtab.cluster.rpc import WorkerHandle, call_all
    from trimtab.cluster.worker import ClusterWorker

    def small_buckets(_):
        from trimtab.parallel import mesh

        mesh.BUCKET_BYTES = 2**14

    class ActorPool(list):
        def fresh(self, count):
            while len(self) < count:
                self.append(WorkerHandle(ray.remote(num_cpus=0)(WorkerActor).remote(), "here", "127.0.0.1"))
                self[-1].actor.call.remote(cloudpickle.dumps(small_buckets))
            return [replace(worker, usable=True, seen_logs=set()) for worker in self[:count]]

        def run_on(self, number, call):
            return call_all(self.fresh(number + 1)[number:], call)[0]

        @contextmanager
        def start_actors(self, count, bundle, wait_seconds):
            workers = self.fresh(count)
            try:
                yield workers
            finally:
                leaving = [
                    m.actor.call.remote(cloudpickle.dumps(ClusterWorker.shutdown)) for m in workers if not m.usable
                ]
                for reference in leaving:
                    with suppress(ray.exceptions.RayError):
                        ray.get(reference, timeout=60)
                self[:count] = [kept for kept, worker in zip(self, workers, strict=False) if not worker.failure]

    with start_local_ray(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("trimtab.cluster.launch.start_actors", (pool := ActorPool()).start_actors)
        yield pool


FAILING_LOSS = """
from pathlib import Path

import torch.distributed as dist
from slope import SLOPE


def loss(logprobs, old_logprobs, advantages):
    is_later_update = not logprobs.equal(old_logprobs)
    if is_later_update and dist.is_initialized() and dist.get_rank() == 1 and Path({flag!r}).exists():
        raise ValueError("not today")
    return -SLOPE * logprobs * (advantages + 0.1), {{"one": logprobs * 0 + 1}}
"""


def test_a_loss_that_raises_on_one_rank_in_a_later_update_leaves_the_last_step_saved(actors, recipe, monkeypatch):
    def write_code():
        Path("mine.py").write_text(FAILING_LOSS.format(flag=str(Path("fail").absolute())))
        Path("slope.py").write_text("SLOPE = 2")

    def remove_code():
        """The workers must not need the driver's files."""
        Path("mine.py").unlink()
        Path("slope.py").unlink()

    def train(run):
        algorithm = {"loss": "mine.py:loss", "passes": 2}
        trimtab.train(recipe(algorithm=algorithm, resources=SHARDED, run={"dir": run, "steps": 3}))

    write_code()
    with monkeypatch.context() as patched, pytest.raises(TrimtabError) as raised:
        on_call(patched, MetricsLogger, "replay", 1, remove_code)
        on_call(patched, MetricsLogger, "show", 2, Path("fail").touch)
        train("run")
    assert 'mine.py", line 11, in loss\n    raise ValueError("not today")' in str(raised.value)
    assert checkpoints() == [2]
    Path("fail").unlink()
    write_code()
    train("run")
    train("unbroken")
    assert outcome("run") == outcome("unbroken")
    assert [line["loss/one"] for line in lines("metrics")] == [1, 1, 1]


def test_a_closure_is_sent_to_the_workers_and_one_that_cannot_be_is_refused(actors, recipe):
    scale, lock = 3.0, threading.Lock()
    algorithm = {"loss": lambda logprobs, advantages: -scale * logprobs * advantages}
    algorithm["advantage"] = lambda rewards: lock and rewards - rewards.min()  # It stays on the driver.
    trimtab.train(recipe(algorithm=algorithm, resources=TWO, run={"steps": 1}))
    trimtab.train(recipe(algorithm=algorithm, run={"steps": 1, "dir": "alone"}))
    assert lines("metrics")[0]["grad_norm"] == pytest.approx(lines("metrics", "alone")[0]["grad_norm"], rel=1e-4)
    with pytest.raises(TrimtabError, match=r"algorithm\.loss: .* cannot be sent to the workers"):
        trimtab.train(recipe(algorithm={"loss": lambda logprobs: lock and logprobs}, resources=TWO, run={"dir": "no"}))
    assert not Path("no/recipe.yaml").exists()


def weights_of(run):
    return {n: t for path in Path(run, "model").glob("*.safetensors") for n, t in load_file(path).items()}


def assert_alike(run, other):
    """The very same samples, and numbers that agree to rounding."""
    for actual, expected in zip(lines("samples", run), lines("samples", other), strict=True):
        assert actual | {"advantage": 0} == expected | {"advantage": 0}
    for actual, expected in zip(lines("metrics", run), lines("metrics", other), strict=True):
        assert actual["grad_norm"] > 0
        for name in filter(expected.get, ("loss", "grad_norm", "value_loss", "kl", "entropy")):
            assert actual[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-5), name
    actual, expected = weights_of(run), weights_of(other)
    assert actual.keys() == expected.keys()
    # Adam turns the rounding of a gradient that is next to nothing into a whole step, here and there.
    assert np.mean(np.concatenate([np.abs(actual[name] - expected[name]).ravel() for name in actual]) < 1e-5) > 0.99
    assert (summary(run)["eval_after"] or 0) == pytest.approx(summary(other)["eval_after"] or 0, rel=1e-4)


def assert_matches_one_process(recipe, resources, **changes):
    run = changes.pop("run", {})
    trimtab.train(recipe(run=run | {"dir": "alone"}, **changes))
    trimtab.train(recipe(run=run, resources=resources, **changes))
    assert len(summary()["worker_peak_bytes"]) == resources["workers"] + resources.get("sampler_devices", 0)
    assert_alike("run", "alone")


@pytest.mark.parametrize(
    ("resources", "tuning"),
    [
        (SHARDED | {"offload": True}, "lora"),
        (TWO | {"sequence_parallel": 2}, "lora"),
        (TWO | {"tensor_parallel": 2}, "full"),
        (SHARDED | {"sampler_devices": 1}, "full"),
        ({"workers": 1, "sampler_devices": 2}, "lora"),
    ],
    ids=str,
)
def test_each_layout_draws_the_samples_of_one_process_and_learns_the_same(actors, recipe, resources, tuning):
    algorithm = {"rows_per_step": 3, "kl_coef": 0.05}
    assert_matches_one_process(recipe, resources, tuning={"method": tuning}, algorithm=algorithm, **SCORED, **GENTLE)
    assert all(line["logprob_gap"] < 1e-4 for line in lines("metrics"))


@pytest.mark.parametrize(("name", "resources"), [("ppo", TWO), ("ppo", SHARDED), ("distill", SHARDED)], ids=str)
def test_a_critic_and_a_teacher_work_on_ray(actors, recipe, tiny, name, resources):
    teacher = {"teacher": str(tiny(seed=1))} if name == "distill" else {}
    assert_matches_one_process(recipe, resources, algorithm={"name": name} | teacher, **GENTLE)


def test_an_agent_with_its_own_loop_works_on_ray(actors, recipe, tiny):
    env = {"agent": f"{Path(__file__).parents[1]}/agent/clients/with_openai.py:agent", "max_tokens": 900}
    sections = {
        "data": {"train": [{"question": word, "num_threads": 1} for word in ("One", "Two")]},
        "algorithm": {"group_size": 2},
    }
    assert_matches_one_process(
        recipe, TWO, model=str(tiny(max_position_embeddings=1024)), env=env, **sections, **GENTLE
    )
    assert all(line["logprob_gap"] < 1e-4 and line["turns"] == 8 for line in lines("metrics"))


@pytest.mark.parametrize(
    ("name", "is_scored", "layout"), [("sft", True, SHARDED), ("dpo", False, SHARDED), ("dpo", True, SPLIT)], ids=str
)
def test_sft_and_dpo_work_on_ray(actors, tiny, name, is_scored, layout):
    keys = ["completion"] if name == "sft" else ["chosen", "rejected"]
    rows = [{"prompt": f"Row {n}"} | {key: key[: n % 5 + 1] * 2 for key in keys} for n in range(10)]

    def recipe(run, resources=None):
        return {
            "model": str(tiny()),
            "data": {"train": write_rows("rows.jsonl", rows), "eval": 0.2},
            "algorithm": {"name": name, "rows_per_step": 3},
            "reward": [{"use": lambda completion: sum(map(ord, completion)), "isolate": False}] if is_scored else None,
            "optimizer": {"lr": 0.01},
            "run": {"dir": "run", "steps": 2} | run,
            "resources": {"device": "cpu"} | (resources or {}),
        }

    assert_matches_one_process(recipe, layout)
    assert summary()["eval_after"] != summary()["eval_before"]


def test_an_environment_takes_its_turns_on_ray(actors, recipe):
    class Letters(Env):
        turns = 0

        async def reset(self, row):
            return f"Go {row['answer']}"

        async def step(self, message):
            self.turns += 1
            return Reply("More", sum("a" <= c <= "z" for c in message["content"]) / 8, done=self.turns == 3)

    assert_matches_one_process(recipe, TWO, reward=None, env={"use": Letters, "max_tokens": 150})
    assert all(line["turns"] == 3 for line in lines("metrics"))


def test_sampling_while_learning_gives_the_run_of_one_process_and_resumes_exactly(actors, recipe, monkeypatch):
    stale = {"algorithm": {"staleness": 1, "kl_coef": 0.05}, "data": {"eval": 0.4}, "eval": {"every": 2}}
    assert_matches_one_process(recipe, SPLIT, run={"steps": 4}, **stale)
    broken = recipe(resources=SPLIT, run={"steps": 4, "dir": "broken"}, **stale)
    on_call(monkeypatch, MetricsLogger, "show", 2, raising(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        trimtab.train(broken)
    assert checkpoints("broken") == [2]
    trimtab.train(broken)
    assert outcome("broken") == outcome("run")


def test_a_reward_that_breaks_while_the_learners_work_loses_no_step(actors, recipe):
    calls = []

    def breaking(completion):
        calls.append(None)
        return len(completion) / (len(calls) <= 16)

    with pytest.raises(TrimtabError, match="ZeroDivisionError"):
        reward = [{"use": breaking, "isolate": False, "on_error": "stop"}]
        trimtab.train(recipe(resources=SPLIT, reward=reward, algorithm={"staleness": 1}, run={"steps": 4}))
    assert checkpoints() == [2]


def test_shards_of_two_workers_are_scored_and_resumed_by_any_layout(actors, recipe, capsys):
    full = {"tuning": {"method": "full"}, "data": {"eval": 0.4}, "eval": {"every": 1}} | GENTLE
    trimtab.train(recipe(run={"dir": "alone", "steps": 3}, **full))
    trimtab.train(recipe(resources=SHARDED, run={"save_every": 1}, **full))
    capsys.readouterr()
    for layout in ([], ["resources.workers=2", "resources.sharding=true"]):
        main(["eval", "run", "--step", "1", *layout])
        assert f"at step 1: {lines('evals')[1]['score']:.3f}" in capsys.readouterr().out
    trimtab.train(recipe(run={"steps": 3}, **full))
    assert_alike("run", "alone")


def fail_in_update(number, action):
    """Return a call that makes a worker fail once, between the forward and the backward pass."""

    def install(_):
        from trimtab.learner.distributed import DistributedLearner

        def loss_inputs(learner, *arguments):
            if learner.updates == number - 1:
                del DistributedLearner._loss_inputs
                action()
            return super(DistributedLearner, learner)._loss_inputs(*arguments)

        DistributedLearner._loss_inputs = loss_inputs

    return install


def test_a_workers_exception_reaches_the_user_with_its_traceback(actors, recipe):
    def divide_by_zero():
        return 1 / 0

    actors.run_on(1, fail_in_update(1, divide_by_zero))
    with pytest.raises(TrimtabError, match=r"(?s)worker 1 failed.\nTraceback.*in divide_by_zero.*ZeroDivisionError"):
        trimtab.train(recipe(resources=SHARDED))
    assert summary()["status"] == "failed"


def test_a_workers_full_disk_leaves_the_checkpoint_before_whole(actors, recipe):
    def install(_):
        from trimtab.learner.checkpoint import LearnerCheckpoint

        def write(files, folder, *arguments):
            if "000002" in folder.name:
                LearnerCheckpoint.write = original
                raise OSError(28, "No space left on device")
            original(files, folder, *arguments)

        original, LearnerCheckpoint.write = LearnerCheckpoint.write, write

    actors.run_on(1, install)
    with pytest.raises(TrimtabError, match=r"Step 2 could not be saved.*No space left on device, in worker 1"):
        trimtab.train(recipe(resources=SHARDED, run={"save_every": 1, "keep": 1}))
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000001"]


def test_a_worker_killed_in_mid_step_costs_no_record(actors, recipe):
    run = {"steps": 5, "save_every": 2}
    trimtab.train(recipe(resources=SHARDED, run=run | {"dir": "unbroken"}, data={"eval": 0.4}))
    actors.run_on(1, fail_in_update(4, lambda: os.kill(os.getpid(), signal.SIGKILL)))
    trimtab.train(recipe(resources=SHARDED, run=run, data={"eval": 0.4}))
    assert "Restarting from step 3 (1 of 3): worker 1 has died." in Path("run/train.log").read_text()
    assert outcome("run") == outcome("unbroken")
