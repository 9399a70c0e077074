"""The recipe's `export` section. What depends on the model or the GPU count is checked when a job is exported."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

from trimtab.recipe import fields as f
from trimtab.recipe.fields import key

Recomputed = Literal["core_attn", "moe_act", "layernorm", "mla_up_proj", "mlp", "moe", "shared_experts"]


class MegatronConfig(f.Section):
    tensor_model_parallel_size: f.Count = key(1, "GPUs that share each layer. It must divide the attention heads.")
    pipeline_model_parallel_size: f.Count = key(1, "Pipeline stages. It must divide the layers.")
    virtual_pipeline_model_parallel_size: f.Count | None = key(
        None, "Interleaved chunks of layers in each stage, which shorten the pipeline's idle time."
    )
    expert_model_parallel_size: f.Count = key(1, "GPUs that divide a mixture's experts among them.")
    expert_tensor_parallel_size: f.Count | None = key(
        None, "GPUs that share each expert. By default `tensor_model_parallel_size`."
    )
    context_parallel_size: f.Count = key(1, "GPUs that share each sequence.")
    sequence_parallel: bool = key(True, "Split the norms' activations over the GPUs that share a layer.")
    use_distributed_optimizer: bool = key(True, "Shard the optimizer's state over the data-parallel GPUs.")
    dist_checkpointing_path: f.NonEmptyStr | None = key(
        None, "The model as a sharded Megatron checkpoint, on the machine that trains. By default `model` is converted."
    )
    param_offload: bool = key(False, "Keep the weights in the host's memory while they are idle.")
    optimizer_offload: bool = key(False, "Keep the optimizer's state in the host's memory.")
    recompute_granularity: Literal["selective", "full"] | None = key(
        None, "Recompute some modules, or whole layers, in the backward pass. By default nothing."
    )
    recompute_modules: Annotated[tuple[Recomputed, ...], BeforeValidator(f.as_list)] | None = key(
        None, "What `selective` recomputes. By default `core_attn`."
    )
    recompute_method: Literal["uniform", "block"] | None = key(
        None, "With `full`: every layer, in groups (`uniform`, the default), or only the first ones of each stage."
    )
    recompute_num_layers: f.Count | None = key(None, "With `full`: layers in a group, or in the block. By default 1.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        needs = {"recompute_modules": "selective", "recompute_method": "full", "recompute_num_layers": "full"}
        problems = [
            f"{name} has no use unless recompute_granularity is {granularity}. Set that, or remove it"
            for name, granularity in needs.items()
            if getattr(self, name) is not None and self.recompute_granularity != granularity
        ]
        if self.recompute_modules == ():
            problems.append("recompute_modules is empty. Name a module, or remove it")
        if (self.virtual_pipeline_model_parallel_size or 1) > 1 and self.pipeline_model_parallel_size == 1:
            problems.append("virtual_pipeline_model_parallel_size needs a pipeline. Raise pipeline_model_parallel_size")
        if problems:
            raise ValueError(". ".join(problems))
        return self


class ExportConfig(f.Section):
    """Training never reads it."""

    megatron: MegatronConfig | None = key(
        None, "Train with [Megatron](trainers.md#megatron) in verl and Trinity-RFT. slime always does."
    )
