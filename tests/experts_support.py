"""Tiny mixtures in the forms that checkpoints have, and their stock counterparts."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.random_models import PLAIN, tiny_tokenizer
from trimtab.models.hub_kernels import import_bitsandbytes


def save_unlisted(folder, family, **changes):
    """Save a tiny mixture of a family that trimtab has no entry for."""
    torch.manual_seed(0)
    shape = {key: value for key, value in PLAIN["phimoe"].items() if key != "sliding_window"}
    config = AutoConfig.for_model(family, **shape | {"num_experts_per_tok": 2} | changes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def save_in_mxfp4(source, folder):
    """Copy a tiny gpt-oss, with random experts in the format that it is published in."""
    shutil.copytree(source, folder)
    tensors, generator = load_file(source / "model.safetensors"), torch.Generator().manual_seed(0)
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(key).shape
        shape = experts, outputs, inputs // 32
        tensors[f"{key}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
        tensors[f"{key}_scales"] = torch.randint(121, 124, shape, dtype=torch.uint8, generator=generator)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@torch.no_grad()
def rounded_to_nf4(model, experts=True):
    """Round a stock model's matrices as QLoRA does, each expert alone. Routers and the LM head stay as they are."""
    import_bitsandbytes()
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for name, module in model.named_modules():
        matrices = []
        if type(module) is torch.nn.Linear and "router" not in name and name != "lm_head":
            matrices = [module.weight]
        elif experts and name.endswith(".experts"):
            stacks = [
                weight.mT if module.is_transposed else weight for weight in module.parameters() if weight.ndim == 3
            ]
            matrices = [matrix for stack in stacks for matrix in stack]
        for matrix in matrices:
            flat = matrix.reshape(1, -1)
            packed, state = quantize_4bit(flat, blocksize=64, compress_statistics=True, quant_type="nf4")
            matrix.copy_(dequantize_4bit(packed, state).view(matrix.shape))
    return model
