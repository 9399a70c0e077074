"""slime: flags for its train.py. It ignores one that it does not know, so the tests check each against its parser."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError
from trimtab.export.trainers import megatron
from trimtab.export.trainers.compatibility import CompatibilityReport, review_for_ray_trainers, review_held_out_sampling
from trimtab.export.trainers.files import parts, write_json, write_rewards, write_rows
from trimtab.export.trainers.job import ExportedJob, ExternalTrainer
from trimtab.export.trainers.launch import MODEL, RAY, Live, find_model, here, shell_word, write_arguments, write_launch
from trimtab.export.trainers.layout import Engines
from trimtab.export.trainers.megatron import ModelShape
from trimtab.recipe.algorithm import OptimizerConfig

_VARIABLES = (
    ': "${SLIME:=/root/slime}" "${MEGATRON:=/root/Megatron-LM}"',
    'export PYTHONPATH="$PYTHONPATH:$MEGATRON" CUDA_DEVICE_MAX_CONNECTIONS=1',
)
_COMMAND = 'exec python3 "$SLIME/train.py" "${ARGUMENTS[@]}" "$@"'


def review_recipe(review: CompatibilityReport, shape: ModelShape) -> None:
    _review_model(review, shape)
    review.train_whole("has no LoRA")
    review_for_ray_trainers(review)
    recipe, algorithm = review.recipe, review.recipe.algorithm
    review.lack("sampling.min_p", "has no min-p", 0.0)
    review.allow("algorithm.passes", [1], "learns from a batch once", 1)
    review.allow("algorithm.loss_average", ("token", "sequence"), "has no constant divisor", "token")
    review.allow("algorithm.kl_estimator", ("k1", "k2", "k3"), "has no abs estimator", "k3")
    review.lack("algorithm.critic.model", "starts the critic from the policy's model")
    if algorithm.kl_coef or not algorithm.critic:
        review.lack("algorithm.kl_in_reward", "has KL in the reward only for PPO with none in the loss")
    review.lack("algorithm.kl_in_reward.target", "cannot adapt the weight")
    if algorithm.resample:
        review.allow("algorithm.resample.metric", ["reward"], "is set to compare whole rewards", "reward")
        fact = "samples until a step is full, with no limit, so it never ends a step in which no group has signal"
        review.note("algorithm.resample.max_rounds", fact, algorithm.resample.max_rounds > 1)
    review.note("sampling.top_p", "renormalizes the learner's probabilities within top-p", recipe.sampling.top_p < 1)
    review.note("algorithm.importance_cap", "is told not to correct, under top-k", recipe.sampling.top_k)
    review.note("reward", "counts a completion that nothing scored as 0 in its group's mean, and masks its loss")
    review.note("run.keep", "keeps every checkpoint")
    if sizes := recipe.export.megatron:
        fact = "always shards the optimizer"
        review.note("export.megatron.use_distributed_optimizer", fact, not sizes.use_distributed_optimizer)
    review_held_out_sampling(review, ("temperature", "top_p", "top_k", "max_new_tokens"))


def _review_model(review: CompatibilityReport, shape: ModelShape) -> None:
    config, kind = shape.config, shape.config["model_type"]
    if kind in IN_ITS_SCRIPTS:
        review.note("model", f"has the flags for {kind} in scripts/models. Set SLIME_MODEL to the script's name")
        return
    if kind not in SPELT_OUT:
        known = ", ".join((*SPELT_OUT, *IN_ITS_SCRIPTS))
        raise InputError(f"model: slime cannot load {kind} models, only {known}. Export it to verl or trl.")
    needed = ["hidden_size", "intermediate_size", "vocab_size", "num_hidden_layers", "num_attention_heads"]
    needed += ["moe_intermediate_size", "num_experts_per_tok"] * bool(shape.experts)
    if missing := [name for name in needed if not config.get(name)]:
        raise InputError(f"model: its config.json lacks {missing[0]}, which slime must be told. Add it.")
    rope = rope_of(shape)
    lacking = [name for name in ("mlp_bias", "use_sliding_window") if config.get(name)]
    lacking += ["attention_bias"] * (not SPELT_OUT[kind].qkv_bias and bool(config.get("attention_bias")))
    lacking += [f"{rope['rope_type']} rotary scaling"] * (rope["rope_type"] not in ("default", "llama3"))
    if lacking:
        review.change("model", f"builds it without {', '.join(lacking)}")
    fact = f"learns with a rotary scaling factor of 8, and the model's is {rope.get('factor')}"
    review.note("model", fact, rope["rope_type"] == "llama3" and rope.get("factor") != 8)


def write(job: ExportedJob, folder: Path) -> None:
    recipe, prompts = job.recipe, job.prompts
    assert prompts
    is_rendered = prompts.is_raw or recipe.chat.template  # It cannot be given another template.
    for part in parts(job):
        rows = (
            {"prompt": prompts.text(row.messages) if is_rendered else row.messages, "label": row.answer}
            | {"metadata": {"task": row.task}}
            for row in prompts.rows(part)
        )
        write_rows(folder / "data" / f"{part}.jsonl", rows)
    write_rewards(job, folder, "slime_reward.py")
    # Here stop strings may start with a dash, which a flag's values may not.
    settings = {"rollout_stop": recipe.sampling.stop or None, "mask_truncated": recipe.algorithm.mask_truncated}
    write_json(folder / "extra.json", settings)
    flags = _rollout(job) | _algorithm(job) | _optimizer(job, recipe.optimizer) | _layout(job) | _run(job)
    if not is_rendered:
        flags |= {"apply-chat-template": True, "apply-chat-template-kwargs": json.dumps(recipe.chat.template_args)}
    if job.shape.config["model_type"] in SPELT_OUT:
        first, words = [], _words(architecture_flags(job.shape) | flags)
    else:
        first = ['source "$SLIME/scripts/models/${SLIME_MODEL:?name a script of scripts/models, without .sh}.sh"']
        words = ['"${MODEL_ARGS[@]}"', *_words(flags)]
    write_arguments(folder, words, first + _critic(job))
    write_launch(folder, [*_VARIABLES, *find_model(job, as_folder=True), "source ./config.sh", RAY, _COMMAND])


def _rollout(job: ExportedJob) -> dict[str, Any]:
    algorithm, sampling, held_out = job.recipe.algorithm, job.recipe.sampling, job.held_out_sampling
    assert job.prompts
    flags = {
        "prompt-data": here("data/train.jsonl"),
        "input-key": "prompt",
        "label-key": "label",
        "custom-rm-path": "trimtab_reward.reward",
        "custom-config-path": here("extra.json"),
        "num-rollout": job.steps,
        "rollout-batch-size": algorithm.rows_per_step,
        "n-samples-per-prompt": algorithm.group_size,
        "global-batch-size": job.rows_per_update * algorithm.group_size,
        "rollout-shuffle": True,
        "rollout-seed": job.seed,
        "rollout-max-prompt-len": job.prompts.limit,
        "rollout-max-response-len": sampling.max_new_tokens,
        "rollout-temperature": sampling.temperature,
        "rollout-top-p": sampling.top_p,
        "rollout-top-k": sampling.top_k or -1,
        "rollout-skip-special-tokens": True,
    }
    if job.evaluates:
        flags |= {
            "eval-prompt-data": ["eval", here("data/eval.jsonl")],
            "eval-interval": job.recipe.eval.every or job.steps,
            "n-samples-per-eval-prompt": job.recipe.eval.samples,
            "eval-max-response-len": held_out.max_new_tokens,
            "eval-temperature": held_out.temperature,
            "eval-top-p": held_out.top_p,
            "eval-top-k": held_out.top_k or -1,
        }
    return flags


def _algorithm(job: ExportedJob) -> dict[str, Any]:
    algorithm, critic = job.recipe.algorithm, job.recipe.algorithm.critic
    resamples = algorithm.resample and algorithm.resample.max_rounds > 1
    flags = {
        "advantage-estimator": "ppo" if critic else "gspo" if algorithm.ratio == "sequence" else "grpo",
        "disable-grpo-std-normalization": algorithm.advantage != "standardized",
        "calculate-per-token-loss": algorithm.loss_average == "token",
        "eps-clip": algorithm.clip_low,
        "eps-clip-high": algorithm.clip_high,
        "use-tis": not job.recipe.sampling.top_k,  # Its learner would not renormalize within top-k.
        "tis-clip": algorithm.importance_cap,
        "entropy-coef": algorithm.entropy_coef,
        "use-kl-loss": algorithm.kl_coef > 0,
        "kl-loss-coef": algorithm.kl_coef,
        "kl-loss-type": job.kl_loss_estimator,
        "kl-coef": algorithm.kl_in_reward and algorithm.kl_in_reward.coef,
        "dynamic-sampling-filter-path": "trimtab_reward.has_signal" if resamples else None,
        "attention-dropout": 0.0,
        "hidden-dropout": 0.0,
    }
    if critic:
        flags |= {"gamma": critic.gamma, "lambd": critic.lam, "value-clip": critic.value_clip}
        flags |= {"normalize-advantages": True, "num-critic-only-steps": critic.warmup_steps}
        flags["megatron-config-path"] = here("output/critic.json")
    return flags


def _optimizer(job: ExportedJob, optimizer: OptimizerConfig) -> dict[str, Any]:
    return {
        "lr": optimizer.lr,
        "lr-decay-style": optimizer.schedule,
        "lr-warmup-iters": job.warmup(optimizer) * job.recipe.algorithm.updates_per_step,
        "weight-decay": optimizer.weight_decay,
        "adam-beta1": optimizer.betas[0],
        "adam-beta2": optimizer.betas[1],
        "clip-grad": optimizer.max_grad_norm,
    }


def _critic(job: ExportedJob) -> list[str]:
    """Its settings are a file, which must hold paths that are known only at launch."""
    if not (critic := job.recipe.algorithm.critic):
        return []
    settings = {name.replace("-", "_"): value for name, value in _optimizer(job, critic.optimizer).items()}
    settings |= dict.fromkeys(("start_weight_decay", "end_weight_decay"), critic.optimizer.weight_decay)
    overrides = json.dumps(settings)[:-1] + ', "save": %s, "load": %s}'
    return [
        """json() { python3 -c 'import json, sys; print(json.dumps(sys.argv[1]))' "$1"; }""",
        'CRITIC="$JOB_DIR/output/critic"',
        f'[ -f "$CRITIC/latest_checkpointed_iteration.txt" ] && START="$CRITIC" || START={shell_word(_start(job))}',
        "mkdir -p output",
        f"""printf '{{"megatron": [{{"role": "critic", "overrides": {overrides}}}]}}' """
        '"$(json "$CRITIC")" "$(json "$START")" > output/critic.json',
    ]


def _layout(job: ExportedJob) -> dict[str, Any]:
    layout, sizes = job.layout, job.layout.megatron
    assert sizes
    parallel, recomputed = megatron.parallel_sizes(sizes), megatron.recomputation(sizes)
    parallel["num_virtual_stages_per_pipeline_rank"] = parallel.pop("virtual_pipeline_model_parallel_size")
    if sizes.recompute_granularity != "selective":
        del recomputed["recompute_modules"]
    offloading = ("optimizer-cpu-offload", "overlap-cpu-optimizer-d2h-h2d", "use-precision-aware-optimizer")
    return {
        "actor-num-nodes": layout.nodes,
        "actor-num-gpus-per-node": layout.per_node,
        "num-gpus-per-node": layout.gpus_per_node,
        "colocate": not layout.samplers,
        "rollout-num-gpus": layout.samplers or None,
        "rollout-num-gpus-per-engine": layout.sampler_parallel,
        "sglang-mem-fraction-static": None if layout.samplers else 0.7,
        **{name.replace("_", "-"): value for name, value in (parallel | recomputed).items()},
        **dict.fromkeys(offloading, sizes.optimizer_offload),
        "offload-train": sizes.param_offload,
        "use-dynamic-batch-size": True,
        "max-tokens-per-gpu": -(-layout.micro_batch_tokens // sizes.context_parallel_size),
        "balance-data": True,
        "train-env-vars": json.dumps({"CUDA_DEVICE_MAX_CONNECTIONS": "1"}),
        "fp16": job.recipe.tuning.dtype == "float16",
        "accumulate-allreduce-grads-in-fp32": True,
        "attention-softmax-in-fp32": True,
    }


def _run(job: ExportedJob) -> dict[str, Any]:
    run = job.recipe.run
    flags = {
        "hf-checkpoint": MODEL,
        "ref-load": _start(job),  # Also where a run with no checkpoint starts.
        "load": here("output/actor"),
        "save": here("output/actor"),
        "save-interval": run.save_every,
        "seed": job.seed + 1,  # Megatron refuses 0.
    }
    if "wandb" in run.trackers:
        flags |= {"use-wandb": True, "wandb-project": "trimtab", "wandb-group": job.name}
    if "tensorboard" in run.trackers:
        flags |= {"use-tensorboard": True, "tb-project-name": "trimtab", "tb-experiment-name": job.name}
    return flags


def _start(job: ExportedJob) -> Live:
    path = job.layout.megatron and job.layout.megatron.dist_checkpointing_path
    return Live(path) if path else MODEL


def _words(flags: dict[str, Any]) -> list[str]:
    """A line a flag."""
    lines = []
    for name, value in flags.items():
        if value is not None and value is not False:
            values = [] if value is True else value if isinstance(value, list) else [value]
            lines.append(" ".join([f"--{name}", *(shell_word(v if isinstance(v, str) else str(v)) for v in values)]))
    return lines


SLIME = ExternalTrainer(
    "slime",
    "0.3.1",
    ("grpo", "ppo"),
    Engines("either", fsdp=False),
    review_recipe,
    write,
    "It needs slime's own image, or SLIME and MEGATRON set to the two checkouts. "
    "On several nodes, start Ray on each first, with this folder in PYTHONPATH.",
)


@dataclass(frozen=True, kw_only=True)
class MegatronAttention:
    """What Megatron must be told about a family's attention, which its config.json does not say."""

    qkv_bias: bool = False
    qk_norm: bool = False


