"""Each family's chat template and special tokens, and the turns that its models write."""

import json
import shutil
from dataclasses import dataclass, field, replace

import numpy as np

from benchmarks.random_models import tiny_tokenizer
from tests.templates_support import TEMPLATES
from trimtab.core.records import Completion
from trimtab.models.files import locate_model
from trimtab.models.spec import read_model_spec
from trimtab.recipe.schema import ChatConfig
from trimtab.tokenization.chat_tokenizer import ChatTokenizer

# TRL has no template of these three families. These have the same formats.
OWN_TEMPLATES = {
    "smollm3": (
        "<|im_start|>system\n{% if tools %}Call in <tool_call> tags: {{ tools | tojson }}{% endif %}<|im_end|>"
        "{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n{{ m.content }}<|im_end|>"
        "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    ),
    "granite4": (
        "{% macro open(role) %}<|start_of_role|>{{ role }}<|end_of_role|>{% endmacro %}"
        "{{ open('system') }}{{ tools | tojson if tools }}<|end_of_text|>{% for m in messages %}"
        "{% if m.role == 'tool' %}{{ open('user') }}<tool_response>{{ m.content }}</tool_response>"
        "{% else %}{{ open(m.role) }}{{ m.content }}{% endif %}{% for c in m.tool_calls or [] %}"
        "{{ '\n' if m.content or not loop.first }}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
        "<|end_of_text|>{% endfor %}{{ open('assistant') if add_generation_prompt }}"
    ),
    "ministral3": (
        "<s>{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}{% for m in messages %}"
        "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
        "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]"
        "{% else %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ part.text if part.type == 'text' else '[THINK]' + part.thinking + '[/THINK]' }}{% endfor %}{% endif %}"
        "{% for c in m.tool_calls or [] %}[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"
        "{% endfor %}</s>{% endif %}{% endfor %}"
    ),
}


@dataclass(frozen=True)
class Family:
    """`call` calls `add(a=7)` and `answer` says 42, each with its end token, after reasoning "Hm." if `reasons`."""

    template: str
    special: str
    """The special tokens. The first is the only one that the model's config lists as EOS."""
    call: str
    answer: str
    reasons: bool = True
    template_args: dict = field(default_factory=dict)
    is_one_sequence: bool = True
    """False if the template drops a part of the call's turn from the next prompt."""
    has_parallel_calls: bool = True


def deepseek(text):
    """DeepSeek's tokens have full-width bars, and a block in place of each space."""
    return text.replace("|", "\uff5c").replace("_", "\u2581")


CHATML = "<|im_end|> <|im_start|>"
HERMES = '<tool_call>\n{"name": "add", "arguments": {"a": 7}}\n</tool_call>'
XML = "<tool_call>\n<function=add>\n<parameter=a>\n7\n</parameter>\n</function>\n</tool_call>"
LFM = "<|tool_call_start|>[add(a=7)]<|tool_call_end|><|im_end|>"
LFM_TOKENS = f"{CHATML} <|tool_call_start|> <|tool_call_end|> <|tool_response_start|> <|tool_response_end|>"
GEMMA = "<|tool_call>call:add{a:7}<tool_call|><|tool_response>"
GEMMA_TOKENS = (
    '<eos> <|turn> <turn|> <|channel> <channel|> <|think|> <|"|> <|tool> <tool|> <|tool_call> <tool_call|> '
    "<|tool_response> <tool_response|>"
)
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
MISTRAL_TOKENS = (
    "</s> [INST] [/INST] [THINK] [/THINK] [TOOL_CALLS] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS] [AVAILABLE_TOOLS] "
    "[/AVAILABLE_TOOLS]"
)
END = deepseek("<|end_of_sentence|>")
DEEPSEEK = deepseek("<|tool_calls_begin|><|tool_call_begin|>%s<|tool_call_end|><|tool_calls_end|>") + END
DEEPSEEK_FENCED = DEEPSEEK % deepseek('function<|tool_sep|>add\n```json\n{"a": 7}\n```')

QWEN3 = Family(
    "qwen3", CHATML, f"<think>\nHm.\n</think>\n\n{HERMES}<|im_end|>", "<think>\nHm.\n</think>\n\n42<|im_end|>"
)
QWEN3_5 = Family("qwen3_5_think", CHATML, f"Hm.\n</think>\n\n{XML}<|im_end|>", "Hm.\n</think>\n\n42<|im_end|>")
GEMMA4 = Family("gemma4_v5", GEMMA_TOKENS, GEMMA, "42<turn|>", reasons=False)
MINISTRAL3 = Family(
    "ministral3", MISTRAL_TOKENS, '[THINK]Hm.[/THINK][TOOL_CALLS]add[ARGS]{"a": 7}</s>', "[THINK]Hm.[/THINK]42</s>"
)
FAMILIES = {
    "qwen3": QWEN3,
    "qwen3.5": QWEN3_5,
    "qwen3.6": replace(QWEN3_5, template="qwen3_6_v2"),
    "qwen3.8": replace(QWEN3_5, template="qwen3_8_v2"),
    "qwen3-next": Family("qwen3_coder_next", CHATML, f"{XML}<|im_end|>", "42<|im_end|>", reasons=False),
    "nemotron3": Family("nemotron_3_nano", CHATML, f"Hm.\n</think>\n{XML}\n<|im_end|>", "Hm.\n</think>\n42<|im_end|>"),
    "gemma4": GEMMA4,
    "gemma4-thinking": replace(
        GEMMA4,
        call=f"<|channel>thought\nHm.\n<channel|>{GEMMA}",
        answer="Hm.\n<channel|>42<turn|>",  # After a result, the prompt opens the channel.
        reasons=True,
        template_args={"enable_thinking": True},
    ),
    "gemma4-31b": replace(GEMMA4, template="gemma4_v10", is_one_sequence=False),
    "gpt-oss": Family(
        "gptoss",
        "<|return|> <|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|>",
        ANALYSIS + ' to=functions.add<|channel|>commentary json<|message|>{"a": 7}<|call|>',
        ANALYSIS + "<|channel|>final<|message|>42<|return|>",
        has_parallel_calls=False,
    ),
    "lfm2-first": Family("lfm2", LFM_TOKENS, LFM, "42<|im_end|>", reasons=False),
    "lfm2": Family("lfm2_v2", LFM_TOKENS, LFM, "42<|im_end|>", reasons=False),
    "lfm2.5-thinking": Family("lfm2_2_5_v3", LFM_TOKENS, f"Hm.</think>{LFM}", "Hm.</think>42<|im_end|>"),
    "glm4.7": Family(
        "glm4_7",
        "<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
        "Hm.</think><tool_call>add<arg_key>a</arg_key><arg_value>7</arg_value></tool_call><|observation|>",
        "Hm.</think>42<|user|>",
    ),
    "deepseek-v3": Family("deepseekv3_v4", END, DEEPSEEK_FENCED, f"42{END}", reasons=False),
    "deepseek-v3.1": Family(
        "deepseekv3_v5", END, DEEPSEEK % deepseek('add<|tool_sep|>{"a": 7}'), f"42{END}", reasons=False
    ),
    "olmo3": Family(
        "olmo3_instruct",
        f"<|endoftext|> {CHATML}",
        "<function_calls>add(a=7)</function_calls><|im_end|>",
        "42<|endoftext|>",
        reasons=False,
    ),
    "smollm3": replace(QWEN3, template="smollm3"),
    "granite4": Family(
        "granite4",
        "<|end_of_text|> <|start_of_role|> <|end_of_role|>",
        f"{HERMES}<|end_of_text|>",
        "42<|end_of_text|>",
        reasons=False,
    ),
    "ministral3": MINISTRAL3,
    "mistral-medium": replace(MINISTRAL3, template="mistral_medium_3_5"),
}


def family_tokenizer(family, model, folder, format_version=2):
    words, special = tiny_tokenizer(), family.special.split()
    words.add_tokens(special, special_tokens=True)
    words.add_special_tokens({"bos_token": "<s>", "eos_token": special[0]})
    words.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])  # Single tokens, but not special ones.
    words.chat_template = OWN_TEMPLATES.get(family.template) or (TEMPLATES / f"{family.template}.jinja").read_text(
        "utf-8"
    )
    words.save_pretrained(folder)
    config = json.loads((model / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"vocab_size": len(words), "eos_token_id": words.eos_token_id})
    )
    shutil.copy(model / "model.safetensors", folder)
    files = locate_model(str(folder), None)
    chat = ChatConfig(template_args=family.template_args, format_version=format_version)
    return ChatTokenizer(files, read_model_spec(files, False), chat)


def sampled(tokenizer, text):
    """A completion in which the merge of "t" and "h" is undone, so that encoding its text again gives other ids."""
    words = tokenizer.hf_tokenizer
    letters = {words.convert_tokens_to_ids(pair): words.convert_tokens_to_ids(list(pair)) for pair in ("th", "the")}
    ids = np.array(
        [part for token in words.encode(text, add_special_tokens=False) for part in letters.get(token, [token])]
    )
    reason = "stop" if ids[-1] in tokenizer.end_ids else "length"
    return Completion(ids, np.zeros(len(ids), np.float32), np.zeros(len(ids), np.float32), reason)
