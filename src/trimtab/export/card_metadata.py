"""Collects the metadata that the Hugging Face Hub reads from a model card. What is not known is left out."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from trimtab.export import ModelExport
from trimtab.export.trained_model import TrainedModel
from trimtab.models.files import ModelFiles
from trimtab.recipe.registry import GENERATED_ROWS
from trimtab.runs.stages import Stage

_TIMEOUT_SECONDS = 3
_DATASET = re.compile(r"(?P<id>\w[\w.-]*(/[\w.-]+)?)(:(?P<split>[\w.\[\]:%+-]+))?")
_FRONT_MATTER = re.compile(r"\s*---\s*?\n(.*?)\n---", re.DOTALL)
_LICENSE_FORMS = {"license": r"[a-z0-9.-]+", "license_name": r"[a-z0-9.-]+", "license_link": r"https://\S+"}
"""The Hub refuses a card with other values. A link to a file in the base model's repository would lead nowhere."""


def card_metadata(
    trained: TrainedModel, export: ModelExport, stages: list[Stage], hub_base: str | None
) -> dict[str, Any]:
    """Return the card's metadata. `hub_base` is the id of the base model, if that is on the Hub."""
    data = trained.run.tree.get("data") or {}
    algorithms = [stage.algorithm for stage in stages if stage.algorithm]
    metadata = {
        "base_model": hub_base,
        # A GGUF file is a fine-tune too. "quantized" would say that it is the base model in fewer bits.
        "base_model_relation": hub_base and ("adapter" if export.library == "peft" else "finetune"),
        "library_name": export.library,
        "pipeline_tag": "image-text-to-text" if export.takes_images else "text-generation",
        **(_license(trained.base) if trained.base else {}),
        "tags": list(dict.fromkeys(["trimtab", *algorithms, *export.tags])),
        "datasets": list(dict.fromkeys(dataset["type"] for dataset in _hub_datasets(data.get("train"), "train"))),
        "model-index": _model_index(stages[-1], trained.run.tree) if export.is_as_scored else None,
    }
    return {key: value for key, value in metadata.items() if value}


def _license(base: ModelFiles) -> dict[str, str]:
    """Return the license in the base model's own card, which applies to a fine-tune."""
    path = base.folder / "README.md"
    if base.commit and not path.is_file():
        with suppress(Exception):  # Offline, or the model has no card.
            path = Path(hub.hf_hub_download(base.name, path.name, revision=base.commit, etag_timeout=_TIMEOUT_SECONDS))
    with suppress(OSError, ValueError, TypeError, AttributeError, YAMLError):
        if match := _FRONT_MATTER.match(path.read_text(encoding="utf-8-sig")):
            card = YAML(typ="safe", pure=True).load(match[1])
            values = {key: value for key in _LICENSE_FORMS if isinstance(value := card.get(key), str)}
            values |= {key: values[key].lower() for key in ("license", "license_name") if key in values}
            return {key: value for key, value in values.items() if re.fullmatch(_LICENSE_FORMS[key], value)}
    return {}


def _hub_datasets(sources: Any, default_split: str) -> list[dict[str, str]]:
    """Describe those of a stored recipe's sources that are on the Hub. A local source has an absolute path there."""
    datasets = []
    for source in sources if isinstance(sources, list) else ():
        path = str(source.get("path", "")) if isinstance(source, dict) else ""
        if path not in GENERATED_ROWS and (match := _DATASET.fullmatch(path)):
            split = match["split"] or source.get("split") or default_split
            dataset = {"name": match["id"], "type": match["id"], "config": source.get("subset"), "split": split}
            datasets.append({key: str(value) for key, value in dataset.items() if value})
    return datasets


def _model_index(stage: Stage, recipe: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Return the held-out score, if it is of a whole split of one Hub dataset, so that a reader can repeat it."""
    sources: Any = (recipe.get("data") or {}).get("eval")
    datasets = _hub_datasets(sources, "test")
    if stage.score_after is None or stage.on_training_rows or not datasets or len(sources) != 1:
        return None
    if sources[0].get("limit") or (recipe.get("eval") or {}).get("limit"):
        return None
    metric = {"type": stage.metric or "reward", "value": round(stage.score_after, 4)}
    result = {"task": {"type": "text-generation"}, "dataset": datasets[0], "metrics": [metric]}
    return [{"name": f"{stage.start.rpartition('/')[2]}, post-trained", "results": [result]}]
