"""The TRL side of `throughput.py`: it runs one workload with the matching TRL trainer."""

import json
from pathlib import Path
from typing import Any

import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoConfig, TrainerCallback

from benchmarks import workloads as w


class _StepLog(TrainerCallback):
    """Writes each step's tokens to `metrics.jsonl`, under the names that trimtab uses."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "metrics.jsonl"
        self.tokens = 0

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("a") as file:
            print(json.dumps({"completion_tokens": self.tokens, "trained_tokens": self.tokens}), file=file)
        self.tokens = 0


def run(job: w.Job, micro_batch: int, *, continuous_batching: bool = False) -> None:
    """Train. `micro_batch` counts sequences, so a DPO pair counts as two."""
    log = _StepLog(job.folder)
    rows = [
        {column: [{"role": "user" if column == "prompt" else "assistant", "content": text}] for column, text in row}
        for row in map(dict.items, job.rows)
    ]
    common = {
        "model": job.model,
        "train_dataset": Dataset.from_list(rows),
        "peft_config": _lora_config(job),
        "callbacks": [log],
    }
    if job.workload.algorithm == "grpo":
        _grpo_trainer(job, micro_batch, log, common, continuous_batching).train()
    else:
        _sft_or_dpo_trainer(job, micro_batch, log, common).train()


def _lora_config(job: w.Job) -> LoraConfig:
    """Return trimtab's default adapter. A mixture is taken to be like Qwen3 MoE, with experts in every layer."""
    common = {"r": w.RANK, "lora_alpha": w.ALPHA, "task_type": "CAUSAL_LM"}
    if not (top_k := getattr(AutoConfig.from_pretrained(job.model), "num_experts_per_tok", None)):
        return LoraConfig(target_modules="all-linear", **common)
    stacks = ["experts.gate_up_proj", "experts.down_proj"] if job.adapts_experts else []
    return LoraConfig(
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=stacks,
        rank_pattern=dict.fromkeys(stacks, w.RANK // top_k),
        alpha_pattern=dict.fromkeys(stacks, w.ALPHA // top_k),
        **common,
    )


def _grpo_trainer(
    job: w.Job, micro_batch: int, log: _StepLog, common: dict[str, Any], continuous_batching: bool
) -> Any:
    def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        log.tokens += sum(map(len, completion_ids))
        return [w.hash_reward(messages[0]["content"]) for messages in completions]

    config = trl.GRPOConfig(
        **_settings(job, job.workload.rows_per_step * w.GROUP_SIZE, micro_batch),
        num_generations=w.GROUP_SIZE,
        max_completion_length=job.workload.new_tokens,
        temperature=1.0,
        beta=0.0,
        shuffle_dataset=False,
        use_transformers_continuous_batching=continuous_batching,
    )
    return trl.GRPOTrainer(reward_funcs=reward, args=config, **common)


def _sft_or_dpo_trainer(job: w.Job, micro_batch: int, log: _StepLog, common: dict[str, Any]) -> Any:
    """DPO's reference pass runs within the step, as in trimtab. Precomputing it would only hide it from the clock."""
    pairs = job.workload.algorithm == "dpo"
    make_config, make_trainer = (trl.DPOConfig, trl.DPOTrainer) if pairs else (trl.SFTConfig, trl.SFTTrainer)
    settings = _settings(job, job.workload.rows_per_step, max(1, micro_batch // (1 + pairs)))
    trainer = make_trainer(
        args=make_config(**settings, max_length=None, train_sampling_strategy="sequential"), **common
    )
    training_step = trainer.training_step

    def counted(model: Any, inputs: dict[str, Any], *others: Any) -> Any:
        log.tokens += int((inputs["completion_mask"] if pairs else inputs["labels"] != -100).sum())
        return training_step(model, inputs, *others)

    trainer.training_step = counted
    return trainer


def _settings(job: w.Job, batch: int, micro_batch: int) -> dict[str, Any]:
    if batch % micro_batch:
        raise SystemExit(f"--peer-micro-batch must divide a step's batch, and {micro_batch} does not divide {batch}.")
    return {
        "output_dir": str(job.folder),
        "use_cpu": True,
        "bf16": job.dtype == "bfloat16",
        "model_init_kwargs": {"dtype": job.dtype},
        "activation_checkpointing": False,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": batch // micro_batch,
        "learning_rate": w.LEARNING_RATE,
        "max_steps": len(job.rows) // job.workload.rows_per_step,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
