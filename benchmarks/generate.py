"""Measures `trimtab generate`: its speed against transformers' batched `generate`, and its memory as the file grows.

python -m benchmarks.generate speed --data path/to/gsm8k/train.jsonl
python -m benchmarks.generate memory --data path/to/gsm8k/train.jsonl

`speed` answers the same GSM8K problems greedily on both sides, in one process, with the same dtype and threads. The
clock runs from the first prompt's tokenizing to the last answer, and only the answers' own tokens count. transformers
gets the rows sorted by length, and each of the batch sizes. `memory` runs the command on a tiny random model, beside
which any growth shows.
"""

import argparse
import gc
import json
import logging
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import torch
import transformers

from benchmarks.random_models import save_tiny
from benchmarks.watching import run_watched
from benchmarks.workloads import MODEL
from trimtab.commands.generate import RowProgress, run_generate
from trimtab.inference.writers import write_row_file


@dataclass
class Timing:
    seconds: float
    tokens: int
    answers: list[str]

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


class Stopwatch(RowProgress):
    began = ended = 0.0
    tokens = 0

    def show_rows(self, done: int, total: int, tokens: int) -> None:
        self.ended, self.tokens = time.perf_counter(), tokens
        self.began = self.began or self.ended


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--data", type=Path, default=Path("../shared/data/gsm8k/train.jsonl"), help="GSM8K problems")
    parser.add_argument("--model", help=f"a hub id or a folder. For speed, the default is {MODEL}")
    parser.add_argument("--rows", type=int, nargs="+", help="the default is 64 for speed, and 1000 10000 for memory")
    parser.add_argument("--new-tokens", type=int, help="the default is 128 for speed, and 8 for memory")
    parser.add_argument("--peer-batch", type=int, nargs="+", default=[32, 64], help="transformers' batch sizes")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args(arguments)
    if not options.data.is_file():
        parser.error(f"{options.data} does not exist. Give --data the train.jsonl of GSM8K.")
    with tempfile.TemporaryDirectory() as folder:
        (compare_speed if options.what == "speed" else measure_memory)(options, Path(folder))


def compare_speed(options: argparse.Namespace, folder: Path) -> None:
    model, new_tokens = options.model or MODEL, options.new_tokens or 128
    versions = f"transformers {transformers.__version__}, torch {torch.__version__}"
    print(f"{model}, {options.dtype}, {options.device}, up to {new_tokens} new tokens, {versions}\n")
    print("| Rows | Side | Tokens | Seconds | Tokens/s | trimtab is faster by | Same answers |")
    print("|--:|---|--:|--:|--:|--:|--:|", flush=True)
    for count in options.rows or [64]:
        data, out = write_problems(options.data, count, folder), folder / f"out-{count}.jsonl"
        watch, settings = Stopwatch(), overrides(options, new_tokens)
        run_generate(model, settings, data=str(data), out=str(out), screen=logging.NullHandler(), progress=watch)
        rows = [json.loads(line) for line in out.read_text(encoding="utf-8").splitlines()]
        ours = Timing(watch.ended - watch.began, watch.tokens, [row["completion"] for row in rows])
        print(f"| {count} | trimtab | {ours.tokens} | {ours.seconds:.1f} | {ours.speed:.0f} | | |", flush=True)
        for batch in options.peer_batch:
            peer = time_transformers(model, [row["question"] for row in rows], batch, new_tokens, options)
            same = sum(one == other for one, other in zip(ours.answers, peer.answers, strict=True))
            figures = f"{peer.tokens} | {peer.seconds:.1f} | {peer.speed:.0f} | {ours.speed / peer.speed:.2f}× | {same}"
            print(f"| {count} | transformers, batch {batch} | {figures} |", flush=True)
            gc.collect()


def time_transformers(
    name: str, questions: list[str], batch: int, new_tokens: int, options: argparse.Namespace
) -> Timing:
    transformers.logging.disable_progress_bar()
    torch.backends.cuda.enable_cudnn_sdp(False)  # On Hopper it builds a plan for each token, which would slow the peer.
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=options.dtype).to(options.device)
    declared = model.generation_config.eos_token_id
    end_ids = {tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])} - {None}
    model.generation_config = transformers.GenerationConfig(
        eos_token_id=sorted(end_ids), pad_token_id=tokenizer.pad_token_id
    )
    model.generate(**tokenizer(["Warm up"], return_tensors="pt").to(options.device), max_new_tokens=2)

    began, tokens, answers = time.perf_counter(), 0, {}
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    order = sorted(range(len(prompts)), key=lambda number: len(prompts[number]))
    for start in range(0, len(order), batch):
        numbers = order[start : start + batch]
        inputs = tokenizer.pad({"input_ids": [prompts[n] for n in numbers]}, return_tensors="pt").to(options.device)
        with torch.inference_mode():
            outputs = model.generate(**inputs, max_new_tokens=new_tokens)
        for number, ids in zip(numbers, outputs[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
            length = next((i + 1 for i, token in enumerate(ids) if token in end_ids), len(ids))
            answers[number] = tokenizer.decode(ids[:length], skip_special_tokens=True)
            tokens += length
    return Timing(time.perf_counter() - began, tokens, [answers[number] for number in range(len(prompts))])


def measure_memory(options: argparse.Namespace, folder: Path) -> None:
    model = options.model or str(save_tiny(folder / "model", max_position_embeddings=2048))
    print("| Rows | File | Seconds | Peak memory |\n|--:|--:|--:|--:|", flush=True)
    for number, count in enumerate([1, *(options.rows or [1000, 10_000])]):
        data, out = write_problems(options.data, count, folder), folder / f"out-{number}.jsonl"
        command = [sys.executable, "-m", "trimtab", "generate", model, "--data", str(data), "--out", str(out)]
        seconds, peak = run_watched([*command, *overrides(options, options.new_tokens or 8)])
        if number:  # The first run fills the self-check's cache.
            size = data.stat().st_size / 2**20
            print(f"| {count:,} | {size:.1f} MiB | {seconds:.0f} | {peak / 2**20:.0f} MiB |", flush=True)


def overrides(options: argparse.Namespace, new_tokens: int) -> list[str]:
    return [
        f"sampling.max_new_tokens={new_tokens}",
        f"resources.device={options.device}",
        f"tuning.dtype={options.dtype}",
    ]


def write_problems(data: Path, count: int, folder: Path) -> Path:
    """Write the first problems, which start again if there are too few. Their numbers keep them distinct."""
    problems = islice(cycle(map(json.loads, data.read_text(encoding="utf-8").splitlines())), count)
    rows = [row | {"question": f"{number}. {row['question']}"} for number, row in enumerate(problems, start=1)]
    write_row_file(path := folder / f"rows-{count}.jsonl", rows)
    return path


if __name__ == "__main__":
    main()
