"""Measures the tokens per second of `trimtab serve` for one client and for eight, through the `openai` package.

python -m benchmarks.serve [--model M] [--clients 8] [--rounds 3] [overrides of the server]

Each client streams its requests one after another, and the clients start at different times. The requests differ in
prompt, length, temperature, top-p and seed. The time runs from the first request to the last token, so it includes
the prefills, and the start and the end at which only some clients are active. One client and many take turns.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import subprocess
import sys
import time
from typing import Any, NamedTuple

import openai

from benchmarks.workloads import MODEL

TOPICS = ("a lighthouse", "the first railways", "bees", "a lost dog", "volcanoes", "chess", "the moon", "baking bread")
DETAIL = " Use plain words, give many examples, and keep going for as long as you can."
SAMPLING = ({"temperature": 0}, {"temperature": 0.7, "top_p": 0.9}, {"temperature": 1.0}, {"temperature": 0.4})
STAGGER_SECONDS = 0.1


class Timing(NamedTuple):
    tokens: int
    first_token_seconds: float


def make_request(number: int, tokens: int) -> dict[str, Any]:
    draw = random.Random(number)
    prompt = f"Write essay number {number}, about {draw.choice(TOPICS)}.{DETAIL * draw.randint(1, 4)}"
    limit = draw.randint(3 * tokens // 4, 5 * tokens // 4)
    request = {"messages": [{"role": "user", "content": prompt}], "max_completion_tokens": limit, "seed": number}
    return request | SAMPLING[number % len(SAMPLING)]


async def send(client: openai.AsyncOpenAI, request: dict[str, Any]) -> Timing:
    began, first, tokens = time.perf_counter(), 0.0, 0
    options: Any = {"stream": True, "stream_options": {"include_usage": True}}
    async for chunk in await client.chat.completions.create(model="served", **request, **options):
        if chunk.usage:
            tokens = chunk.usage.completion_tokens
        elif not first and (chunk.choices[0].delta.content or chunk.choices[0].finish_reason):
            first = time.perf_counter() - began
    return Timing(tokens, first)


async def measure(client: openai.AsyncOpenAI, clients: int, requests: int, tokens: int) -> dict[str, float]:
    async def one_client(index: int) -> list[Timing]:
        await asyncio.sleep(index * STAGGER_SECONDS)
        numbers = range(index * (requests + 1), index * (requests + 1) + requests)
        return [await send(client, make_request(number, tokens)) for number in numbers]

    began = time.perf_counter()
    timings = [timing for each in await asyncio.gather(*map(one_client, range(clients))) for timing in each]
    total = sum(timing.tokens for timing in timings)
    return {
        "clients": clients,
        "tokens": total,
        "tokens_per_second": round(total / (time.perf_counter() - began), 1),
        "median_first_token_seconds": round(statistics.median(t.first_token_seconds for t in timings), 3),
    }


async def compare(url: str, arguments: argparse.Namespace) -> None:
    async with openai.AsyncOpenAI(base_url=url, api_key="benchmark", max_retries=0) as client:
        await measure(client, arguments.clients, 1, 16)  # This compiles the kernels, and captures the graphs.
        ratios = []
        for _ in range(arguments.rounds):
            results = [await measure(client, n, arguments.requests, arguments.tokens) for n in (1, arguments.clients)]
            ratios.append(results[1]["tokens_per_second"] / results[0]["tokens_per_second"])
            print(*map(json.dumps, results), sep="\n", flush=True)
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{arguments.clients} clients get {statistics.median(ratios):.2f}× the tokens per second of one ({spread}).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--requests", type=int, default=4, help="per client and round")
    parser.add_argument("--tokens", type=int, default=192, help="the mean limit of an answer")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    flags = ["--port", "0", "--api-key", "benchmark", "--log-level", "warning"]
    command = [sys.executable, "-m", "trimtab", "serve", arguments.model, *arguments.overrides, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            if not (url := re.search(r"http://\S+", server.stdout.readline())):
                sys.exit("The server did not start.")
            asyncio.run(compare(url[0], arguments))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
