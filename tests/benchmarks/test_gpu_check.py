import json
from pathlib import Path

import pytest

from benchmarks import gpu_check


@pytest.mark.slow
def test_the_gpu_check_passes_at_toy_size():
    status = gpu_check.main(["--toy", "--out", "report.json"])
    checks = json.loads(Path("report.json").read_text())["checks"]
    assert {name: check for name, check in checks.items() if not check["passed"]} == {}
    assert (status, len(checks)) == (0, 14)
    assert checks["workload reasoning"]["tokens_per_second"].keys() == {"sample", "learn", "step"}
