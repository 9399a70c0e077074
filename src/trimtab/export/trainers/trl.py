"""TRL: a config for its GRPO, SFT or DPO trainer, and the script that builds the trainer."""

from pathlib import Path
from typing import Any

from trimtab.export.trainers.compatibility import CompatibilityReport, review_held_out_sampling
from trimtab.export.trainers.files import copy_wrapper, parts, write_json, write_rewards, write_rows
from trimtab.export.trainers.job import ExportedJob, ExternalTrainer, narrows
from trimtab.export.trainers.launch import write_launch
from trimtab.export.trainers.layout import Engines
from trimtab.export.trainers.megatron import ModelShape
from trimtab.recipe.algorithm_specs import RowFormat

_LOSSES = {"token": "dapo", "sequence": "grpo", "constant": "dr_grpo"}
_SCHEDULES = {"constant": "constant_with_warmup", "cosine": "cosine", "linear": "linear"}


def review_recipe(review: CompatibilityReport, shape: ModelShape) -> None:
    recipe, algorithm = review.recipe, review.recipe.algorithm
    review.note("export.megatron", "has no Megatron, and leaves this section unused", recipe.export.megatron)
    if recipe.tuning.method == "full":
        review.lack("tuning.train_modules", "is not told to train a vision tower")
    if algorithm.spec.rows == RowFormat.EXAMPLES:
        review.allow("algorithm.loss_average", ["token"], "averages SFT's loss over tokens", "token")
    if not algorithm.uses_rollouts:
        return
    review.lack("algorithm.kl_in_reward", "has KL only in the loss")
    if algorithm.kl_coef:
        review.allow("algorithm.kl_estimator", ["k3"], "has one KL estimator", "k3")
    if algorithm.resample and algorithm.resample.max_rounds > 1:
        review.lack("algorithm.resample", "cannot replace groups that have no signal")
    if recipe.sampling.engine != "vllm":
        review.lack("sampling.stop", "has stop strings only with sampling.engine: vllm", ())
    fact = "adds 1e-4 to a group's deviation, not 1e-6"
    review.note("algorithm.advantage", fact, algorithm.advantage == "standardized")
    fact = "mixes a step's groups before it splits them into updates"
    review.note("algorithm.updates_per_step", fact, algorithm.updates_per_step > 1)
    corrects = recipe.sampling.engine == "vllm" and narrows(recipe.sampling)
    review.note("algorithm.importance_cap", "is told not to correct, under top-p, top-k or min-p", corrects)
    review_held_out_sampling(review, ())


def write(job: ExportedJob, folder: Path) -> None:
    recipe, tuning, layout, prompts = job.recipe, job.recipe.tuning, job.layout, job.prompts
    for part in parts(job):
        if prompts:
            rows = prompts.rows(part)
            columns = (
                {"prompt": r.messages[0]["content"] if prompts.is_raw else r.messages, "task": r.task} for r in rows
            )
            write_rows(folder / "data" / f"{part}.jsonl", columns)
        else:
            write_rows(folder / "data" / f"{part}.jsonl", job.examples[part]())
    if prompts:
        write_rewards(job, folder, "trl_reward.py")
    adapter = {
        "r": tuning.rank,
        "lora_alpha": tuning.alpha,
        "target_modules": tuning.targets or "all-linear",
        "modules_to_save": tuning.train_modules,
    }
    config = {
        "trainer": recipe.algorithm.spec.kind,
        "model": recipe.model,
        "revision": recipe.revision,
        "adapter_base": job.adapter_base,
        "tokenizer": None if job.has_own_tokenizer else job.adapter_base,
        "method": tuning.method,
        # With float32 weights under autocast, small updates are not rounded away.
        "dtype": "float32" if tuning.method == "full" else tuning.dtype,
        "lora": None if tuning.method == "full" or job.adapter_base else adapter,
        "chat_template": prompts.template if prompts and recipe.chat.template else None,
        "end_ids": job.end_ids,
        "arguments": _arguments(job) | _for_the_algorithm(job),
    }
    write_json(folder / "config.json", config)
    copy_wrapper("trl_train.py", folder / "train.py")
    several = f'--nnodes {layout.nodes} --node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR"'
    runner = f"torchrun {several if layout.nodes > 1 else '--standalone'} --nproc-per-node {layout.per_node}"
    write_launch(folder, [f"exec {runner if layout.workers > 1 else 'python3'} train.py"])


