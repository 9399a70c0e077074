"""Saves a model of 100M to 300M random weights, with SmolLM2's tokenizer, for the benchmarks' `--model`.

python -m benchmarks.midsize_models mixture FOLDER
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import MODEL

_COMMON = {"vocab_size": 49152, "tie_word_embeddings": True, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
SHAPES: dict[str, dict[str, Any]] = {
    "mixture": {"model_type": "qwen3_moe", "hidden_size": 512, "num_hidden_layers": 12}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64, "norm_topk_prob": True}
    | {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256},
    "hybrid": {"model_type": "qwen3_5_text", "hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12}
    | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 256}
    | {"linear_num_key_heads": 6, "linear_num_value_heads": 6},
}
"""Qwen3 MoE, and Qwen3.5 with Gated DeltaNet in three of every four layers."""


def save_midsize(name: str, folder: Path) -> int:
    """Save the model, and return its number of parameters."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**_COMMON | SHAPES[name]))
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return model.num_parameters()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    print(f"Saved {save_midsize(options.name, options.folder):,} parameters in {options.folder}.")