SPELT_OUT = {
    "llama": MegatronAttention(),
    "qwen2": MegatronAttention(qkv_bias=True),
    "qwen3": MegatronAttention(qk_norm=True),
    "qwen3_moe": MegatronAttention(qk_norm=True),
}
"""The model types whose flags `architecture_flags` writes."""
IN_ITS_SCRIPTS = (
    *("deepseek_v3", "deepseek_v32", "kimi_k2", "glm4", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "mimo"),
    *("minimax_m2", "qwen2_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next"),
)
"""The other types that slime loads. Their flags are taken from its scripts/models."""


def rope_of(shape: ModelShape) -> dict[str, Any]:
    config = shape.config
    rope = {"rope_theta": config.get("rope_theta", 10_000)}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    return rope | {"rope_type": rope.get("rope_type") or rope.get("type") or "default"}


def architecture_flags(shape: ModelShape) -> dict[str, Any]:
    config, rope, attention = shape.config, rope_of(shape), SPELT_OUT[shape.config["model_type"]]
    flags = {
        "num-layers": shape.layers,
        "hidden-size": config["hidden_size"],
        "ffn-hidden-size": config["intermediate_size"],
        "num-attention-heads": shape.heads,
        "group-query-attention": True,
        "num-query-groups": shape.key_heads,
        "kv-channels": config.get("head_dim") or config["hidden_size"] // shape.heads,
        "vocab-size": config["vocab_size"],
        "swiglu": True,
        "disable-bias-linear": True,
        "add-qkv-bias": attention.qkv_bias,
        "qk-layernorm": attention.qk_norm,
        "normalization": "RMSNorm",
        "norm-epsilon": config.get("rms_norm_eps", 1e-6),
        "position-embedding-type": "rope",
        "rotary-base": int(rope["rope_theta"]),
        "use-rope-scaling": rope["rope_type"] == "llama3",
        "untie-embeddings-and-output-weights": not config.get("tie_word_embeddings", False),
    }
    if shape.experts:
        dense, every = config.get("mlp_only_layers") or (), config.get("decoder_sparse_step", 1)
        has_experts = [int(layer not in dense and (layer + 1) % every == 0) for layer in range(shape.layers)]
        flags |= {
            "num-experts": shape.experts,
            "moe-layer-freq": f"[{','.join(map(str, has_experts))}]",
            "moe-ffn-hidden-size": config["moe_intermediate_size"],
            "moe-router-topk": config["num_experts_per_tok"],
            "moe-router-score-function": "softmax",
            "moe-router-pre-softmax": not config.get("norm_topk_prob", False),
            "moe-router-dtype": "fp32",
            "moe-token-dispatcher-type": "alltoall",
            "moe-grouped-gemm": True,
            "moe-aux-loss-coeff": 0,
        }
    return flags
