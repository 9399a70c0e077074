"""The product as it is installed, on the real model."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs_support import lines, summary

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def test_the_demo_learns_from_an_installed_wheel(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", "site", ROOT], check=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    environment.pop("OMP_NUM_THREADS", None)
    where = subprocess.check_output([sys.executable, "-c", "import trimtab; print(trimtab.__file__)"], env=environment)
    assert where.startswith(bytes(tmp_path))
    subprocess.run(
        [sys.executable, "-m", "trimtab", "train", "demo", "tuning.dtype=float32"], env=environment, check=True
    )
    found = summary("runs/demo")
    assert found["eval_after"] >= max(0.7, found["eval_before"] + 0.5)
    assert max(line["logprob_gap"] or 0 for line in lines("metrics", "runs/demo")) < 1e-3
