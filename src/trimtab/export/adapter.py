"""`--to adapter`: the trained weights alone, as peft loads them."""

from pathlib import Path

from safetensors.torch import save_file

from trimtab.core.errors import InputError
from trimtab.export import Written
from trimtab.export.base_weights import BaseWeights
from trimtab.export.card import base_name, loading_lines
from trimtab.export.text_files import write_text_files
from trimtab.export.trained_model import TrainedModel
from trimtab.models.adapter_embeddings import frozen_embeddings
from trimtab.models.pretrained import adapter_state


def write_adapter(kept: TrainedModel, folder: Path, dtype: str | None) -> Written:
    if not kept.has_adapter:
        raise InputError("--to adapter: this run tuned every weight, so it has no adapter. Use --to hf.")
    if dtype not in (None, "float32"):
        raise InputError("--dtype: applies to merged weights, and an adapter stays in float32. Leave it out.")
    tuned = kept.tuned(kept.spec.skeleton())
    trained = {id(tuned.get_parameter(name)): read for name, read in kept.trained_weights(tuned).items()}
    state = adapter_state(tuned)
    tensors = {key: trained[id(tensor)]() for key, tensor in state.items() if id(tensor) in trained}
    # peft also expects the buffers of modules that were trained whole, which are the base model's.
    if buffers := {key.removeprefix("base_model.model."): key for key in state.keys() - tensors.keys()}:
        for group in BaseWeights(kept.frozen, kept.spec).groups:
            if group.names & buffers.keys():
                tensors |= {buffers[name]: tensor for name, tensor in group.read().items() if name in buffers}
    tensors |= {key: read() for key, read in frozen_embeddings(kept.adapter, tuned).items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})

    config = tuned.peft_config["default"]
    config.base_model_name_or_path, config.revision, config.inference_mode = base_name(kept), kept.frozen.commit, True
    config.save_pretrained(folder)
    write_text_files(kept, folder)

    warnings = []
    if not kept.frozen.commit or "${" in base_name(kept):
        warnings.append(
            "adapter_config.json names the base model as this machine knows it. Elsewhere, load the base first and "
            "use peft.PeftModel.from_pretrained, or export --to hf."
        )
    quantized = "It was trained on a base in 4 bits (NF4, double quantization), and does best on one."
    return Written(
        what=f"a LoRA adapter of rank {config.r}",
        library="peft",
        usage=loading_lines(kept, "peft.AutoPeftModelForCausalLM", is_adapter=True),
        facts=(quantized,) if kept.run.settings.tuning.method == "qlora" else (),
        warnings=tuple(warnings),
    )
