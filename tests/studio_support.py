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


def tool_episode(step, arguments, result="42", **more):
    """A sample whose prompt came from an `Env`, and in which the model calls `read`."""
    call = {"type": "function", "function": {"name": "read", "arguments": arguments}}
    messages = [
        {"role": "user", "content": "Find the number."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "read", "content": result},
        {"role": "assistant", "content": "It is 42."},
    ]
    return sample(step, prompt="", completion="It is 42.", messages=messages) | more


def write_evaluations(folder, values_by_step, sources=()):
    """Write `evals.jsonl` and `eval_samples.jsonl` as a run does, with one completion for each row."""
    from trimtab.evaluation.stats import summarize, with_sources
    from trimtab.runs.eval_log import EvalLog
    from trimtab.runs.eval_samples import EvalSamples
    from trimtab.runs.folder import RunFolder

    log = EvalLog(run := RunFolder(Path(folder)), {"rows": "1"})
    run.evals.path.unlink(missing_ok=True)
    for step, values in values_by_step.items():
        score = summarize(values, [1] * len(values), metric="reward", is_loss=False)
        log.append(step, with_sources(score, sources), None)
        lines = [
            sample(step, row, prompt=f"Question {row}", completion=f"step {step}, row {row}", answer=f"Answer {row}")
            | {"reward": value, "advantage": None}
            for row, value in enumerate(values)
        ]
        EvalSamples(run, log.digest).add(step, lines)
