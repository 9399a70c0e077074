"""Every field of a row reaches the tokens or the loss mask, or the row is refused with the key that fixes it.

Conversations are generated in the spellings that datasets use, with a unique marker in each field.
"""

import json
import random
import re
from collections import Counter
from dataclasses import dataclass, field

import pytest

from tests.templates_support import TEMPLATES, rendered, tokenizer_with_template
from trimtab import InputError

NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
QUICK = ("qwen3", "glm4moe", "gptoss", "deepseek_r1_distill", "llama3_1", "gemma3", "mistral")
SHOW_EVERYTHING = ("qwen2_5", "qwen3", "glm4moe", "deepseek_r1_distill", "gemma3", "mistral", "smollm2")
ROWS = 16


@dataclass
class Generated:
    """A row under construction, and what must become of each of its markers."""

    draw: random.Random
    row_format: str
    row: dict = field(default_factory=dict)
    context: list = field(default_factory=list)
    learned: list = field(default_factory=list)
    never_learned: list = field(default_factory=list)
    """The reasoning of a turn that is only context. The template decides whether a later turn sees it."""

    def mark(self, fate):
        fate.append(f"w{len(self.context) + len(self.learned) + len(self.never_learned)}w")
        return fate[-1]

    def message(self, role, text):
        sharegpt = {"user": "human", "assistant": "gpt", "tool": "observation"}.get(role, role)
        return self.draw.choice(
            [
                {"role": role, "content": text},
                {"role": role, "content": text},
                {"from": sharegpt, "value": text},
                {"role": role, "content": [{"type": "text", self.draw.choice(["text", "value"]): text}]},
            ]
        )

    def answer(self, *, is_learned):
        text = self.mark(self.learned if is_learned else self.context)
        form = self.draw.choice([None, None, None, "reasoning_content", "thinking", "tags", "part"])
        if form is None:
            return self.message("assistant", text)
        thought = self.mark(self.learned if is_learned else self.never_learned)
        if form == "tags":
            return self.message("assistant", f"<think>\n{thought}\n</think>\n\n{text}")
        if form == "part":
            parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": text}]
            return {"role": "assistant", "content": parts}
        return self.message("assistant", text) | {form: thought}

    def calls_and_results(self, *, is_learned):
        fate, ids = self.learned if is_learned else self.context, [f"abcdefgh{n}" for n in range(2)]
        ids = ids[: self.draw.choice([1, 1, 1, 2])]
        encodings = [lambda value: value, json.dumps, lambda value: json.dumps(json.dumps(value))]
        functions = [{"name": "find", "arguments": self.draw.choice(encodings)({"q": self.mark(fate)})} for _ in ids]
        call = {"role": "assistant", "content": self.mark(fate) if self.draw.random() < 0.2 else None}
        if len(ids) == 1 and self.draw.random() < 0.3:
            call["function_call"] = functions[0]
        else:
            call["tool_calls"] = [
                {"id": i, "type": "function", "function": f} for i, f in zip(ids, functions, strict=True)
            ]
        results = [self.message("tool", self.mark(self.context)) | {"name": "find", "tool_call_id": i} for i in ids]
        return call, results

    def tools(self):
        properties = {"q": {"type": "string", "description": "A query."}}
        parameters = {"type": "object", "properties": properties, "required": ["q"]}
        schema = {"name": "find", "description": self.mark(self.context), "parameters": parameters}
        tools = [self.draw.choice([schema, {"type": "function", "function": schema}])]
        self.row[self.draw.choice(["tools", "functions"])] = self.draw.choice([tools, json.dumps(tools)])

    def whole(self):
        draw, messages = self.draw, []
        if (place := draw.choice([None, "column", "system", "developer"])) == "column":
            self.row["system"] = self.mark(self.context)
        elif place:
            messages.append(self.message(place, self.mark(self.context)))
        if draw.random() < 0.25:
            earlier = self.learned if self.row_format == "sft" else self.context
            self.row["history"] = [[self.mark(self.context), self.mark(earlier)]]
        if has_tools := draw.random() < 0.4:
            self.tools()
        is_conversation = self.row_format == "sft" and draw.random() < 0.7
        for _ in range(draw.randrange(3)):
            messages.append(self.message("user", self.mark(self.context)))
            is_learned = is_conversation and draw.random() < 0.7
            flag = {} if is_learned else draw.choice([{"loss": False}, {"weight": 0}, {"train": False}])
            if has_tools and draw.random() < 0.7:
                call, results = self.calls_and_results(is_learned=is_learned)
                messages += [call | flag, *results]
            messages.append(self.answer(is_learned=is_learned) | flag)
        messages.append(self.message("user", self.mark(self.context)))
        if is_conversation:
            return self.row | {"messages": [*messages, self.answer(is_learned=True)]}
        if has_opening := draw.random() < 0.3:
            messages.append(self.message("assistant", self.mark(self.context)))
        columns = {"rl": [], "sft": ["completion"], "dpo": ["chosen", "rejected"]}[self.row_format]
        for column in columns:
            self.row[column] = f" {self.mark(self.learned)}" if has_opening else [self.answer(is_learned=True)]
        return self.row | {"prompt": messages}


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in NAMES])
def test_every_marker_reaches_the_tokens_and_only_answers_the_loss(tiny, tmp_path, record_property, name):
    tokenizer, refusals = tokenizer_with_template(name, tiny(), tmp_path), Counter()
    for seed in range(ROWS):
        row_format = ("sft", "rl", "sft", "dpo")[seed % 4]
        generated = Generated(random.Random(f"{name}/{seed}"), row_format)
        row = generated.whole()
        try:
            whole, learned = map("\n".join, rendered(tokenizer, row, row_format))
        except InputError as error:
            assert re.match(r"data\.train row 1: .*(chat\.template|data\.ignore)", str(error)), row
            refusals[re.sub(r"\d+|by [a-z, ]+", "", str(error))[:150]] += 1
            continue
        assert [marker for marker in generated.context if marker not in whole] == [], (row, whole)
        assert sorted(re.findall(r"w\d+w", learned)) == sorted(generated.learned), (row, whole, learned)
        assert '\\"q' not in whole, (row, whole)
        assert not re.search("[\ufdd0-\ufdd4]", whole)
    record_property("refusals", dict(refusals))
    assert refusals.total() <= (0 if name in SHOW_EVERYTHING else ROWS * 0.75), refusals
