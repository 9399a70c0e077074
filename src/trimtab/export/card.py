"""The model card. It names no file of the machine that made it."""

import json
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from trimtab.core.text import excerpt
from trimtab.export import Written
from trimtab.models.kept_model import KeptModel

_METHODS = {"lora": "LoRA", "qlora": "QLoRA", "full": "full tuning"}


def base_name(kept: KeptModel) -> str:
    """A hub id or a path, with any `${VARIABLE}` as the recipe wrote it."""
    written = kept.run.settings.model
    if kept.base is None or ("${" in written and kept.start is kept.base):
        return written
    return kept.run.secrets.hide(kept.base.name)


def loading_lines(kept: KeptModel, loader: str) -> tuple[str, ...]:
    """`loader` is the class for a model of text. The one for images loads an adapter's folder too."""
    if kept.architecture.takes_images:
        loader = "transformers.AutoModelForImageTextToText"
    reader = "processor = transformers.AutoProcessor" if kept.codec.vision else "tokenizer = transformers.AutoTokenizer"
    return f'model = {loader}.from_pretrained(".")', f'{reader}.from_pretrained(".")'


def model_card(kept: KeptModel, written: Written) -> str:
    run, tuning, name = kept.run, kept.run.settings.tuning, base_name(kept)
    commit = kept.base and kept.base.commit
    on_hub = commit and not Path(name).is_absolute() and "${" not in name
    name = name if on_hub else PureWindowsPath(name).name  # It splits at either kind of slash.
    method = _METHODS[tuning.method] + (f" of rank {tuning.rank}" if tuning.rank else "")
    algorithm = run.tree.get("algorithm")
    rows = {
        "Base model": _code(name) + (f" at {_code(commit)}" if commit and on_hub else ""),
        "Algorithm": _code(algorithm.get("name")) if isinstance(algorithm, dict) else "",
        "Tuning": f"{method}, in {tuning.dtype}",
        "Step": str(run.step),
        "Held-out score": _scores(kept),
        "Default system prompt": _code(run.settings.chat.system) if run.settings.chat.system else "",
        "Prompts": "Through the chat template" if kept.codec.has_template else "Raw text",
        "Images": f"The processor is set to a limit of {pixels:,} pixels"
        if (pixels := run.settings.chat.max_pixels)
        else "",
        "Stop tokens": ", ".join(_code(kept.codec.decode([token])) for token in sorted(kept.codec.end_ids)),
        "Stop strings": ", ".join(map(_code, run.settings.sampling.stop)),
    }
    lines = [
        "---",
        *([f"base_model: {json.dumps(name)}"] if on_hub else []),
        f"library_name: {written.library}",
        f"pipeline_tag: {'image-text-to-text' if kept.codec.vision else 'text-generation'}",
        "tags: [trimtab]",
        "---",
        "",
        f"# {_code(name.rpartition('/')[2])}, post-trained",
        "",
        f"This is {written.what}, trained with trimtab. The base model's licence applies to it.",
        "",
        "| | |",
        "|---|---|",
        *(f"| {label} | {value} |" for label, value in rows.items() if value),
        "",
        *(f"{fact}\n" for fact in written.facts),
        "To use it, from this folder:",
        "",
        "```",
        *written.usage,
        "```",
    ]
    return run.secrets.hide("\n".join(lines) + "\n")


def _scores(kept: KeptModel) -> str:
    """Only those under the latest `eval` settings, since others cannot be compared with them."""
    lines = []
    with suppress(OSError):
        lines = list(kept.run.folder.evals.read())
    scores = {line["step"]: line.get("score") for line in lines if line.get("settings") == lines[-1].get("settings")}
    name = f"{_code(lines[-1]['metric'])} " if lines and lines[-1].get("metric") not in (None, "reward") else ""
    moments = {"before training": scores.get(0), "at this step": scores.get(kept.run.step)}
    return ", ".join(
        f"{name}{score:.3f} {moment}" for moment, score in moments.items() if isinstance(score, int | float)
    )


def _code(value: object) -> str:
    """Text that stays text in a table's cell."""
    return "`" + excerpt(str(value), 200).replace("`", "'").replace("|", "\\|") + "`"
