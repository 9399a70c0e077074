"""Compares sampling alone with llama.cpp's batched decoding, both in float32 with a float32 KV cache.

python -m benchmarks.llama_cpp

llama.cpp's `llama-batched-bench` must be on the PATH, compiled for this processor: a generic build has no AVX code, and
is several times slower. Each side prefills one prompt, and decodes a batch of sequences that share it. llama.cpp only
computes the logits. trimtab's time also includes LoRA, drawing the tokens, and making the sampling copy.
"""

import argparse
import asyncio
import json
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks import workloads as w
from trimtab.core.records import GenerationRequest, SamplingParams
from trimtab.core.settings import SamplerSettings
from trimtab.job.defaults import resolve_lora_config
from trimtab.models.files import locate_model
from trimtab.models.loading import load_policy
from trimtab.models.policy import Policy
from trimtab.models.spec import read_model_spec
from trimtab.recipe.schema import TuningConfig
from trimtab.sampler.engine import BuiltinSampler
from trimtab.sampler.sequence import StopCriteria

PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 96, 96, 5
PROGRAM = "llama-batched-bench"


def trimtab_seconds(policy: Policy, batch_size: int) -> float:
    settings = SamplerSettings(micro_batch_tokens=1024, parallel_episodes=batch_size, sampling_copy=True)
    sampler = BuiltinSampler(policy, StopCriteria((), str), settings)
    prompt = np.random.default_rng(0).integers(3, 250, PROMPT_TOKENS)
    requests = [GenerationRequest(prompt, SamplingParams(NEW_TOKENS), (0, n)) for n in range(batch_size)]

    async def generate_all() -> None:
        await asyncio.gather(*map(sampler.generate, requests))

    start = time.perf_counter()
    asyncio.run(generate_all())
    seconds = time.perf_counter() - start
    sampler.sleep()
    return seconds


def write_gguf(path: Path) -> None:
    """Write the model for timing alone. It has no tokenizer, and its heads are not reordered for llama.cpp's RoPE."""
    model = AutoModelForCausalLM.from_pretrained(w.MODEL, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp_seconds(path: Path, batch_size: int, flash_attention: str) -> float:
    """Return the time that llama.cpp reports, which leaves out its loading and its warm-up."""
    options = {"-m": path, "-t": torch.get_num_threads(), "-c": PROMPT_TOKENS + batch_size * NEW_TOKENS}
    options |= {"-npp": PROMPT_TOKENS, "-ntg": NEW_TOKENS, "-npl": batch_size, "-fa": flash_attention}
    options |= {"-ctk": "f32", "-ctv": "f32", "--output-format": "jsonl"}
    command = [PROGRAM, "-pps", "-kvu", *(str(word) for option in options.items() for word in option)]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return next(json.loads(line)["t"] for line in (result.stdout + result.stderr).splitlines() if '"t_tg"' in line)


def compare(policy: Policy, path: Path, batch_size: int) -> str:
    """Return a row of the table. llama.cpp gets the faster of its two kinds of attention."""
    trimtab_seconds(policy, batch_size)
    fastest = min(("on", "off"), key=lambda setting: llama_cpp_seconds(path, batch_size, setting))
    rounds = [
        (trimtab_seconds(policy, batch_size), llama_cpp_seconds(path, batch_size, fastest)) for _ in range(ROUNDS)
    ]
    ours, peer = (batch_size * NEW_TOKENS / median(seconds) for seconds in zip(*rounds, strict=True))
    return f"| {batch_size} | {ours:.0f} | {peer:.0f} | {ours / peer:.2f}× | {fastest} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 16])
    options = parser.parse_args()
    if not shutil.which(PROGRAM):
        parser.error(f"{PROGRAM} is not on the PATH. Install llama.cpp.")
    files = locate_model(w.MODEL, None)
    tuning = resolve_lora_config(TuningConfig(dtype="float32", rank=w.RANK, alpha=w.ALPHA), files)
    longest = PROMPT_TOKENS + NEW_TOKENS
    policy = load_policy(files, read_model_spec(files, False), tuning, device="cpu", seed=0, longest=longest)
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(path := Path(folder, "model.gguf"))
        print("| Sequences | trimtab tokens/s | llama.cpp tokens/s | Ratio | Its `-fa` |\n|--:|--:|--:|--:|---|")
        for batch_size in options.batch_sizes:
            print(compare(policy, path, batch_size), flush=True)


if __name__ == "__main__":
    main()
