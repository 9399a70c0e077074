"""Trinity-RFT: one YAML file in its schema, and a workflow that samples and scores."""

import io
import json
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from trimtab.export.trainers import megatron
from trimtab.export.trainers.compatibility import CompatibilityReport, review_for_ray_trainers
from trimtab.export.trainers.files import parts, write_rewards, write_rows, write_text
from trimtab.export.trainers.job import NO_LIMIT, ExportedJob, ExternalTrainer, narrows
from trimtab.export.trainers.launch import MODEL, RAY, Live, find_model, for_omegaconf, here, write_launch
from trimtab.export.trainers.layout import Engines
from trimtab.export.trainers.megatron import ModelShape
from trimtab.export.trainers.prompts import Prompts
from trimtab.export.trainers.verl import optimizer_settings, review_fsdp_optimizers, without_dropout
from trimtab.recipe.schema import SamplingConfig

_AVERAGES = {"token": "token-mean", "sequence": "seq-mean-token-mean", "constant": "seq-mean-token-sum"}


def review_recipe(review: CompatibilityReport, shape: ModelShape) -> None:
    if review.recipe.export.megatron:
        review.train_whole("has no LoRA under Megatron")
    review_for_ray_trainers(review)
    review_fsdp_optimizers(review)
    recipe, algorithm = review.recipe, review.recipe.algorithm
    review.allow("tuning.dtype", ["bfloat16"], "learns in bfloat16", "bfloat16")
    if algorithm.resample and algorithm.resample.max_rounds > 1:
        review.lack("algorithm.resample", "cannot replace groups that have no signal within a step")
    if not algorithm.critic:
        review.lack("algorithm.kl_in_reward", "has KL in the reward only for PPO")
    arguments = recipe.chat.template_args
    if lost := [name for name, value in arguments.items() if name != "enable_thinking" or type(value) is not bool]:
        review.change("chat.template_args", f"passes only enable_thinking to a template, and not {', '.join(lost)}")
    review.note("algorithm.importance_cap", "has no importance weight. See its algorithm.bypass_old_logprobs")
    fact = "averages within each micro-batch, so a token's weight varies a little with the split"
    review.note("algorithm.loss_average", fact, algorithm.loss_average == "token")
    fact = "sums each completion's tokens, so the export scales max_grad_norm to match. Adam's step is the same"
    review.note("algorithm.loss_average", fact, algorithm.loss_average == "constant")
    is_longer = (recipe.eval.sampling.max_new_tokens or 0) > recipe.sampling.max_new_tokens
    review.note("eval.sampling.max_new_tokens", "has room only for training's longest sequence", is_longer)
    review.note("run.trackers", "reports to one tracker, the first", len(recipe.run.trackers) > 1)


def write(job: ExportedJob, folder: Path) -> None:
    assert job.prompts
    for part in parts(job):  # It loads a folder, not a file. Text would be taken for a date if it looked like one.
        rows = ({"task": row.task, "messages": json.dumps(row.messages)} for row in job.prompts.rows(part))
        write_rows(folder / "data" / part / "train.jsonl", rows)
    write_rewards(job, folder, "trinity_reward.py")
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.version, yaml.default_flow_style, yaml.width = (1, 1), False, 2**20  # OmegaConf reads `no` as false.
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(for_omegaconf(_settings(job, job.prompts)), text)
    write_text(folder / "config.yaml", text.getvalue())
    write_launch(folder, [*find_model(job), RAY, 'exec trinity run --config "$JOB_DIR/config.yaml"'])


