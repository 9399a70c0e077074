"""verl: Hydra overrides of its `ppo_trainer`, which refuses a key that it does not know."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from trimtab.export.trainers import megatron
from trimtab.export.trainers.compatibility import CompatibilityReport, review_for_ray_trainers, review_held_out_sampling
from trimtab.export.trainers.files import parts, write_rewards
from trimtab.export.trainers.job import NO_LIMIT, ExportedJob, ExternalTrainer, narrows
from trimtab.export.trainers.launch import (
    HYDRA_FUNCTION,
    MODEL,
    Live,
    find_model,
    here,
    hydra_override,
    write_arguments,
    write_launch,
)
from trimtab.export.trainers.layout import Engines
from trimtab.export.trainers.megatron import ModelShape
from trimtab.export.trainers.prompts import Prompts
from trimtab.recipe.algorithm import OptimizerConfig

_AVERAGES = {"token": "token-mean", "sequence": "seq-mean-token-mean", "constant": "seq-mean-token-sum-norm"}
_ROWS_AT_A_TIME = 4096


def review_recipe(review: CompatibilityReport, shape: ModelShape) -> None:
    review_for_ray_trainers(review)
    review_fsdp_optimizers(review)
    recipe, algorithm = review.recipe, review.recipe.algorithm
    review.lack("sampling.min_p", "has no min-p", 0.0)
    review.lack("sampling.stop", "has no stop strings", ())
    review.lack("algorithm.mask_truncated", "cannot mask completions that were cut off", False)
    if recipe.export.megatron:
        review.lack("tuning.targets", "gives Megatron's joined layers other names")
    if algorithm.resample:
        review.allow("algorithm.resample.metric", ["reward"], "is set to compare whole rewards", "reward")
        fact = "samples until a step is full, with no limit, so it never ends a step in which no group has signal"
        review.note("algorithm.resample.max_rounds", fact, algorithm.resample.max_rounds > 1)
    review.note("algorithm.kl_estimator", "caps k3 at 10", algorithm.needs_reference and algorithm.kl_estimator == "k3")
    review.note("algorithm.importance_cap", "is told not to correct, under top-p or top-k", narrows(recipe.sampling))
    review.note("reward", "counts a completion that nothing scored as 0, and does not leave it out")
    review_held_out_sampling(review, ("temperature", "top_p", "top_k"))


def review_fsdp_optimizers(review: CompatibilityReport) -> None:
    """Trinity-RFT trains with verl's engines too."""
    for key in () if review.recipe.export.megatron else ("optimizer", "algorithm.critic.optimizer"):
        review.allow(f"{key}.schedule", ("constant", "cosine"), "has no linear schedule under FSDP", "cosine")
        review.note(f"{key}.weight_decay", "also decays norms and biases", review.value(f"{key}.weight_decay"))


def write(job: ExportedJob, folder: Path) -> None:
    assert job.prompts
    for part in parts(job):
        _write_parquet(job.prompts, part, folder / "data" / f"{part}.parquet")
    write_rewards(job, folder, "verl_reward.py", scales_for_leave_one_out=False)
    words = ["model_engine=megatron"] if job.layout.megatron else []
    words += [hydra_override(key, value) for key, value in _flat(_settings(job, job.prompts))]
    write_arguments(folder, words, [HYDRA_FUNCTION])
    command = 'exec python3 -m verl.trainer.main_ppo "${ARGUMENTS[@]}" "$@"'
    write_launch(folder, [*find_model(job), "source ./config.sh", command])


def optimizer_settings(job: ExportedJob, optimizer: OptimizerConfig, updates_per_step: int = 1) -> dict[str, Any]:
    settings = {
        "lr": optimizer.lr,
        "lr_warmup_steps": job.warmup(optimizer) * updates_per_step,
        "weight_decay": optimizer.weight_decay,
        "betas": optimizer.betas,
        "clip_grad": optimizer.max_grad_norm or NO_LIMIT,
    }
    if not job.layout.megatron:
        return settings | {"lr_scheduler_type": optimizer.schedule, "min_lr_ratio": 0.0}
    betas = dict(zip(("adam_beta1", "adam_beta2"), optimizer.betas, strict=True))  # `betas` never reaches Megatron.
    return settings | {"lr_decay_style": optimizer.schedule, "override_optimizer_config": betas}


