"""Write the example's rows beside this file. The transcripts show bare sums only; the problems are in words."""

import json
import random
from pathlib import Path

from calculator import OPERATIONS, calculate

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


def transcript(draw):
    expression = f"{draw.randint(100, 999)} {draw.choice(list(OPERATIONS))} {draw.randint(11, 99)}"
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
    messages = [
        {"role": "user", "content": f"What is {expression}?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(calculate(expression))},
        {"role": "assistant", "content": str(calculate(expression))},
    ]
    return {"messages": messages, "tools": [TOOL]}


def problem(draw, things):
    sign, a, b = draw.choice(list(STORIES)), draw.randint(100, 999), draw.randint(11, 99)
    return {"prompt": STORIES[sign].format(a=a, b=b, things=draw.choice(things)), "answer": OPERATIONS[sign](a, b)}


if __name__ == "__main__":
    draw = random.Random(0)
    files = {
        "transcripts": [transcript(draw) for _ in range(128)],
        "train": [problem(draw, ["pens", "cups", "nails", "hats", "maps", "eggs"]) for _ in range(256)],
        "test": [problem(draw, ["lamps", "socks", "keys"]) for _ in range(48)],
    }
    for name, rows in files.items():
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
