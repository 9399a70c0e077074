"""The first release adapted neither routed experts nor DeltaNet's `out_proj`, and quantized no expert.

Its runs keep those layers. `write_released_mixtures.py` made them.
"""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch

import trimtab
from tests.runs.write_released import fingerprint, results
from trimtab.cli import main
from trimtab.commands.eval import run_eval
from trimtab.core.progress import Progress
from trimtab.export.trained_model import open_trained_model
from trimtab.runs.saved_run import open_run

RELEASE = Path(__file__).with_name("released") / "fb1cf46-mixtures"
EXPECTED = json.loads((RELEASE / "expected.json").read_bytes())
pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", ["lora", "qlora"])]


@pytest.fixture(autouse=True)
def _project(tmp_path, name):
    if name == "qlora":
        pytest.importorskip("bitsandbytes")
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)


def close_to(values):
    return pytest.approx(values, abs=3e-4)


def test_it_resumes_twice_to_the_result_that_its_release_gave(name):
    trimtab.train(trimtab.Recipe.load(f"{name}.yaml", ["run.steps=3"]))
    trimtab.train(trimtab.Recipe.load(f"{name}.yaml"))
    assert results(f"runs/{name}")["metrics"] == [close_to(line) for line in EXPECTED[name]["metrics"]]
    assert "Left out: the routed experts" in Path("runs", name, "train.log").read_text()
    main(["export", f"runs/{name}", "--to", "hf", "--out", "out"])
    assert fingerprint("out") == close_to(EXPECTED[name]["final_logits"])


def test_it_scores_exports_and_chats_as_it_was_trained(name):
    expected = EXPECTED[name]
    score = run_eval(f"runs/{name}", None, screen=logging.NullHandler(), progress=Progress()).score
    assert list(score.values) == close_to(expected["evals"][1])
    main(["export", f"runs/{name}", "--to", "hf", "--out", "out"])
    assert fingerprint("out") == close_to(expected["stored_logits"])
    chatting = open_trained_model(open_run(f"runs/{name}", None)).load("cpu")
    logits = chatting(torch.tensor([[1, 70, 80, 90, 100]])).logits[0, -1, ::34]
    assert logits.tolist() == close_to(expected["stored_logits"])
