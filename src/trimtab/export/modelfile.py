"""Ollama's Modelfile: the template, the stop tokens and the sampling settings of training."""

from functools import partial

from trimtab.export.go_template import derive_joints
from trimtab.recipe.schema import Sampling
from trimtab.tokenization.chat_tokenizer import ChatTokenizer


def modelfile(source: str, template: str | None, codec: ChatTokenizer, sampling: Sampling) -> tuple[str, list[str]]:
    """Its text, and warnings. `template` is the Jinja one, with the recipe's `chat` settings as its defaults."""
    lines = [f"FROM {source}"]
    warnings: list[str] = []
    if template is not None:
        options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
        joints, warnings = derive_joints(partial(codec.tokenizer.apply_chat_template, **options))
        lines.append(f'TEMPLATE """{joints.go()}"""')
        # A default that cannot be written here still applies, since the template holds it too.
        if system := _quoted(joints.default_system or ""):
            lines.append(f"SYSTEM {system}")
    else:
        lines += ['TEMPLATE """{{ .Prompt }}"""', f"PARAMETER num_predict {sampling.max_new_tokens}"]
    for stop in dict.fromkeys([*(codec.decode([token]) for token in sorted(codec.end_ids)), *sampling.stop]):
        if quoted := _quoted(stop):
            lines.append(f"PARAMETER stop {quoted}")
        elif stop:
            warnings.append(f"A Modelfile cannot hold the stop string {stop!r}. Pass it in a request's options.")
    # Ollama's own defaults would cut the distribution short, and penalize repetition.
    settings = sampling.model_dump(include={"temperature", "top_p", "top_k", "min_p"}) | {"repeat_penalty": 1.0}
    lines += [f"PARAMETER {name} {value}" for name, value in settings.items()]
    return "\n".join(lines) + "\n", warnings


def _quoted(text: str) -> str | None:
    """None for what Ollama would not read back: it has no escapes, and drops characters that do not print."""
    if not text or '"""' in text or not all(c.isprintable() or c in "\n\t" for c in text):
        return None
    return f'"""{text}"""' if '"' in text or "\n" in text else f'"{text}"'