def _settings(job: ExportedJob, prompts: Prompts) -> dict[str, Any]:
    recipe, algorithm, layout = job.recipe, job.recipe.algorithm, job.layout
    gpus = layout.workers + layout.samplers
    held_out = _tasks("eval", job.held_out_sampling, prompts) | {"repeat_times": recipe.eval.samples}
    shuffled = {"data_selector": {"selector_type": "shuffle", "seed": job.seed}}
    return {
        "project": "trimtab",
        "name": job.name,
        "mode": "both" if layout.samplers else "colocate",
        "checkpoint_root_dir": here("output"),
        "cluster": {"node_num": gpus // layout.gpus_per_node, "gpu_per_node": layout.gpus_per_node},
        "model": _model(job, prompts),
        "algorithm": _algorithm(job),
        "buffer": {
            "batch_size": algorithm.rows_per_step,
            "train_batch_size": job.rows_per_update * algorithm.group_size,
            "total_steps": job.steps,
            "explorer_input": {
                "taskset": _tasks("train", recipe.sampling, prompts, algorithm.mask_truncated) | shuffled,
                "eval_tasksets": [held_out] * job.evaluates,
            },
            "trainer_input": {"experience_buffer": {"name": "experiences", "storage_type": "queue"}},
        },
        "explorer": {
            "eval_on_startup": job.evaluates,
            "eval_interval": recipe.eval.every or job.steps,
            "rollout_model": {
                "engine_type": "vllm",
                "engine_num": max(1, layout.samplers // layout.sampler_parallel),
                "tensor_parallel_size": layout.sampler_parallel,
                "gpu_memory_utilization": 0.9 if layout.samplers else 0.3,
                "seed": job.seed,
            },
        },
        "synchronizer": {"explorer_sync_interval": 1, "trainer_sync_interval": algorithm.updates_per_step},
        "trainer": _trainer(job),
        "monitor": {"monitor_type": (*recipe.run.trackers, "tensorboard")[0]},
    }


def _model(job: ExportedJob, prompts: Prompts) -> dict[str, Any]:
    recipe, tuning, critic = job.recipe, job.recipe.tuning, job.recipe.algorithm.critic
    thinks = recipe.chat.template_args.get("enable_thinking")
    settings: dict[str, Any] = {
        "model_path": MODEL,
        "trust_remote_code": recipe.trust_remote_code,
        "max_prompt_tokens": prompts.limit,
        "max_response_tokens": recipe.sampling.max_new_tokens,
        "max_model_len": job.longest,
        "custom_chat_template": prompts.template if recipe.chat.template else None,
        "enable_thinking": thinks if type(thinks) is bool else None,
    }
    if critic:
        settings["critic_model_path"] = Live(critic.model) if critic.model else MODEL
    if tuning.method != "full":
        names = "|".join(name.replace(".", r"\.") for name in tuning.targets or ())  # peft takes text as a pattern.
        adapter = {"name": "lora", "lora_rank": tuning.rank, "lora_alpha": int(tuning.alpha or 0)}
        settings["lora_configs"] = [adapter | {"target_modules": rf"(.*\.)?({names})" if names else "all-linear"}]
    return settings


def _algorithm(job: ExportedJob) -> dict[str, Any]:
    algorithm, optimizer, critic = job.recipe.algorithm, job.recipe.optimizer, job.recipe.algorithm.critic
    average = _AVERAGES[algorithm.loss_average]
    clips = {"clip_range_low": algorithm.clip_low, "clip_range_high": algorithm.clip_high, "loss_agg_mode": average}
    by_sequence = algorithm.ratio == "sequence"
    if critic:
        advantage, arguments = "ppo", dict[str, Any](gamma=critic.gamma, lam=critic.lam)
    elif algorithm.advantage == "standardized":
        advantage, arguments = "grpo", {"epsilon": 1e-6}
    else:
        advantage, arguments = "opmd", {"opmd_baseline": "mean"}  # The reward less its group's mean.
    settings = {
        "algorithm_type": algorithm.spec.kind,
        "repeat_times": algorithm.group_size,
        "advantage_fn": advantage,
        "advantage_fn_args": arguments,
        "policy_loss_fn": "gspo" if by_sequence else "ppo",
        "policy_loss_fn_args": clips if by_sequence else clips | {"clip_ratio_c": NO_LIMIT},
        "loss_agg_mode": average,
        # The sampler's probabilities stand in for the old policy's, unless their gap would pass for a change of policy.
        "bypass_old_logprobs": not (by_sequence or narrows(job.recipe.sampling)),
        "kl_loss_fn": job.kl_loss_estimator if algorithm.kl_coef else "none",
        "kl_loss_fn_args": {"kl_coef": algorithm.kl_coef},
        "entropy_loss_fn": "default" if algorithm.entropy_coef else "none",
        "entropy_loss_fn_args": {"entropy_coef": algorithm.entropy_coef},
        "optimizer": {
            "lr": optimizer.lr,
            "lr_scheduler_type": optimizer.schedule,
            "lr_warmup_steps": job.warmup(optimizer) * algorithm.updates_per_step,
            "min_lr_ratio": 0.0,
            "betas": optimizer.betas,
            "weight_decay": optimizer.weight_decay,
            "clip_grad": _gradient_limit(job),
        },
    }
    if kl := algorithm.kl_in_reward:
        adapts = {"adaptive": True, "target_kl": kl.target, "horizon": kl.horizon or 10_000} if kl.target else {}
        settings |= {"kl_penalty_fn": algorithm.kl_estimator, "kl_penalty_fn_args": {"kl_coef": kl.coef, **adapts}}
    return settings


def _gradient_limit(job: ExportedJob) -> float:
    scale = job.recipe.sampling.max_new_tokens if job.recipe.algorithm.loss_average == "constant" else 1
    return job.recipe.optimizer.max_grad_norm * scale or NO_LIMIT


def _tasks(part: str, sampling: SamplingConfig, prompts: Prompts, mask_truncated: bool = False) -> dict[str, Any]:
    more = {"min_p": sampling.min_p, "stop": sampling.stop}
    return {
        "name": part,
        "storage_type": "file",
        "path": here(f"data/{part}"),
        "default_workflow_type": "trimtab_reward.Workflow",
        "workflow_args": {"raw": prompts.is_raw, "mask_truncated": mask_truncated, "sampling": more},
        "rollout_args": {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "max_tokens": sampling.max_new_tokens,
        },
    }


def _trainer(job: ExportedJob) -> dict[str, Any]:
    recipe, layout, sizes = job.recipe, job.layout, job.layout.megatron
    algorithm, updates = recipe.algorithm, recipe.algorithm.updates_per_step
    sharers = sizes.context_parallel_size if sizes else layout.sequence_parallel
    engine: dict[str, Any] = {"ppo_epochs": algorithm.passes}
    # It reads only these parts of `trainer_config`, which are verl's.
    inner: dict[str, Any] = {"actor": engine}
    if sizes:
        path = sizes.dist_checkpointing_path
        loading = {"use_dist_checkpointing": path is not None, "dist_checkpointing_path": path and Live(path)}
        engine["megatron"] = loading | {
            "use_distributed_optimizer": sizes.use_distributed_optimizer,
            "override_transformer_config": megatron.recomputation(sizes),
        }
        betas = optimizer_settings(job, recipe.optimizer)["override_optimizer_config"]
        inner = {"actor": engine | {"optim": {"override_optimizer_config": betas}}, "ref": {"megatron": loading}}
    else:
        inner["model"] = {
            "enable_gradient_checkpointing": layout.checkpointing,
            "enable_activation_offload": "activations" in layout.offload,
            "override_config": without_dropout(job),
        }
    if critic := algorithm.critic:
        inner["critic"] = engine | {
            "optim": optimizer_settings(job, critic.optimizer, updates),
            "cliprange_value": critic.value_clip,
            "loss_agg_mode": _AVERAGES[algorithm.loss_average],
        }
    return {
        "trainer_strategy": "megatron" if sizes else "fsdp2",
        "total_steps": job.steps * updates,
        "critic_warmup": critic.warmup_steps * updates + 1 if critic else 0,  # The policy's first update.
        "save_interval": recipe.run.save_every * updates,
        "max_checkpoints_to_keep": recipe.run.keep,
        "grad_clip": _gradient_limit(job),
        "max_token_len_per_gpu": -(-layout.micro_batch_tokens // sharers),
        "ulysses_sequence_parallel_size": layout.sequence_parallel,
        "param_offload": sizes.param_offload if sizes else "weights" in layout.offload,
        "optimizer_offload": sizes.optimizer_offload if sizes else "optimizer" in layout.offload,
        "offload_policy": layout.on_host and not sizes,
        **({"megatron": megatron.parallel_sizes(sizes)} if sizes else {}),
        "trainer_config": inner,
    }


TRINITY = ExternalTrainer(
    "Trinity-RFT",
    "0.6.0",
    ("grpo", "ppo"),
    Engines("apart"),
    review_recipe,
    write,
    "It needs Trinity-RFT and vLLM. On several nodes, start Ray on each first, with this folder in PYTHONPATH.",
)
