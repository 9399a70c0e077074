"""Writes an export's model card, with the code that loads the model. The card names no path of this machine."""

from pathlib import Path, PureWindowsPath

from trimtab.core.text import excerpt, plural
from trimtab.export import ModelExport
from trimtab.export.card_metadata import card_metadata
from trimtab.export.trained_model import TrainedModel
from trimtab.models.files import ModelFiles, read_json
from trimtab.models.spec import ModelSpec
from trimtab.recipe.yaml_io import dump_yaml
from trimtab.runs.files import to_json, write_atomically
from trimtab.runs.stages import STAGES_FILE, Stage, earlier_stages, stage_of_run, stages_to_json
from trimtab.tokenization.chat_tokenizer import ChatTokenizer


def write_model_card(trained: TrainedModel, export: ModelExport, folder: Path) -> None:
    """Write the model card, and the stages of training for the card of any run that starts from this export."""
    run, start_folder = trained.run, trained.start.folder if trained.start else None
    stages = [*earlier_stages(run.folder, start_folder), stage_of_run(run.folder, run.step)]
    write_atomically(folder / "README.md", run.secrets.hide(_card_text(trained, export, stages)))
    write_atomically(folder / STAGES_FILE, to_json(run.secrets.hide(stages_to_json(stages)), indent=2))


def base_model_and_commit(trained: TrainedModel) -> tuple[str, str | None]:
    """Return the base model's Hub id if it is known, or else its path. A `${VARIABLE}` is left as the recipe has it."""
    in_recipe, base = trained.run.settings.model, trained.base
    if base is None:
        return in_recipe, None
    name, commit = base.on_hub or (base.name, None)
    is_from_variable = "${" in in_recipe and trained.start is base and name == base.name
    return in_recipe if is_from_variable else trained.run.secrets.hide(name), commit


def usage_lines(trained: TrainedModel, *, is_adapter: bool) -> tuple[str, ...]:
    """Return the Python code that loads an export from its own folder."""
    spec = trained.spec
    loader = f"transformers.{spec.loader_name}"
    options = f', dtype="{trained.tuning.dtype}"{attention_argument(spec)}'  # The base may be stored in another dtype.
    if not is_adapter:
        lines = [f'model = {loader}.from_pretrained(".")']
    elif (size := resized_vocabulary(trained.frozen, spec)) or is_dora(trained.adapter):
        lines = [
            'config = peft.PeftConfig.from_pretrained(".")',
            f"model = {loader}.from_pretrained(config.base_model_name_or_path, revision=config.revision{options})",
            *([f"model.resize_token_embeddings({size})"] if size else []),
            'model = peft.PeftModel.from_pretrained(model, ".")',
        ]
    else:  # transformers' class for vision models can load an adapter's folder too.
        adapter_loader = "peft.AutoPeftModelForCausalLM" if spec.loader_name == "AutoModelForCausalLM" else loader
        lines = [f'model = {adapter_loader}.from_pretrained("."{options})']
    if is_adapter and base_lacks_end_tokens(trained.frozen, spec, trained.tokenizer):
        lines.append('model.generation_config = transformers.GenerationConfig.from_pretrained(".")')
    name = "processor" if trained.tokenizer.vision else "tokenizer"
    return *lines, f'{name} = transformers.Auto{name.title()}.from_pretrained(".")'


def is_dora(start: ModelFiles | None) -> bool:
    """Whether a run began from a DoRA adapter. transformers loads one without its magnitudes, so peft must."""
    return bool(start and (start.adapter_config or {}).get("use_dora"))


def attention_argument(spec: ModelSpec) -> str:
    """Return what to append to `from_pretrained`'s arguments for an adapter, whose base model has its own config."""
    return f', attn_implementation="{attention}"' if (attention := spec.stock_attention) else ""


def base_lacks_end_tokens(base: ModelFiles, spec: ModelSpec, tokenizer: ChatTokenizer) -> bool:
    """Whether `generate`, under the base model's settings, would run past a token at which training stopped."""
    path = base.folder / "generation_config.json"
    ends = read_json(path).get("eos_token_id") if path.is_file() else getattr(spec.text_config, "eos_token_id", None)
    return not tokenizer.end_ids <= set(ends if isinstance(ends, list) else [ends])


