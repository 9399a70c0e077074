"""One workload under TRL's GRPOTrainer."""

import time
from pathlib import Path
from typing import Any

from benchmarks import workloads as w


def run(prompts: list[str], new_tokens: int, dtype: str, micro_batch: int, folder: Path) -> list[tuple[int, float]]:
    """Completion tokens and seconds of each step."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    tokens: list[int] = []
    seconds: list[float] = []

    def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return [w.hash_reward(messages[0]["content"]) for messages in completions]

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds.append(time.perf_counter() - self.start)

    config = GRPOConfig(
        output_dir=str(folder),
        use_cpu=True,
        bf16=dtype == "bfloat16",
        model_init_kwargs={"dtype": dtype},
        activation_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=w.ROWS_PER_STEP * w.GROUP_SIZE // micro_batch,
        num_generations=w.GROUP_SIZE,
        max_completion_length=new_tokens,
        temperature=1.0,
        beta=0.0,
        learning_rate=w.LEARNING_RATE,
        max_steps=len(prompts) // w.ROWS_PER_STEP,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    GRPOTrainer(
        model=w.MODEL,
        reward_funcs=reward,
        args=config,
        train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": p}]} for p in prompts]),
        peft_config=LoraConfig(r=w.RANK, lora_alpha=w.ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Clock()],
    ).train()
    return list(zip(tokens, seconds, strict=True))
