"""The product as it is installed, on the real model."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs_support import lines, summary

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
DEMO = [sys.executable, "-m", "trimtab", "train", "demo", "tuning.dtype=float32"]


@pytest.fixture
def installed(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", "site", ROOT], check=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = subprocess.check_output([sys.executable, "-c", "import trimtab; print(trimtab.__file__)"], env=environment)
    assert where.startswith(bytes(tmp_path))
    return environment


def test_the_wheel_has_every_file_and_trains_the_real_model(installed):
    def files(package):
        return {path.relative_to(package) for path in package.rglob("*.*") if "__pycache__" not in path.parts}

    assert files(Path("site/trimtab")) == files(ROOT / "src/trimtab")
    subprocess.run([*DEMO, "run.steps=1", "eval.limit=4"], env=installed, check=True)
    (step,) = lines("metrics", "runs/demo")
    assert step["grad_norm"] > 0
    assert step["logprob_gap"] < 1e-3


def test_the_demo_learns(installed):
    subprocess.run(DEMO, env=installed, check=True)
    found = summary("runs/demo")
    assert found["eval_after"] >= max(0.7, found["eval_before"] + 0.5)
    assert max(line["logprob_gap"] or 0 for line in lines("metrics", "runs/demo")) < 1e-3