def _settings(job: ExportedJob, prompts: Prompts) -> dict[str, Any]:
    recipe, algorithm, layout = job.recipe, job.recipe.algorithm, job.layout
    reward = {"path": here("trimtab_reward.py")}
    settings: dict[str, Any] = {
        "data": _data(job, prompts),
        "algorithm": _algorithm(job),
        "actor_rollout_ref": {"model": _model(job, MODEL), "actor": _actor(job), "rollout": _rollout(job)},
        "reward": {
            "custom_reward_function": reward | {"name": "compute_score"},
            "reward_manager": {"source": "importlib", "name": "Manager", "module": reward},
        },
        "trainer": {
            "project_name": "trimtab",
            "experiment_name": job.name,
            "logger": ["console", *recipe.run.trackers],
            "nnodes": layout.nodes,
            "n_gpus_per_node": layout.per_node,
            "total_training_steps": job.steps,
            "total_epochs": job.steps,  # It stops at whichever comes first, and an epoch has a step at least.
            "critic_warmup": algorithm.critic.warmup_steps + 1 if algorithm.critic else 0,  # The policy's first step.
            "val_before_train": job.evaluates,
            "test_freq": (recipe.eval.every or job.steps) if job.evaluates else -1,
            "save_freq": recipe.run.save_every,
            "max_actor_ckpt_to_keep": recipe.run.keep,
            "max_critic_ckpt_to_keep": recipe.run.keep,
            "default_local_dir": here("output"),
        },
    }
    if algorithm.needs_reference:
        reference = _engine(job)
        for name in ("optimizer_offload", "override_transformer_config", "use_distributed_optimizer"):
            reference.pop(name, None)
        settings["actor_rollout_ref"]["ref"] = {"megatron" if layout.megatron else "fsdp_config": reference}
    if critic := algorithm.critic:
        settings["critic"] = _learner(job, critic.optimizer, "fsdp") | {
            "model": _model(job, Live(critic.model) if critic.model else MODEL),
            "cliprange_value": critic.value_clip,
        }
        if critic.model and layout.megatron:
            settings["critic"]["megatron"] |= {"use_dist_checkpointing": False, "dist_checkpointing_path": None}
    return settings


def _data(job: ExportedJob, prompts: Prompts) -> dict[str, Any]:
    return {
        "train_files": here("data/train.parquet"),
        "val_files": here(f"data/{parts(job)[-1]}.parquet"),  # It loads some, even if it never evaluates.
        "val_max_samples": -1 if job.evaluates else 1,
        "train_batch_size": job.recipe.algorithm.rows_per_step,
        "max_prompt_length": prompts.limit,
        "max_response_length": job.recipe.sampling.max_new_tokens,
        "filter_overlong_prompts": not prompts.are_counted,
        "seed": job.seed,
        "trust_remote_code": job.recipe.trust_remote_code,
        "apply_chat_template_kwargs": job.recipe.chat.template_args,
    }


def _algorithm(job: ExportedJob) -> dict[str, Any]:
    algorithm = job.recipe.algorithm
    correction = None if narrows(job.recipe.sampling) else "token"
    settings: dict[str, Any] = {
        "adv_estimator": "gae" if algorithm.critic else "rloo" if algorithm.advantage == "leave_one_out" else "grpo",
        "norm_adv_by_std_in_grpo": algorithm.advantage == "standardized",
        "rollout_correction": {"rollout_is": correction, "rollout_is_threshold": algorithm.importance_cap},
        "use_kl_in_reward": algorithm.kl_in_reward is not None,
    }
    if kl := algorithm.kl_in_reward:
        adapts = {"type": "adaptive", "target_kl": kl.target, "horizon": kl.horizon or 10_000} if kl.target else {}
        settings |= {"kl_penalty": algorithm.kl_estimator, "kl_ctrl": {"kl_coef": kl.coef, **adapts}}
    if algorithm.resample and algorithm.resample.max_rounds > 1:
        settings["filter_groups"] = {"enable": True, "metric": "unshaped"}
    return settings | ({"gamma": algorithm.critic.gamma, "lam": algorithm.critic.lam} if algorithm.critic else {})


def _model(job: ExportedJob, path: Live) -> dict[str, Any]:
    tuning, layout, prompts = job.recipe.tuning, job.layout, job.prompts
    settings: dict[str, Any] = {"path": path, "trust_remote_code": job.recipe.trust_remote_code}
    if prompts and prompts.is_raw:
        start = prompts.start and "{{ bos_token }}"
        settings["custom_chat_template"] = start + "{% for message in messages %}{{ message['content'] }}{% endfor %}"
    elif prompts and job.recipe.chat.template:
        settings["custom_chat_template"] = prompts.template
    alpha = int(tuning.alpha or 0)
    if layout.megatron:
        return settings | ({} if tuning.method == "full" else {"lora": {"rank": tuning.rank, "alpha": alpha}})
    if tuning.method != "full":
        settings |= {"lora_rank": tuning.rank, "lora_alpha": alpha}
        settings["target_modules"] = tuning.targets or "all-linear"
    return settings | {
        "enable_gradient_checkpointing": layout.checkpointing,
        "enable_activation_offload": "activations" in layout.offload,
        "override_config": without_dropout(job),
    }


def without_dropout(job: ExportedJob) -> dict[str, float]:
    config = job.shape.config
    return {name: 0.0 for name, rate in config.items() if name.endswith(("dropout", "pdrop")) and rate}


