import json
import os
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks import gpu_bundle, gpu_check, gpu_workloads
from trimtab.models.attention import TreeAttention


def report():
    return json.loads(Path("report.json").read_text())["checks"]


@pytest.mark.slow
def test_the_gpu_check_passes_at_toy_size():
    status = gpu_check.main(["--toy", "--out", "report.json", "--seconds", "3600"])
    checks = report()
    not_passed = {name: check for name, check in checks.items() if not check["passed"] or "skipped" in check}
    assert not_passed.keys() <= {"kernel timings"}, not_passed  # It needs a GPU.
    assert (status, len(checks), next(iter(checks))) == (0, 31, "doctor --full")
    assert checks["workload reasoning"]["tokens_per_second"].keys() == {"sample", "learn", "step"}
    assert checks["new lengths, slow path"]["distinct_lengths"] > 3


@pytest.mark.slow
def test_a_check_that_crashes_costs_only_itself_and_one_that_hangs_is_stopped():
    chosen = {"crashes": partial(os._exit, 7), "passes": partial(dict, passed=True)}
    assert not gpu_check.run_checks([(chosen, 2)], {}, Path("report.json"), total_seconds=600, seconds_per_check=300)
    assert "exit code 7" in report()["crashes"]["error"]
    assert report()["passes"]["passed"]

    chosen = {"hangs": partial(time.sleep, 600), "late": partial(dict, passed=True)}
    assert not gpu_check.run_checks([(chosen, 1)], {}, Path("report.json"), total_seconds=1, seconds_per_check=300)
    assert "stopped after 1 s" in report()["hangs"]["error"]
    assert "No time was left" in report()["late"]["error"]


@pytest.mark.slow
@pytest.mark.parametrize(("seconds_per_new_shape", "slowed"), [(0, []), (0.2, ["learn"])])
def test_attention_that_is_planned_for_each_new_length_is_noticed(tmp_path, monkeypatch, seconds_per_new_shape, slowed):
    shapes, attend = set(), TreeAttention.attend

    def planning_attend(layout, layer, query, *rest):
        if query.requires_grad and not query.is_meta:
            shapes.update(zip(layout._query_lengths, layout._key_lengths, strict=True))
        return attend(layout, layer, query, *rest)

    clock = SimpleNamespace(perf_counter=lambda: seconds_per_new_shape * len(shapes))
    monkeypatch.setattr(TreeAttention, "attend", planning_attend)
    monkeypatch.setattr(gpu_workloads, "time", clock)
    workload = gpu_workloads.Workload("qwen2", gpu_workloads.FAST["qwen2"], 16, 16, prompts=2)
    assert gpu_workloads.cost_of_new_lengths("cpu", "float32", tmp_path, workload)["slowed_phases"] == slowed


@pytest.mark.slow
def test_the_bundle_carries_indirect_dependencies_and_leaves_out_torch():
    carried = gpu_bundle.carried_packages("3.12").keys()
    assert {"transformers", "bitsandbytes", "pydantic-core", "tokenizers", "antlr4-python3-runtime"} <= carried
    assert not {"torch", "numpy", "pyarrow", "triton", "ray", "pytest"} & carried
