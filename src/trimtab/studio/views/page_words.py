"""Translates between a page and the command line, which has flags and words where the page has controls."""

import re
import shlex

from trimtab.core.errors import InputError

REPLACE_LABEL = "Replace an earlier export"
ACCEPT_LABEL = "Accept changes to what is learned"
WEIGHT_FORMATS = {
    "adapter": "Adapter, for peft",
    "hf": "Merged, for transformers and vLLM",
    "gguf": "GGUF, for llama.cpp and LM Studio",
    "ollama": "Ollama: GGUF with a Modelfile",
}

_CONTROLS = {"out": "Destination", "step": "Step", "dtype": "Precision", "quantize": "Precision", "machine": "Machine"}
_FLAGS = "|".join(_CONTROLS)
_PHRASES = {
    r"Add --force to replace it": f'Tick "{REPLACE_LABEL}" to replace it',
    r"add --force to export it": f'tick "{ACCEPT_LABEL}" to export it',
    r"Export it --to ": "Export it to ",
    r"as in --machine ": "such as ",
    r"with --machine\b": "under Machine",
    r"Use --restart to replace that run, or set another run\.dir": "Start this recipe under a new name",
    r", and --restart replaces the run": "",
    r"use --restart or another run\.dir": "start a new run",
    r"(?<=hoose another )run\.dir": "name",
    r"run the same command to resume": "click Resume",
    r"with --step best": "on the Export or Chat page",
    r"use --restart\b": "start a new run",
    r"with --restart( or a new run\.dir)?": "in a new run",
    r"^--to\b[^:\n]*:": "Format:",
}
_COMMAND = re.compile(r"((?:trimtab [a-z]+|ollama create|git clone|in vLLM,) [^,)\n]*?(?=[,)\n]|\. |\.?$))")


def in_page_words(message: str) -> str:
    """Name the page's controls in place of flags. A whole command, which is meant for a terminal, is left alone."""
    pieces = _COMMAND.split(message)
    return "".join(piece if index % 2 else _reword(piece) for index, piece in enumerate(pieces))


def _reword(text: str) -> str:
    for pattern, replacement in _PHRASES.items():
        text = re.sub(pattern, replacement, text)
    for name, title in WEIGHT_FORMATS.items():
        text = re.sub(rf"(?<!\S)--to {name}\b", f"the format {re.split('[,:]', title)[0]}", text)
    return re.sub(rf"(?<!\S)--({_FLAGS})\b(?!-)", lambda match: _CONTROLS[match[1]], text)


def split_overrides(typed: str, label: str) -> tuple[str, ...]:
    """Split the `key=value` words of the field named `label`, with quotes as in a shell. Backslashes are kept."""
    words = shlex.shlex(typed, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", ""
    try:
        return tuple(words)
    except ValueError:
        raise InputError("a quote is not closed.", key=label, remedy="Close it.") from None
