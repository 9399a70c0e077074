"""Write the run folders of `test_released_mixtures.py` with a released trimtab, as `write_released.py` does its own:

PYTHONPATH=/tmp/release/src:tests/runs python -P tests/runs/write_released_mixtures.py DESTINATION TOKENIZER_FOLDER
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

_COMMON = {"vocab_size": 272, "initializer_range": 0.15, "tie_word_embeddings": True, "eos_token_id": 2}
_COMMON |= {"num_attention_heads": 1, "num_key_value_heads": 1}
_COMMON |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
MODELS = {
    # It has enough layers for peft to shorten the names of its targets.
    "qwen3_next": {"hidden_size": 8, "head_dim": 8, "shared_expert_intermediate_size": 8, "num_hidden_layers": 3}
    | {"layer_types": ["linear_attention", "full_attention", "full_attention"]}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "qwen3_moe": {"hidden_size": 64, "head_dim": 64, "num_hidden_layers": 1},
}
_SFT = """eval: {every: 2}
run: {steps: 4, save_every: 2}
data: {train: rows.jsonl, eval: 0.25}
algorithm: {name: sft, rows_per_step: 4}
optimizer: {lr: 0.003}
resources: {device: cpu}
"""
RECIPES = {
    "lora": _SFT + "model: qwen3_next\ntuning: {rank: 2}\n",
    "qlora": _SFT + "model: qwen3_moe\ntuning: {method: qlora, rank: 2}\n",
}


def _write_project():
    for family, shape in MODELS.items():
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, **_COMMON | shape)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(family)
        AutoTokenizer.from_pretrained(sys.argv[2]).save_pretrained(family)
    rows = [{"prompt": f"Row {n}", "answer": str(n * n)} for n in range(16)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name, text in RECIPES.items():
        Path(f"{name}.yaml").write_text(text)


if __name__ == "__main__":
    import write_released

    def export_from_checkpoint(name, step, export=write_released._exported):
        """The release cannot read its own adapter_config.json for this model, so it exports without `model/`."""
        shutil.rmtree(f"runs/{name}/model", ignore_errors=True)
        return export(name, step)

    write_released._exported = export_from_checkpoint
    write_released.RECIPES, write_released.FINISHED, write_released._write_project = RECIPES, "lora", _write_project
    write_released.main(Path(sys.argv[1]).absolute())
