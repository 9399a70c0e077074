"""The recipe's `export` section. Whatever depends on the model or the number of GPUs is checked at export."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator

from trimtab.recipe import fields as f
from trimtab.recipe.fields import key
from trimtab.recipe.validation_errors import Mistake

_Module = Literal["core_attn", "moe_act", "layernorm", "mla_up_proj", "mlp", "moe", "shared_experts"]
_NEEDED_GRANULARITY = {"recompute_modules": "selective", "recompute_method": "full", "recompute_num_layers": "full"}


class MegatronConfig(f.Section):
    """The `export.megatron` section. The keys have Megatron's own names."""

    tensor_model_parallel_size: f.Count = key(1, "The tensor-parallel size. It must divide the attention heads.")
    pipeline_model_parallel_size: f.Count = key(
        1, "The number of pipeline stages. It must divide the number of layers."
    )
    virtual_pipeline_model_parallel_size: f.Count | None = key(
        None, "The number of interleaved chunks of layers in each pipeline stage, which shrink the pipeline bubble."
    )
    expert_model_parallel_size: f.Count = key(1, "The number of GPUs that an MoE model's experts are divided among.")
    expert_tensor_parallel_size: f.Count | None = key(
        None, "The tensor-parallel size within each expert. The default is `tensor_model_parallel_size`."
    )
    context_parallel_size: f.Count = key(1, "The number of GPUs that each sequence is split over.")
    sequence_parallel: bool = key(True, "Split the activations of the norm layers over the tensor-parallel GPUs.")
    use_distributed_optimizer: bool = key(True, "Shard the optimizer state over the data-parallel GPUs.")
    dist_checkpointing_path: f.NonEmptyStr | None = key(
        None,
        "The model as a distributed Megatron checkpoint on the training machine. By default, `model` is converted.",
    )
    param_offload: bool = key(False, "Offload the weights to host memory while they are not in use.")
    optimizer_offload: bool = key(False, "Offload the optimizer state to host memory.")
    recompute_granularity: Literal["selective", "full"] | None = key(
        None, "Activation checkpointing, which is off by default. `selective` recomputes modules, `full` whole layers."
    )
    recompute_modules: Annotated[tuple[_Module, ...], BeforeValidator(f.as_list)] | None = key(
        None, "The modules that `selective` recomputes. The default is `core_attn`."
    )
    recompute_method: Literal["uniform", "block"] | None = key(
        None,
        "With `full`: `uniform` (the default) recomputes all layers in groups, and `block` each stage's first ones.",
    )
    recompute_num_layers: f.Count | None = key(None, "With `full`: the layers per group or block. The default is 1.")

    def _mistakes(self) -> Iterator[Mistake]:
        for name, needed in _NEEDED_GRANULARITY.items():
            if getattr(self, name) is not None and self.recompute_granularity != needed:
                yield Mistake(name, f"has no use unless recompute_granularity is {needed}.", "Set that, or remove it.")
        if self.recompute_modules == ():
            yield Mistake("recompute_modules", "is empty.", "Name a module, or remove it.")
        if (self.virtual_pipeline_model_parallel_size or 1) > 1 and self.pipeline_model_parallel_size == 1:
            remedy = "Raise pipeline_model_parallel_size."
            yield Mistake("virtual_pipeline_model_parallel_size", "needs several pipeline stages.", remedy)


class ExportConfig(f.Section):
    """The `export` section, which only `trimtab export` reads."""

    megatron: MegatronConfig | None = key(
        None, "Makes verl and Trinity-RFT train with [Megatron](trainers.md#megatron). slime always uses Megatron."
    )
