"""Measures how fast the studio opens, loads a very long run, and responds while a plan is being computed.

python -m benchmarks.studio [--steps 100000] [--repeats 3]
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import psutil
from playwright.sync_api import Browser, Page

from benchmarks.browser import chromium, studio
from benchmarks.gpu_workloads import QWEN3_8B
from trimtab.core.runtime import in_background

METRICS = (
    *("loss", "grad_norm", "lr", "skipped_updates", "logprob_gap", "kl", "clipped_share", "signal_share"),
    *("solved_share", "reward", "reward/json", "unscored", "completion_tokens", "entropy", "truncated_share"),
    *("reward_errors", "seconds/sample", "seconds/reward", "seconds/learn", "seconds"),
    *("machine/host_free_bytes", "machine/host_process_bytes"),
)
SAMPLE_BYTES_PER_STEP = 10_000
RECIPE = "model: ./8b\ndata: {train: 'demo:train'}\nreward: json\nresources: {memory_limit: 8GiB}\n"


def write_run(folder: Path, steps: int) -> None:
    """Write a run folder that has the demo's metrics with random values, and one group of 8 samples per step."""
    folder.mkdir(parents=True)
    draw, words = random.Random(0).random, "word " * (SAMPLE_BYTES_PER_STEP // 8 // 11)
    messages = [{"role": "user", "content": "Write."}, {"role": "assistant", "content": words}]
    sample = json.dumps({"prompt": "Write.", "completion": words, "messages": messages, "finish_reason": "stop"})[1:]
    with (folder / "metrics.jsonl").open("w") as metrics, (folder / "samples.jsonl").open("w") as samples:
        for step in range(1, steps + 1):
            metrics.write(json.dumps({"step": step} | {name: draw() for name in METRICS}) + "\n")
            samples.writelines(f'{{"step": {step}, "reward": {n}, "advantage": {n - 4}, {sample}\n' for n in range(8))
    scores = ({"step": step, "score": draw(), "interval": [0, 1]} for step in range(0, steps + 1, 100))
    (folder / "evals.jsonl").write_text("".join(json.dumps(score) + "\n" for score in scores))
    summary = {"format": 1, "status": "finished", "steps": steps, "total_steps": steps}
    (folder / "summary.json").write_text(json.dumps(summary))


def seconds_until(page: Page, selector: str, start: float) -> float:
    page.wait_for_function("selector => document.querySelector(selector)", arg=selector)
    return time.perf_counter() - start


def measure(browser: Browser, folder: Path, steps: int) -> Iterator[tuple[str, float]]:
    """Yield each measurement with its name, from a new studio and a browser that has cached nothing."""
    page = browser.new_page()
    page.set_default_timeout(300_000)
    start = time.perf_counter()
    with studio(folder, "recipe.yaml") as (link, process):
        page.goto(link, wait_until="commit")
        yield "From the command to the list of runs, s", seconds_until(page, ".run a", start)
        watching, base = [process], link.partition("/?")[0]
        peak = in_background(lambda: peak_memory(watching))
        for name, target, selector in [
            ("Opening the long run, until its curves are drawn, s", "/run?run=long", ".chart path[stroke-width='2']"),
            ("Opening its samples, s", "/samples?run=long", ".sample"),
        ]:
            start = time.perf_counter()
            page.goto(base + target, wait_until="commit")
            yield name, seconds_until(page, selector, start)
        page.wait_for_function("window.did_handshake")
        start = time.perf_counter()
        page.get_by_label("To step").fill(str(steps // 2))
        page.wait_for_function("step => document.body.innerText.includes(step)", arg=f"Step {steps // 2:,},")
        yield "Going to its middle step, with a 0.4 s wait for more typing, s", time.perf_counter() - start
        watching.clear()
        yield "The studio's peak resident memory until then, MiB", peak.result() / 2**20
        page.goto(base + "/recipe")
        delays = answers_while_planning(page)
        yield "From a click to its answer while an 8B plan is computed: median, s", statistics.median(delays)
        yield "The slowest such answer, s", max(delays)
    page.context.close()


def peak_memory(watching: list[psutil.Process]) -> int:
    peak = 0
    while processes := list(watching):
        peak = max(peak, sum(each.memory_info().rss for each in [*processes, *processes[0].children(recursive=True)]))
        time.sleep(0.05)
    return peak


def answers_while_planning(page: Page) -> list[float]:
    """Time clicks on Save until the plan appears. The server builds the dialog, so each takes a round trip."""
    page.wait_for_function("window.did_handshake")
    delays = []
    while not page.locator(".plan .notice").count():
        start = time.perf_counter()
        page.get_by_role("button", name="Save").first.dispatch_event("click")
        delays.append(seconds_until(page, ".dialog", start))
        page.get_by_label("Close").click()
        page.locator(".dialog").wait_for(state="detached")
    if not page.locator(".phases").count():
        raise SystemExit(f"No plan was made: {page.locator('.plan .notice').first.inner_text()}")
    return delays


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    options, figures = parser.parse_args(arguments), defaultdict(list)
    with tempfile.TemporaryDirectory() as name, chromium() as browser:
        write_run((folder := Path(name)) / "runs/long", options.steps)
        (folder / "8b").mkdir()
        (folder / "8b/config.json").write_text(json.dumps({"model_type": "qwen3", **QWEN3_8B}))
        (folder / "recipe.yaml").write_text(RECIPE)
        size = (folder / "runs/long/samples.jsonl").stat().st_size
        for repeat in range(options.repeats):
            os.environ["XDG_CACHE_HOME"] = str(folder / f"cache-{repeat}")  # Start with no cached plan.
            for case, value in measure(browser, folder, options.steps):
                figures[case].append(value)
    print(f"{options.steps:,} steps and {size / 1e9:.2f} GB of samples\n\n| Case | Median | Worst |\n|---|--:|--:|")
    for case, values in figures.items():
        print(f"| {case} | {statistics.median(values):.3g} | {max(values):.3g} |")


if __name__ == "__main__":
    main()
