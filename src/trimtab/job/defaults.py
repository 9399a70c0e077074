"""The defaults of `tuning` that depend on the model's files."""

from typing import Any

from trimtab.core.errors import InputError
from trimtab.models.files import ModelFiles, read_json
from trimtab.recipe.schema import Tuning

_ADAPTER_KEYS = {"rank": "r", "alpha": "lora_alpha", "targets": "target_modules", "train_modules": "modules_to_save"}
_OVERFLOWING_FAMILIES = ("gemma", "glm4", "gpt_oss", "plamo")
"""Parts of a `model_type`. These were trained in bfloat16, and their activations outgrow float16."""


def overflows_float16(files: ModelFiles) -> bool:
    """Return whether the model, or the decoder inside it, is of a family that is known to overflow in float16."""
    config = read_json(files.root.folder / "config.json")
    model_types = [
        str(part.get("model_type")) for part in (config, config.get("text_config")) if isinstance(part, dict)
    ]
    return any(family in model_type for model_type in model_types for family in _OVERFLOWING_FAMILIES)


def stored_quantization(files: ModelFiles) -> dict[str, Any] | None:
    """Return the `quantization_config` of a model that is stored quantised, or of an adapter's base that is."""
    config = read_json(files.root.folder / "config.json")
    return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")


def refuse_full_tuning_of_quantised(key: str, files: ModelFiles, tuning: Tuning) -> None:
    if tuning.method == "full" and stored_quantization(files):
        raise InputError(
            f"{key}: {files.root.name} is stored quantised, and tuning.method: full needs the original weights. "
            "Name the unquantised model, or set tuning.method to lora."
        )


def rewrites_its_base(init_lora_weights: object) -> bool:
    """Return whether peft changes the base model's weights as it loads an adapter with this setting, as for PiSSA."""
    return isinstance(init_lora_weights, str) and init_lora_weights not in ("gaussian", "eva", "orthogonal")


def settle_tuning(tuning: Tuning, files: ModelFiles) -> Tuning:
    if tuning.method == "full":
        return tuning
    if tuning.method == "qlora" and (files.adapter_config or {}).get("use_dora"):
        raise InputError("tuning.method: a DoRA adapter cannot be trained on a 4-bit base. Use lora.")
    if files.adapter_config is not None:
        return _continued(tuning, files.adapter_config)
    rank = tuning.rank or 16
    return tuning.model_copy(update={"rank": rank, "alpha": tuning.alpha or 2.0 * rank})


def _continued(tuning: Tuning, adapter: dict[str, Any]) -> Tuning:
    for ours, theirs in _ADAPTER_KEYS.items():
        wanted, actual = getattr(tuning, ours), adapter.get(theirs)
        same = set(wanted) == set(actual or ()) if isinstance(wanted, tuple) else wanted in (None, actual)
        if not same:
            raise InputError(
                f"tuning.{ours}: the adapter in `model` is trained on as it is, and has {actual}. Remove this key."
            )
    return tuning.model_copy(update={"rank": adapter["r"], "alpha": float(adapter["lora_alpha"])})
