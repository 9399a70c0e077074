import datetime
from pathlib import Path

import numpy as np
import pytest

import trimtab
from tests.runs_support import checkpoints, lines, on_call, outcome, raising
from trimtab.core.records import Image, Sample, Task
from trimtab.runs.batch_io import read_records, write_records
from trimtab.training.logger import MetricsLogger

STALE = {"algorithm": {"staleness": 1}, "optimizer": {"lr": 0.05}}


def completions(run, step):
    return [line["completion"] for line in lines("samples", run) if line["step"] == step]


def test_a_batch_comes_from_the_weights_of_a_step_before_and_a_checkpoint_holds_it(recipe, monkeypatch):
    trimtab.train(recipe(run={"steps": 3}, **STALE))
    trimtab.train(recipe(run={"steps": 3, "dir": "still"}, optimizer={"lr": 1e-30}))
    assert [completions("run", step) == completions("still", step) for step in (1, 2, 3)] == [True, True, False]
    assert [line["logprob_gap"] > 1e-3 for line in lines("metrics")] == [False, True, True]
    broken = recipe(run={"steps": 3, "dir": "broken"}, **STALE)
    on_call(monkeypatch, MetricsLogger, "show", 1, raising(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        trimtab.train(broken)
    assert checkpoints("broken") == [1]
    trimtab.train(broken)
    assert outcome("broken") == outcome("run")


def test_records_come_back_as_they_were_with_each_array_stored_once():
    pixels, stem = np.arange(6000, dtype=np.float32).reshape(2, -1).T, Path("records")
    image = Image("digest", np.array([1]), {"pixel_values": pixels})
    task = Task("7", [{"content": [b"\0png", "\ud800", None]}], {"day": datetime.date(2026, 1, 2), "tuple": 1.5}, {})
    write_records(stem, [task, *(Sample(np.array([n, 4]), np.array([False, True]), images=(image,)) for n in range(8))])
    back, *samples = read_records(stem)
    assert back == Task("7", task.prompt, {"day": "2026-01-02", "tuple": 1.5}, {})
    assert [sample.ids.tolist() for sample in samples] == [[n, 4] for n in range(8)]
    np.testing.assert_array_equal(samples[7].images[0].inputs["pixel_values"], pixels)
    assert Path("records.safetensors").stat().st_size < 2 * pixels.nbytes


@pytest.mark.parametrize("content", ['{"os.system": {}}', '{"list": 3}', '{"array": "9"}', "{}", "{"])
def test_stored_records_that_are_not_ours_count_as_damage(content):
    write_records(Path("records"), [])
    Path("records.json").write_text(content)
    with pytest.raises((ValueError, KeyError, TypeError)):
        read_records(Path("records"))
