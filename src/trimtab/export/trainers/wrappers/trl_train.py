"""Trains the job of config.json with TRL. The result is saved in output/model."""

import json
import os
import re
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from transformers.trainer_utils import get_last_checkpoint


class TokenizedDpoTrainer(trl.DPOTrainer):  # type: ignore[misc]
    """TRL's DPO trainer, for rows that are token ids already."""

    def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
        return dataset


TRAINERS = {
    "grpo": (trl.GRPOConfig, trl.GRPOTrainer),
    "sft": (trl.SFTConfig, trl.SFTTrainer),
    "dpo": (trl.DPOConfig, TokenizedDpoTrainer),
}


def load_rows(split: str) -> Any:
    """Read a split without `load_dataset`, which would turn text that looks like a date into a date."""
    if not (path := Path("data", f"{split}.jsonl")).exists():
        return None
    with path.open() as lines:
        return datasets.Dataset.from_list([json.loads(line) for line in lines])


def load_model(job: dict[str, Any], name: str, arguments: Any) -> Any:
    base = os.path.expandvars(job["adapter_base"]) if job["adapter_base"] else None
    source = {"revision": None if base else job["revision"], "trust_remote_code": arguments.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(base or name, **source)
    for key, rate in config.to_dict().items():
        if key.endswith(("dropout", "pdrop")) and rate:
            setattr(config, key, 0.0)
    options = {"config": config, "dtype": getattr(torch, job["dtype"])}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA would ignore the soft cap.
    if job["method"] == "qlora":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=options["dtype"],
            bnb_4bit_quant_storage=options["dtype"] if arguments.fsdp else torch.uint8,
        )
    adapter = peft.load_peft_weights(name, device="cpu", revision=job["revision"]) if base else {}
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or not hasattr(config, "vision_config")
    if any(".language_model." in key for key in adapter):  # AutoModelForCausalLM may load only the text half.
        is_causal = False
    loader = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    # On a GPU, transformers would otherwise download kernels, and may pick ones without a backward pass.
    model = loader.from_pretrained(base or name, use_kernels=False, **source, **options)
    if not base:
        return model
    for key, tensor in adapter.items():
        if re.search(r"\.(embed_tokens|wte|lm_head)\.(base_layer\.)?weight$", key):  # It may have added tokens.
            model.resize_token_embeddings(len(tensor), mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, name, revision=job["revision"], is_trainable=True)


def main() -> None:
    os.chdir(Path(__file__).resolve().parent)
    job = json.loads(Path("config.json").read_bytes())
    config_class, trainer_class = TRAINERS[job["trainer"]]
    arguments = config_class(**job["arguments"])
    transformers.set_seed(arguments.seed)
    name = os.environ.get("JOB_MODEL") or os.path.expandvars(job["model"])
    source = os.path.expandvars(job["tokenizer"] or "") or name
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        source, revision=None if job["tokenizer"] else job["revision"], trust_remote_code=arguments.trust_remote_code
    )
    tokenizer.chat_template = job["chat_template"] or tokenizer.chat_template
    options = {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM", **job["lora"])} if job["lora"] else {}
    if job["trainer"] == "grpo":
        from trimtab_reward import reward

        options["reward_funcs"] = reward
    model = load_model(job, name, arguments)
    trainer = trainer_class(
        model=model,
        args=arguments,
        processing_class=tokenizer,
        train_dataset=load_rows("train"),
        eval_dataset=load_rows("eval"),
        **options,
    )
    Path(arguments.output_dir).mkdir(exist_ok=True)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(arguments.output_dir))
    trainer.save_model(result := str(Path(arguments.output_dir, "model")))
    if job["end_ids"] and trainer.is_world_process_zero():  # A base model may not list the end of a turn.
        model.generation_config.eos_token_id = job["end_ids"]
        model.generation_config.save_pretrained(result)


if __name__ == "__main__":
    main()