def resized_vocabulary(base: ModelFiles, spec: ModelSpec) -> int | None:
    """Return the size to give the base model's embeddings before the adapter is loaded, or None if they have it."""
    config, size = read_json(base.folder / "config.json"), spec.text_config.vocab_size
    return size if size != config.get("text_config", config).get("vocab_size", size) else None


def _card_text(trained: TrainedModel, export: ModelExport, stages: list[Stage]) -> str:
    settings, tokenizer = trained.run.settings, trained.tokenizer
    stage, is_only_stage = stages[-1], len(stages) == 1
    name, commit = base_model_and_commit(trained)
    is_on_hub = bool(commit) and not Path(name).is_absolute() and "${" not in name
    if not is_on_hub and is_only_stage:
        name = PureWindowsPath(name).name  # It splits at either kind of slash.
    elif not is_on_hub:  # The run's own base model may be an earlier stage's result, which no reader has.
        name, commit = stages[0].start, stages[0].commit
        is_on_hub = bool(commit) and export.library != "peft"
    from_adapter = is_only_stage and trained.adapter is not None
    scores = _scores(stage, "with the starting adapter" if from_adapter else "before training", "at this step")
    pixels = settings.chat.max_pixels
    rows = {
        "Base model": _code(name) + (f" at {_code(commit)}" if is_on_hub else ""),
        "Starting adapter": _code(stage.start) if from_adapter else "",
        "Algorithm": ", then ".join(_code(earlier.algorithm) for earlier in stages if earlier.algorithm),
        "Tuning": stage.tuning,
        "Step": str(trained.run.step),
        "Score" if stage.on_training_rows else "Held-out score": scores if is_only_stage else "",
        "Default system prompt": _code(settings.chat.system) if settings.chat.system else "",
        "Prompts": "Through the chat template" if tokenizer.has_template else "Raw text",
        "Images": f"The processor is set to a limit of {pixels:,} pixels" if pixels else "",
        "Stop tokens": ", ".join(_code(tokenizer.decode([token])) for token in sorted(tokenizer.end_ids)),
        "Stop strings": ", ".join(map(_code, settings.sampling.stop)),
    }
    metadata = card_metadata(trained, export, stages, hub_base=name if is_on_hub else None)
    lines = [
        f"---\n{dump_yaml(metadata)}---\n",
        f"# {_code(name.rpartition('/')[2])}, post-trained\n",
        f"This is {export.description}, trained with trimtab. The base model's license applies to it.\n",
        "| | |\n|---|---|",
        *(f"| {label} | {value} |" for label, value in rows.items() if value),
        "",
        *([] if is_only_stage else _stage_table(stages)),
        *([] if export.is_as_scored or not scores else ["The score is that of the weights before this export.\n"]),
        *(f"{fact}\n" for fact in export.facts),
        "To use it, from this folder:\n\n```",
        *export.usage,
        "```\n",
    ]
    return "\n".join(lines)


def _stage_table(stages: list[Stage]) -> list[str]:
    lines = ["It was trained in stages, each starting from the last. Each has its own held-out rows and score.", ""]
    lines += ["| Stage | Algorithm | Tuning | Steps | Held-out score |", "|---|---|---|---|---|"]
    for number, stage in enumerate(stages, 1):
        scores = _scores(stage, "before this stage", "after it") or "Not measured"
        steps = "Unknown" if stage.step is None else stage.step
        lines.append(f"| {number} | {_code(stage.algorithm)} | {_code(stage.tuning)} | {steps} | {scores} |")
    return [*lines, ""]


def _scores(stage: Stage, before_label: str, after_label: str) -> str:
    scores = {before_label: stage.score_before, after_label: stage.score_after}
    if not (text := ", ".join(f"{score:.3f} {label}" for label, score in scores.items() if score is not None)):
        return ""
    if stage.metric in (None, "reward"):
        metric = f"Mean reward ({', '.join(map(_code, stage.rewards))})" if stage.rewards else "Mean reward"
    else:
        metric = _code(stage.metric)
    rows = f" on {plural(stage.scored_rows, 'row')}" if stage.scored_rows else ""
    return f"{metric}{rows}: {text}" + (" (on training rows, not held-out ones)" if stage.on_training_rows else "")


def _code(value: object) -> str:
    """Format a value as inline code that cannot break out of a table's cell."""
    return "`" + excerpt(str(value), 200).replace("`", "'").replace("|", "\\|") + "`"
