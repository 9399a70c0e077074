"""Write the SFT transcripts, and the training and test problems for GRPO, next to this file."""

import json
import random
from pathlib import Path

from calculator import calculate

PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]}
TOOL = {
    "type": "function",
    "function": {"name": "calculate", "description": calculate.__doc__, "parameters": PARAMETERS},
}
STORIES = {
    "+": "A shop has {a} {things} and gets {b} more. How many has it now?",
    "-": "A shop has {a} {things} and sells {b}. How many has it now?",
    "*": "A shop has {a} boxes of {b} {things} each. How many has it in all?",
}


def problem(draw, things):
    sign, a, b = draw.choice(list(STORIES)), draw.randint(100, 999), draw.randint(11, 99)
    prompt, expression = STORIES[sign].format(a=a, b=b, things=draw.choice(things)), f"{a} {sign} {b}"
    return {"prompt": prompt, "expression": expression, "answer": calculate(expression)}


def transcript(prompt, expression, answer):
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
    messages = [
        {"role": "user", "content": prompt},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(answer)},
        {"role": "assistant", "content": str(answer)},
    ]
    return {"messages": messages, "tools": [TOOL]}


if __name__ == "__main__":
    draw = random.Random(0)
    files = {
        "transcripts": [transcript(**problem(draw, ["pens", "cups"])) for _ in range(21)],
        "train": [problem(draw, ["pens", "cups", "nails", "hats", "maps", "eggs"]) for _ in range(256)],
        "test": [problem(draw, ["lamps", "socks", "keys"]) for _ in range(32)],
    }
    for name, rows in files.items():
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