def _arguments(job: ExportedJob) -> dict[str, Any]:
    recipe, algorithm, optimizer, layout = job.recipe, job.recipe.algorithm, job.recipe.optimizer, job.layout
    updates = algorithm.updates_per_step * algorithm.passes  # Its steps are these, not batches.
    each = job.rows_per_update * (algorithm.group_size if algorithm.uses_rollouts else 1) // layout.workers
    # It pads, and shares no prompt, so a micro-batch is counted in whole sequences.
    room = max(1, layout.micro_batch_tokens // (job.longest * (2 if algorithm.spec.rows == RowFormat.PAIRS else 1)))
    micro = max(size for size in range(1, min(room, each) + 1) if each % size == 0)
    settings: dict[str, Any] = {
        "output_dir": "output",
        "run_name": job.name,
        "report_to": recipe.run.trackers or "none",
        "logging_steps": updates,
        "seed": job.seed,
        "max_steps": job.steps * updates,
        "save_steps": recipe.run.save_every * updates,
        "save_total_limit": recipe.run.keep,
        "optim": "adamw_bnb_8bit" if optimizer.name == "adamw_8bit" else "adamw_torch",
        "learning_rate": optimizer.lr,
        "lr_scheduler_type": _SCHEDULES[optimizer.schedule],
        "warmup_steps": job.warmup(optimizer) * updates,
        "weight_decay": optimizer.weight_decay,
        "adam_beta1": optimizer.betas[0],
        "adam_beta2": optimizer.betas[1],
        "max_grad_norm": optimizer.max_grad_norm,
        "router_aux_loss_coef": 0.0,
        "trust_remote_code": recipe.trust_remote_code,
        "use_cpu": layout.device == "cpu",
        "bf16": recipe.tuning.dtype == "bfloat16",
        "fp16": recipe.tuning.dtype == "float16",
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": each // micro,
        "activation_checkpointing": layout.checkpointing and not layout.sharding,
    }
    if recipe.revision and recipe.tuning.method == "full":  # It loads the reference by itself.
        settings["model_init_kwargs"] = {"revision": recipe.revision}
    if layout.sharding:
        fsdp = {"activation_checkpointing": layout.checkpointing, "cpu_offload": layout.on_host}
        settings |= {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": True, **fsdp}}
    if job.evaluates:
        samples = recipe.eval.samples if algorithm.uses_rollouts else 1
        settings |= {"eval_strategy": "steps", "eval_on_start": True}
        settings["eval_steps"] = (recipe.eval.every or job.steps) * updates
        settings["per_device_eval_batch_size"] = max(1, micro // samples) * samples
    return settings


def _for_the_algorithm(job: ExportedJob) -> dict[str, Any]:
    recipe, algorithm, sampling = job.recipe, job.recipe.algorithm, job.recipe.sampling
    if not algorithm.uses_rollouts:  # The rows are token ids that fit already.
        return {"max_length": None} | ({"beta": algorithm.beta} if algorithm.spec.rows == RowFormat.PAIRS else {})
    settings: dict[str, Any] = {
        "generation_batch_size": algorithm.rows_per_step * algorithm.group_size,
        "num_generations": algorithm.group_size,
        "num_generations_eval": recipe.eval.samples,
        "num_iterations": algorithm.passes,
        "loss_type": _LOSSES[algorithm.loss_average],
        "scale_rewards": "group" if algorithm.advantage == "standardized" else "none",
        "importance_sampling_level": algorithm.ratio,
        "epsilon": algorithm.clip_low,
        "epsilon_high": algorithm.clip_high,
        "beta": algorithm.kl_coef,
        "use_bias_correction_kl": False,
        "entropy_coef": algorithm.entropy_coef,
        "mask_truncated_completions": algorithm.mask_truncated,
        "disable_dropout": True,
        "max_completion_length": sampling.max_new_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "chat_template_kwargs": recipe.chat.template_args,
    }
    if sampling.engine == "vllm":
        settings |= {
            "use_vllm": True,
            "vllm_mode": "colocate",
            "vllm_enable_sleep_mode": True,
            "vllm_tensor_parallel_size": job.layout.sampler_parallel,
            "vllm_max_model_length": job.longest,
            "vllm_importance_sampling_correction": not narrows(sampling),
            "vllm_importance_sampling_mode": "token_truncate",
            "vllm_importance_sampling_clip_max": algorithm.importance_cap,
            "generation_kwargs": {"stop": sampling.stop} if sampling.stop else None,
        }
    return settings


TRL = ExternalTrainer(
    "TRL",
    "1.20.0",
    ("grpo", "sft", "dpo"),
    Engines("shared", megatron=False, ulysses=False),
    review_recipe,
    write,
    "It needs TRL and peft. On several nodes, run it on each, with NODE_RANK and MASTER_ADDR set.",
    needs_gpus=False,
    takes_adapters=True,
)
