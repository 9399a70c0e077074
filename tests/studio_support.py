"""Run folders made by hand, as the studio may find them."""

import json
from pathlib import Path

MARKUP = "<img src=x onerror='window.ran=1'></script><b>bold</b> {{ 6*7 }} `${1}` [red]\x1b[31m\ud800"


def write_lines(path, lines, ending=""):
    Path(path).write_text("".join(json.dumps(line) + "\n" for line in lines) + ending)


def sample(step, group=0, member=0, **more):
    line = {"step": step, "group": group, "task_id": "7", "prompt": "Add.", "completion": f"{step}/{group}/{member}"}
    return line | {"reward": float(member), "advantage": member - 0.5, "finish_reason": "stop"} | more


def make_run(folder, steps=3, recipe="", **summary):
    folder = Path(folder)
    folder.mkdir(parents=True)
    known = {"format": 1, "status": "finished", "steps": steps, "total_steps": steps, "model": "org/small"}
    (folder / "summary.json").write_text(json.dumps(known | summary))
    (folder / "recipe.yaml").write_text(f"model: org/small\nrun: {{dir: '{folder}'}}\n{recipe}")
    numbers = range(1, steps + 1)
    write_lines(folder / "metrics.jsonl", [{"step": n, "reward": n / 10, "loss": 1 / n, "seconds": 2} for n in numbers])
    write_lines(folder / "samples.jsonl", [sample(n, g, m) for n in numbers for g in (0, 1) for m in (0, 1)])
    return folder
