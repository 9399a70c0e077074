"""The model card. It names no file of the machine that made it."""

import json
from pathlib import Path, PureWindowsPath

from trimtab.core.text import excerpt
from trimtab.export import Written
from trimtab.export.trained_model import TrainedModel
from trimtab.models.files import ModelFiles, read_json
from trimtab.models.spec import ModelSpec
from trimtab.runs.files import to_json, write_atomically
from trimtab.runs.stages import STAGES_FILE, Stage, earlier_stages, stage_of_run, stages_to_json
from trimtab.tokenization.chat_tokenizer import ChatTokenizer


def base_name(kept: TrainedModel) -> str:
    """A hub id or a path, with any `${VARIABLE}` as the recipe wrote it."""
    written = kept.run.settings.model
    if kept.base is None or ("${" in written and kept.start is kept.base):
        return written
    return kept.run.secrets.hide(kept.base.name)


def usage_lines(kept: TrainedModel, loader: str, *, is_adapter: bool = False) -> tuple[str, ...]:
    """`loader` is the class for a model of text. The one for images loads an adapter's folder too."""
    if kept.spec.takes_images:
        loader = "transformers.AutoModelForImageTextToText"
    reader = (
        "processor = transformers.AutoProcessor" if kept.tokenizer.vision else "tokenizer = transformers.AutoTokenizer"
    )
    if not is_adapter:
        return f'model = {loader}.from_pretrained(".")', f'{reader}.from_pretrained(".")'
    attention = attention_argument(kept.spec)
    lines = [f'model = {loader}.from_pretrained("."{attention})']
    if size := resized_vocabulary(kept.frozen, kept.spec):
        loader = loader.replace("peft.AutoPeftModel", "transformers.AutoModel")
        lines = [
            'config = peft.PeftConfig.from_pretrained(".")',
            f"model = {loader}.from_pretrained(config.base_model_name_or_path, revision=config.revision{attention})",
            f"model.resize_token_embeddings({size})",
            'model = peft.PeftModel.from_pretrained(model, ".")',
        ]
    if base_lacks_end_tokens(kept.frozen, kept.spec, kept.tokenizer):
        lines.append('model.generation_config = transformers.GenerationConfig.from_pretrained(".")')
    return *lines, f'{reader}.from_pretrained(".")'


def write_card(kept: TrainedModel, written: Written, folder: Path) -> None:
    """Write the model card, and the stages of training for the card of any run that starts from this export."""
    run = kept.run
    stages = [
        *earlier_stages(run.folder, kept.start.folder if kept.start else None),
        stage_of_run(run.folder, run.step),
    ]
    write_atomically(folder / "README.md", _model_card(kept, written, stages))
    write_atomically(folder / STAGES_FILE, to_json(run.secrets.hide(stages_to_json(stages)), indent=2))


def _model_card(kept: TrainedModel, written: Written, stages: list[Stage]) -> str:
    run, name, own, is_first = kept.run, base_name(kept), stages[-1], len(stages) == 1
    commit = kept.base and kept.base.commit
    on_hub = bool(commit) and not Path(name).is_absolute() and "${" not in name
    name = name if on_hub else PureWindowsPath(name).name  # It splits at either kind of slash.
    if not (on_hub or is_first):  # The run's own base may be an earlier stage's result, which no reader has.
        name, commit = stages[0].start, stages[0].commit
        on_hub = bool(commit) and written.library != "peft"
    from_adapter = is_first and kept.adapter is not None
    before = "with the starting adapter" if from_adapter else "before training"
    rows = {
        "Base model": _code(name) + (f" at {_code(commit)}" if commit and on_hub else ""),
        "Starting adapter": _code(own.start) if from_adapter else "",
        "Algorithm": ", then ".join(_code(stage.algorithm) for stage in stages if stage.algorithm),
        "Tuning": own.tuning,
        "Step": str(run.step),
        "Score" if own.on_training_rows else "Held-out score": _scores(own, before, "at this step") if is_first else "",
        "Default system prompt": _code(run.settings.chat.system) if run.settings.chat.system else "",
        "Prompts": "Through the chat template" if kept.tokenizer.has_template else "Raw text",
        "Images": f"The processor is set to a limit of {pixels:,} pixels"
        if (pixels := run.settings.chat.max_pixels)
        else "",
        "Stop tokens": ", ".join(_code(kept.tokenizer.decode([token])) for token in sorted(kept.tokenizer.end_ids)),
        "Stop strings": ", ".join(map(_code, run.settings.sampling.stop)),
    }
    lines = [
        "---",
        *([f"base_model: {json.dumps(name)}"] if on_hub else []),
        f"library_name: {written.library}",
        f"pipeline_tag: {'image-text-to-text' if kept.tokenizer.vision else 'text-generation'}",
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
        *_stage_table(stages),
        *(f"{fact}\n" for fact in written.facts),
        "To use it, from this folder:",
        "",
        "```",
        *written.usage,
        "```",
    ]
    return run.secrets.hide("\n".join(lines) + "\n")


def _stage_table(stages: list[Stage]) -> list[str]:
    """Nothing for a single stage, whose scores stand with the other facts."""
    if len(stages) == 1:
        return []
    lines = ["It was trained in stages, each starting from the last. Each has its own held-out rows and score.", ""]
    lines += ["| Stage | Algorithm | Tuning | Steps | Held-out score |", "|---|---|---|---|---|"]
    for number, stage in enumerate(stages, 1):
        scores = _scores(stage, "before this stage", "after it") or "Not measured"
        steps = "Unknown" if stage.step is None else stage.step
        lines.append(f"| {number} | {_code(stage.algorithm)} | {_code(stage.tuning)} | {steps} | {scores} |")
    return [*lines, ""]


def _scores(stage: Stage, before: str, after: str) -> str:
    """`before` and `after` are the words for the two moments."""
    name = f"{_code(stage.metric)} " if stage.metric not in (None, "reward") else ""
    scores = {before: stage.score_before, after: stage.score_after}
    words = ", ".join(f"{name}{score:.3f} {moment}" for moment, score in scores.items() if score is not None)
    return f"{words} (on training rows, not held-out ones)" if words and stage.on_training_rows else words


def _code(value: object) -> str:
    """Text that stays text in a table's cell."""
    return "`" + excerpt(str(value), 200).replace("`", "'").replace("|", "\\|") + "`"


def attention_argument(spec: ModelSpec) -> str:
    """The text to append to `from_pretrained`'s arguments. It is empty for most models."""
    return f', attn_implementation="{attention}"' if (attention := spec.stock_attention) else ""


def base_lacks_end_tokens(base: ModelFiles, spec: ModelSpec, tokenizer: ChatTokenizer) -> bool:
    """Whether `generate`, under the base model's settings, would run past a token at which training stopped."""
    path = base.folder / "generation_config.json"
    ends = read_json(path).get("eos_token_id") if path.is_file() else getattr(spec.text_config, "eos_token_id", None)
    return not tokenizer.end_ids <= set(ends if isinstance(ends, list) else [ends])


def resized_vocabulary(base: ModelFiles, spec: ModelSpec) -> int | None:
    """The size that the base's embeddings must be given before the adapter is loaded. None if they have it."""
    config, size = read_json(base.folder / "config.json"), spec.text_config.vocab_size
    return size if size != config.get("text_config", config).get("vocab_size", size) else None
