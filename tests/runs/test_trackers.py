import json
import os
import shutil
import struct
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import trimtab
from tests.runs_support import lines, on_call, raising, snapshot, summary
from trimtab.runs.trackers.tensorboard import TensorBoard


@pytest.fixture
def offline_wandb(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


def tensorboard_curve(name):
    """Every event, with nothing purged."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    events = [
        event for path in Path("run/tensorboard").glob("events*") for event in LegacyEventFileLoader(str(path)).Load()
    ]
    return [(event.step, value.simple_value) for event in events for value in event.summary.value if value.tag == name]


def wandb_records(path):
    """The file is a LevelDB log: blocks of 32 KiB, in which a record may come in parts."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, parts = path.read_bytes(), 7, b""
    while place + 7 <= len(content):
        _, size, kind = struct.unpack_from("<IHB", content, place)
        parts, place = parts + content[place + 7 : place + 7 + size], place + 7 + size
        place += room if (room := -place % 32768) < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def wandb_curve(name):
    records = [record for path in Path("run/wandb").glob("*/*.wandb") for record in wandb_records(path)]
    rows = [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item} for r in records]
    return [(row["_step"], row[name]) for row in rows if name in row]


def test_a_resumed_run_has_each_step_once_no_secret_leaves_and_restart_clears_up(recipe, offline_wandb, monkeypatch):
    monkeypatch.setenv("API_KEY", "very-secret-value")

    def leaky(completion, key):
        print(key, file=sys.stderr)
        return {"score": len(completion), key: 1}

    def train(restart=False, **run):
        reward = [{"use": leaky, "isolate": False, "args": {"key": "${API_KEY}"}}]
        settings = {"trackers": ["tensorboard", "wandb"], "save_every": 1} | run
        trimtab.train(recipe(reward=reward, data={"eval": 0.4}, eval={"every": 2}, run=settings), restart=restart)

    train(steps=3)
    first = summary()["tracking_id"]
    shutil.rmtree("run/checkpoints/step-000003")  # As after a kill, the trackers are ahead of the checkpoint.
    train(steps=4)
    for curve in (tensorboard_curve, wandb_curve):
        assert curve("reward") == [(line["step"], pytest.approx(line["reward"])) for line in lines("metrics")]
        assert curve("eval/reward") == [(line["step"], pytest.approx(line["score"])) for line in lines("evals")]
        assert len(curve("reward/leaky/${API_KEY}")) == 4
    assert [path.name for path in Path("run/wandb").glob("*/*.wandb")] == [f"run-trimtab-{first}.wandb"]
    assert not any(
        b"very-secret" in content for content in (snapshot("run/wandb") | snapshot("run/tensorboard")).values()
    )
    Path("run/tensorboard/mine.txt").write_text("mine")
    train(restart=True, steps=1, trackers=[])
    assert [path.name for path in Path("run/tensorboard").iterdir()] == ["mine.txt"]
    assert not Path("run/wandb").exists()
    assert summary()["tracking_id"] != first


def test_a_tracker_that_fails_is_dropped_with_one_warning(recipe, monkeypatch):
    on_call(monkeypatch, TensorBoard, "write", 1, raising(OSError("No space left")))
    assert trimtab.train(recipe(run={"trackers": "tensorboard"})).steps == 2
    assert Path("run/train.log").read_text().count("The tracker tensorboard failed (No space left)") == 1
    assert [step for step, _ in tensorboard_curve("loss")] == [1]


def test_a_missing_package_gives_its_install_command_before_anything_is_written(recipe, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(trimtab.InputError, match="pip install wandb"):
        trimtab.train(recipe(run={"trackers": "wandb"}))
    assert not Path("run").exists()


class WandbServer:
    """Stands in for W&B's server, which keeps the first values that it gets for a step."""

    def __init__(self):
        self.runs = {}

    def init(self, id, **_):
        history = self.runs.setdefault(id, {})
        first = max(history, default=-1) + 1

        def log(values, step):
            if step >= first:
                history.setdefault(step, {}).update(values)

        return SimpleNamespace(step=first, offline=False, url=id, tags=(), log=log, finish=lambda **_: None)


def test_wandb_ends_with_the_values_of_the_records_after_a_kill(recipe, monkeypatch):
    server = WandbServer()
    monkeypatch.setattr(pytest.importorskip("wandb"), "init", server.init)

    def train(steps):
        run = {"trackers": "wandb", "save_every": 1, "steps": steps}
        trimtab.train(recipe(data={"eval": 0.4}, eval={"every": 1}, run=run))
        latest = list(server.runs.values())[-1]
        assert [(step, row["seconds"]) for step, row in latest.items() if step] == [
            (line["step"], line["seconds"]) for line in lines("metrics")
        ]
        assert [row["eval/reward"] for row in latest.values()] == [line["score"] for line in lines("evals")]
        return len(server.runs)

    assert [train(1), train(2)] == [1, 1]
    shutil.rmtree("run/checkpoints/step-000002")  # As after a kill, W&B is ahead of the checkpoint.
    assert [train(2), train(3)] == [2, 2]
