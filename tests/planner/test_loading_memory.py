import sys
from pathlib import Path

import pytest

import trimtab
from benchmarks import loading
from tests.runs_support import write_rows

CONFIGS = Path(__file__).parents[3] / "shared/data/models"
MIB = 2**20


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads the kernel's record of peak memory.")
@pytest.mark.parametrize(
    ("method", "stored", "dtype"), [("qlora", "float32", "bfloat16"), ("lora", "bfloat16", "float32")]
)
def test_loading_holds_no_second_copy_of_a_large_embedding_table(tmp_path, method, stored, dtype):
    pytest.importorskip("bitsandbytes")
    load = loading.measure(loading.save_model(tmp_path, stored, width=512), method, dtype)
    table_bytes = 151_936 * 512 * 2
    assert load.weight_bytes <= load.measured_bytes <= load.predicted_bytes < load.weight_bytes + table_bytes * 2 // 3


def plan_on_8_gb(model, algorithm, *overrides):
    """Rows of about 500 tokens. Under GRPO, that is the prompt and a completion of the default length."""
    pytest.importorskip("bitsandbytes")
    prompt, answer = "ab " * 200, "cd " * 280
    row = {"sft": {"completion": answer}, "dpo": {"chosen": answer, "rejected": answer[1:]}, "grpo": {"answer": "1"}}
    write_rows("rows.jsonl", [{"prompt": f"{number} {prompt}"} | row[algorithm] for number in range(100)])
    Path("job.yaml").write_text("{data: {train: rows.jsonl, eval: 0.1}, tuning: {method: qlora}}")
    settings = [f"model={CONFIGS / model}", f"algorithm.name={algorithm}", *overrides]
    if algorithm == "grpo":
        settings.append("reward=exact")
    return trimtab.plan(trimtab.Recipe.load("job.yaml", settings), "rtx3070")


@pytest.mark.slow
@pytest.mark.skipif(not CONFIGS.is_dir(), reason="needs the reference configurations")
@pytest.mark.parametrize(
    ("model", "algorithm"),
    [("meta-llama--Llama-3.1-8B", "sft"), ("Qwen--Qwen3-8B", "grpo"), ("Qwen--Qwen2.5-7B", "dpo")],
)
def test_an_8b_model_fits_an_8_gb_card_with_qlora(model, algorithm):
    plan = plan_on_8_gb(model, algorithm)
    assert (plan.fits, plan.rough) == (True, False)
    assert 100 * MIB < plan.phases["load"]["overheads"]["weights being converted"] < 300 * MIB


@pytest.mark.slow
@pytest.mark.skipif(not CONFIGS.is_dir(), reason="needs the reference configurations")
def test_the_embedding_table_goes_to_the_host_when_a_desktop_takes_part_of_the_card():
    plan = plan_on_8_gb("Qwen--Qwen3-8B", "grpo", "resources.memory_limit=6900MiB")
    assert plan.fits
    assert "weights" in plan.resources["offload"]
    moved = plan.phases["load"]["weights"] - plan.phases["sample"]["weights"]
    assert moved == pytest.approx(151_936 * 4096 * 2, abs=100 * MIB)
    assert plan.offloaded_bytes >= 151_936 * 4096 * 2
    assert "CUDA graphs" not in plan.phases["sample"]["overheads"]
