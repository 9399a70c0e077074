import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks import published
from benchmarks.stock_step import Step, peak_bytes

WIDTH, WORDS, LAYERS = 512, 32768, 4
WEIGHTS = 2 * WORDS * WIDTH + LAYERS * (7 * WIDTH**2 + 2 * WIDTH) + WIDTH
ROW = {
    **{"id": "run", "config": "model", "gpus": "1", "complete": "yes", "implementation": "transformers"},
    **{"versions": "transformers 4.48.1", "peak_gib": "1", "micro_batch": "2", "grad_accum": "1", "seq_len": "64"},
    **{"method": "qlora", "lora_rank": "4", "lora_targets": "q_proj v_proj", "lora_dropout": "0.1", "loss": "plain"},
    **{"compile": "no", "sharding": "none", "offload": "none", "optimizer_in_backward": "no", "metric": "allocated"},
    **{"weights_dtype": "bf16", "autocast": "bf16", "quantization": "nf4 (bitsandbytes)", "optimizer": "adamw"},
    **{"checkpointing": "full", "attention": "flash_attention_2"},
}


@pytest.fixture
def model():
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": WORDS, "num_hidden_layers": LAYERS}
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    return Path("model")


def test_the_foreach_optimizer_holds_five_copies_of_the_weights(model):
    assert peak_bytes(model, Step(micro_batch=1, tokens=4, dtype=torch.bfloat16)) == pytest.approx(10 * WEIGHTS, 0.001)


def test_under_fsdp_a_pass_holds_a_shard_the_outer_weights_and_two_layers(model):
    adapted = published.step_of(ROW | {"method": "lora", "quantization": "none", "seq_len": "4"})
    gathered = 2 * (2 * WORDS * WIDTH + 2 * 7 * WIDTH**2)
    assert peak_bytes(model, replace(adapted, shards=8)) == pytest.approx(2 * WEIGHTS / 8 + gathered, rel=0.05)


def test_the_older_loss_holds_fourteen_bytes_a_logit_at_its_peak(model):
    step = published.step_of(ROW | {"seq_len": "2048"})
    growth = peak_bytes(model, replace(step, micro_batch=4)) - peak_bytes(model, step)
    beside = (2 * LAYERS + 6) * WIDTH  # Each layer's input, and the last norm's input and output.
    assert growth / (2 * 2048) == pytest.approx(14 * WORDS + beside, 0.01)


def test_rows_that_cannot_be_set_up_are_named_with_the_reason(model, capsys):
    changes = [{}, {"gpus": "2"}, {"quantization": "gptq"}, {"config": "absent"}, {"seq_len": "long"}]
    with Path("runs.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ROW)
        writer.writeheader()
        writer.writerows(ROW | change | {"id": f"run{number}"} for number, change in enumerate(changes))
    published.main(["runs.csv", "."])
    shown = capsys.readouterr().out
    assert "| run0 | 1.00 |" in shown and "on 1 of 4 rows" in shown
    for words in (
        "sharding are not modelled (1): run1",
        "gptq is not modelled (1): run2",
        "config.json (1): run3",
        "number (1): run4",
    ):
        assert words in shown


def test_a_missing_column_is_bad_input(capsys):
    Path("runs.csv").write_text("id,config\n")
    with pytest.raises(SystemExit, match="2"):
        published.main(["runs.csv", "."])
    assert "peak_gib" in capsys.readouterr().err