def _actor(job: ExportedJob) -> dict[str, Any]:
    algorithm = job.recipe.algorithm
    return _learner(job, job.recipe.optimizer, "fsdp_config") | {
        "ppo_mini_batch_size": job.rows_per_update,
        "ppo_epochs": algorithm.passes,
        "use_dynamic_bsz": True,
        "clip_ratio_low": algorithm.clip_low,
        "clip_ratio_high": algorithm.clip_high,
        "clip_ratio_c": NO_LIMIT,
        "policy_loss": {"loss_mode": "gspo" if algorithm.ratio == "sequence" else "vanilla"},
        "loss_agg_mode": _AVERAGES[algorithm.loss_average],
        "loss_scale_factor": job.recipe.sampling.max_new_tokens if algorithm.loss_average == "constant" else None,
        "entropy_coeff": algorithm.entropy_coef,
        "use_kl_loss": algorithm.kl_coef > 0,
        "kl_loss_coef": algorithm.kl_coef,
        "kl_loss_type": job.kl_loss_estimator,
        "freeze_vision_tower": True,
        "data_loader_seed": job.seed,
    }


def _learner(job: ExportedJob, optimizer: OptimizerConfig, fsdp_key: str) -> dict[str, Any]:
    """The critic inherits none of this from the actor."""
    layout = job.layout
    sharers = layout.megatron.context_parallel_size if layout.megatron else layout.sequence_parallel
    settings = {
        "optim": optimizer_settings(job, optimizer),
        "ppo_max_token_len_per_gpu": -(-layout.micro_batch_tokens // sharers),
    }
    if layout.megatron:
        return settings | {"megatron": _engine(job)}
    ulysses = {"ulysses_sequence_parallel_size": layout.sequence_parallel}
    return settings | {"strategy": "fsdp2", fsdp_key: _engine(job) | ulysses} | (ulysses if fsdp_key != "fsdp" else {})


def _engine(job: ExportedJob) -> dict[str, Any]:
    layout, dtype = job.layout, job.recipe.tuning.dtype
    if not (sizes := layout.megatron):
        offload = {"param_offload": "weights" in layout.offload, "optimizer_offload": "optimizer" in layout.offload}
        precision = {"mixed_precision": {"param_dtype": "fp16"}} if dtype == "float16" else {}
        return offload | {"offload_policy": layout.on_host, "dtype": dtype, "seed": job.seed} | precision
    path = sizes.dist_checkpointing_path
    return megatron.parallel_sizes(sizes) | {
        "param_offload": sizes.param_offload,
        "optimizer_offload": sizes.optimizer_offload,
        "use_distributed_optimizer": sizes.use_distributed_optimizer,
        "use_dist_checkpointing": path is not None,
        "dist_checkpointing_path": path and Live(path),
        "override_transformer_config": megatron.recomputation(sizes),
        "dtype": dtype,
        "seed": job.seed,
    }


def _rollout(job: ExportedJob) -> dict[str, Any]:
    recipe, held_out = job.recipe, job.held_out_sampling
    drawing, validating = (
        {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k or -1}
        for sampling in (recipe.sampling, held_out)
    )
    has_adapter = recipe.tuning.method != "full"
    return drawing | {
        "name": "vllm",
        "n": recipe.algorithm.group_size,
        "dtype": recipe.tuning.dtype,
        "seed": job.seed,
        "tensor_model_parallel_size": job.layout.sampler_parallel,
        "max_model_len": job.longest,
        "load_format": "safetensors" if has_adapter else "dummy",  # Only an adapter is sent to the engine.
        "val_kwargs": validating | {"do_sample": held_out.temperature > 0, "n": recipe.eval.samples},
    }


def _flat(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Keys that verl's YAML leaves open need a +."""
    for name, value in tree.items():
        if name in ("apply_chat_template_kwargs", "override_config", "override_optimizer_config"):
            yield from ((f"+{prefix}{name}.{key}", item) for key, item in value.items())
        elif name == "mixed_precision":
            yield f"+{prefix}{name}", value
        elif isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _write_parquet(prompts: Prompts, part: str, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    text = pa.string()
    schema = pa.schema(
        {
            "prompt": pa.list_(pa.struct({"role": text, "content": text})),
            "data_source": text,
            "reward_model": pa.struct({"ground_truth": text}),
            "extra_info": pa.struct({"index": pa.int64(), "task": text}),
        }
    )
    rows = (
        {
            "prompt": row.messages,
            "data_source": part,
            "reward_model": {"ground_truth": row.answer},
            "extra_info": {"index": number, "task": row.task},
        }
        for number, row in enumerate(prompts.rows(part))
    )
    path.parent.mkdir(exist_ok=True)
    with pq.ParquetWriter(path, schema) as writer:
        while some := list(islice(rows, _ROWS_AT_A_TIME)):
            writer.write_table(pa.Table.from_pylist(some, schema))


VERL = ExternalTrainer(
    "verl",
    "0.9.1",
    ("grpo", "ppo"),
    Engines("shared"),
    review_recipe,
    write,
    "It needs verl and vLLM. On several nodes, start Ray on each first, and keep this folder at one path on all.",
)
