"""Gives exports to verl's, Trinity-RFT's and slime's own code, and writes what that made of them.

It runs in a process of its own, with `.parsers` on its path. Nothing here starts Ray or needs a GPU.
"""

import asyncio
import dataclasses
import importlib
import json
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

ANSWER = "abcd"


def verl(words, deep):
    import verl
    from hydra import compose, initialize_config_dir
    from omegaconf import OmegaConf
    from verl.trainer.ppo.utils import need_critic, need_reference_policy
    from verl.utils.config import omega_conf_to_dataclass, validate_config

    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer" / "config"), version_base=None):
        config = compose("ppo_trainer", words[3:])
    sys.modules["verl.workers.rollout.vllm_rollout.utils"] = MagicMock()  # It imports vLLM to round up a rank.
    validate_config(config, need_reference_policy(config), need_critic(config))
    omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    found = OmegaConf.to_container(config, resolve=True)
    return found | ({"scored": verl_scores(config)} if deep else {})


def verl_scores(config):
    import numpy as np
    import torch
    from transformers import AutoTokenizer
    from verl import DataProto
    from verl.trainer.ppo.reward import load_reward_manager
    from verl.utils.dataset.rl_dataset import RLHFDataset

    tokenizer = AutoTokenizer.from_pretrained(config.actor_rollout_ref.model.path)
    rows = RLHFDataset(config.data.train_files, tokenizer, config.data)
    ids = tokenizer.encode(ANSWER, add_special_tokens=False)
    tensors = {"responses": torch.tensor([[*ids, 0]]), "attention_mask": torch.tensor([[1, *[1] * len(ids), 0]])}
    columns = {name: np.array([rows[0][name]], object) for name in ("data_source", "reward_model", "extra_info")}

    async def score():
        return await load_reward_manager(config, tokenizer).run_single(DataProto.from_dict(tensors, columns))

    return {"rows": len(rows), "prompt": rows[0]["raw_prompt"], "reward": asyncio.run(score())["reward_score"]}


def trinity(words, deep):
    from trinity.algorithm import ADVANTAGE_FN, ENTROPY_LOSS_FN, KL_FN, POLICY_LOSS_FN
    from trinity.common.config import load_config
    from trinity.common.config_validator import validators

    config = load_config(words[-1])
    for validator in validators:
        if type(validator).__name__ != "GPUMemoryValidator":
            validator.validate(config)
    parts = {"advantage": ADVANTAGE_FN, "policy_loss": POLICY_LOSS_FN, "entropy_loss": ENTROPY_LOSS_FN}
    for name, registry in (parts | {"kl_loss": KL_FN, "kl_penalty": KL_FN}).items():
        registry.get(getattr(config.algorithm, f"{name}_fn"))(**getattr(config.algorithm, f"{name}_fn_args"))
    found = dataclasses.asdict(config) | {"unknown": trinity_unknown_keys(config)}
    return found | ({"scored": trinity_scores(config)} if deep else {})


def trinity_unknown_keys(config):
    """Its parser does not look inside `trainer_config`."""
    from omegaconf import OmegaConf
    from trinity.trainer.verl.config import build_verl_config

    def unknown(given, known, prefix):
        for name, value in given.items():
            if name not in known:
                yield prefix + name
            elif isinstance(value, dict) and known[name]:
                yield from unknown(value, known[name], f"{prefix}{name}.")

    given, config.trainer.trainer_config = config.trainer.trainer_config, {}
    return list(unknown(given, OmegaConf.to_container(build_verl_config(config)), ""))


def trinity_scores(config):
    import torch
    from trinity.buffer.reader.file_reader import TaskFileReader
    from trinity.common.experience import Experience

    async def chat_async(messages, *, n, **sampling):
        asked.update(sampling, prompt=messages)
        return [Experience(tokens=torch.arange(7), prompt_length=3, response_text=ANSWER) for _ in range(n)]

    async def score():
        reader = TaskFileReader(config.buffer.explorer_input.tasksets[0].to_storage_config())
        task = min(await reader.read(), key=lambda task: task.index["index"])
        workflow = task.to_workflow(SimpleNamespace(chat_async=chat_async))
        workflow.set_repeat_times(task.repeat_times, 0)
        return [experience.reward for experience in await workflow.run_async()]

    asked = {}
    return {"rewards": asyncio.run(score())} | asked


def slime(words, deep):
    for name in ("slime.backends.sglang_utils.arguments", "slime.backends.sglang_utils.external"):
        sys.modules[name] = MagicMock(**{"sglang_parse_args.return_value": None})
    for name, home in {"slime.backends.megatron_utils": "SLIME", "megatron.training": "MEGATRON"}.items():
        package = sys.modules.setdefault(name, ModuleType(name))  # Their own starts need a GPU.
        package.__path__ = [str(Path(os.environ[home], *name.split(".")))]
    sys.modules["megatron.training.utils"] = MagicMock(
        get_device_arch_version=lambda: 9, update_use_dist_ckpt=lambda parsed: setattr(parsed, "use_dist_ckpt", True)
    )
    import torch
    from slime.utils import arguments

    torch.cuda.get_device_capability = lambda: (9, 0)
    left_over, parse = [], arguments.argparse.ArgumentParser.parse_known_args

    def parse_exactly(parser, *given):
        parser.allow_abbrev = False
        parsed, left_over[:] = parse(parser, *given)
        return parsed, left_over

    sys.argv = words[1:]
    arguments.argparse.ArgumentParser.parse_known_args = parse_exactly
    try:
        parsed = arguments.parse_args()
    finally:
        arguments.argparse.ArgumentParser.parse_known_args = parse
    found = vars(parsed) | {"unknown": [word for word in left_over if word.startswith("--")]}
    if parsed.megatron_config_path:
        found["critic"] = vars(arguments.parse_megatron_role_args(parsed, parsed.megatron_config_path, "critic"))
    return found | ({"scored": slime_scores(parsed)} if deep else {})


def slime_scores(parsed):
    from slime.utils.data import Dataset
    from slime.utils.misc import load_function
    from transformers import AutoTokenizer

    keys = {"prompt_key": parsed.input_key, "label_key": parsed.label_key}
    chat = {name: value for name, value in vars(parsed).items() if name.startswith("apply_chat_template")}
    tokenizer = AutoTokenizer.from_pretrained(parsed.hf_checkpoint)
    rows = Dataset(parsed.prompt_data, tokenizer, None, parsed.rollout_max_prompt_len, **keys, **chat)
    sample = dataclasses.replace(rows[0], response=ANSWER, response_length=4, tokens=list(range(7)))
    reward = asyncio.run(load_function(parsed.custom_rm_path)(parsed, sample))
    return {"rows": len(rows), "prompt": sample.prompt, "reward": reward}


if __name__ == "__main__":
    file = Path(sys.argv[1])
    results, failures = {}, []
    for name, job in json.loads(file.read_bytes()).items():
        os.environ.update(JOB_DIR=job["folder"], JOB_MODEL=job["model"], CUDA_DEVICE_MAX_CONNECTIONS="1")
        sys.path.insert(0, job["folder"])
        sys.modules.pop("trimtab_reward", None)
        importlib.invalidate_caches()
        try:
            results[name] = globals()[job["to"]](job["words"], job["deep"])
        except (Exception, SystemExit):
            failures.append(f"{name}: {traceback.format_exc(-3)}")
    file.with_name("read.json").write_text(json.dumps(results, default=str))
    sys.exit("\n".join(failures) or 0)
