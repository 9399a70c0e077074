"""Jobs for other trainers: what is written, what is refused, and what the launch command would be."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from ruamel.yaml import YAML

from tests.export.jobs_support import NASTY, export, flags, launched, overrides, rows
from tests.runs_support import small_recipe, snapshot, write_rows
from trimtab import InputError, Recipe
from trimtab.cli import main
from trimtab.commands.export import run_export
from trimtab.export import TRAINERS
from trimtab.export.trainers import megatron
from trimtab.recipe.fields import schema_keys

BATCH = {"rows_per_step": 8, "group_size": 4, "updates_per_step": 2}


def config(name="config.json"):
    return (
        YAML(typ="safe").load(Path("job", name)) if name.endswith("yaml") else json.loads(Path("job", name).read_text())
    )


def with_config(folder, **changes):
    """A model that has no files but its configuration."""
    Path("bare").mkdir(exist_ok=True)
    Path("bare/config.json").write_text(json.dumps(json.loads(Path(folder, "config.json").read_text()) | changes))
    return Path("bare").absolute()


def test_each_trainer_counts_the_batch_its_own_way(tiny):
    def exported(to):
        export(tiny(), to, force=True, machine="8xh100", algorithm=BATCH, resources={"workers": 4})
        return launched("job")

    words = exported("verl")
    assert words[:3] == ["python3", "-m", "verl.trainer.main_ppo"]
    keys = ("data.train_batch_size", "actor_rollout_ref.actor.ppo_mini_batch_size", "actor_rollout_ref.rollout.n")
    assert [overrides(words)[key] for key in (*keys, "trainer.n_gpus_per_node")] == ["8", "4", "4", "4"]

    assert exported("trl") == ["torchrun", "--standalone", "--nproc-per-node", "4", "train.py"]
    arguments = config()["arguments"]
    assert arguments["per_device_train_batch_size"] * arguments["gradient_accumulation_steps"] * 4 == 16
    assert (arguments["generation_batch_size"], arguments["max_steps"]) == (32, 4)

    settings = flags(exported("slime"))
    assert [settings[name] for name in ("rollout-batch-size", "global-batch-size", "colocate")] == ["8", "16", ""]
    assert (settings["attention-dropout"], settings["calculate-per-token-loss"]) == ("0.0", "")

    assert exported("trinity")[:2] == ["trinity", "run"]
    settings = config("config.yaml")
    assert (settings["buffer"]["batch_size"], settings["buffer"]["train_batch_size"], settings["mode"]) == (
        8,
        16,
        "both",
    )
    assert (settings["cluster"]["gpu_per_node"], settings["explorer"]["rollout_model"]["engine_num"]) == (8, 4)
    assert not Path("job/config.sh").exists() and not Path("job/data/train.jsonl").exists()


CHANGES = {
    "algorithm": {"rows_per_step": 4, "group_size": 3, "updates_per_step": 2, "passes": 2, "clip_low": 0.1}
    | {"clip_high": 0.3, "advantage": "centered", "ratio": "sequence", "importance_cap": 3, "kl_coef": 0.3}
    | {"loss_average": "constant", "kl_estimator": "abs", "entropy_coef": 0.1, "kl_in_reward": {}, "resample": {}}
    | {"overlong_penalty": 0.5, "mask_truncated": True, "staleness": 1, "loss": "cispo"},
    "sampling": {"max_new_tokens": 9, "temperature": 0.5, "top_p": 0.5, "top_k": 5, "min_p": 0.1, "stop": "x"},
    "optimizer": {"name": "adamw_8bit", "lr": 0.5, "schedule": "linear", "warmup": 1, "weight_decay": 0.1}
    | {"betas": [0.5, 0.5], "max_grad_norm": 2},
    "tuning": {"method": "qlora", "rank": 2, "alpha": 5, "targets": "q_proj", "train_modules": "norm"}
    | {"dtype": "float16", "layers_version": 1},
    "eval": {"every": 1, "samples": 2, "limit": 1, "sampling": {"temperature": 0}, "metric": "letters"}
    | {"patience": 2},
    "run": {"steps": 3, "seed": 1, "save_every": 3, "keep": 5, "keep_best": True, "max_hours": 1, "trackers": "wandb"}
    | {"callbacks": "score.py:letters"},
}
SAME = {
    "slime": {"tuning.method", "tuning.rank", "tuning.alpha", "tuning.targets", "tuning.train_modules", "run.keep"}
    | {"tuning.layers_version"},
    "trinity": {"algorithm.importance_cap"},
}
"""These keys are listed as differences whatever their values are."""


@pytest.mark.slow
@pytest.mark.parametrize("to", TRAINERS)
def test_no_key_is_ignored(tiny, to):
    """Each key changes the export, or is listed as a difference."""
    base = {"data": {"eval": 0.3}, "tuning": {"method": "lora"}, "algorithm": {"kl_coef": 0.1}}
    base["sampling"] = {"engine": "vllm"}

    def outcome(section="run", **keys):
        export(tiny(), to, force=True, **base | {section: base.get(section, {}) | keys})
        return snapshot("job")

    before = outcome()
    tried = {
        f"{section}.{name}": outcome(section, **{name: CHANGES[section][name]})
        for section in CHANGES
        for name in CHANGES[section]
    }
    assert {key for key, after in tried.items() if after == before} == SAME.get(to, set())
    keys = {
        ".".join(key.split(".")[:2])
        for key, _ in schema_keys(Recipe)
        if key.startswith(tuple(f"{s}." for s in CHANGES))
    }
    elsewhere = {"algorithm.name", "algorithm.critic", "algorithm.beta", "algorithm.teacher", "sampling.engine"}
    elsewhere |= {"algorithm.loss_args", "algorithm.advantage_args"}
    assert keys - set(tried) == elsewhere | {"run.dir", "run.epochs", "tuning.expert_rank"}


@pytest.mark.parametrize(
    ("to", "changes", "words"),
    [
        ("slime", {"tuning": {"method": "lora"}}, "tuning.method: slime has no LoRA, so this becomes full"),
        ("verl", {"sampling": {"min_p": 0.1, "stop": "x"}}, "sampling.min_p: .*\n  sampling.stop: "),
        ("trl", {"algorithm": {"name": "cispo", "clip_low": 0.2}}, "algorithm.clip_low: TRL has no lower bound"),
        ("slime", {"algorithm": {"name": "ppo", "loss": "cispo"}}, "algorithm.loss: slime has only PPO's loss"),
        ("trl", {"algorithm": {"name": "dapo"}}, "algorithm.resample: TRL cannot"),
        (
            "trinity",
            {"algorithm": {"rows_per_step": 5, "updates_per_step": 2}},
            "5 rows only evenly, so this becomes 1",
        ),
    ],
)
def test_what_would_change_the_learning_needs_force_and_is_then_recorded(tiny, to, changes, words):
    with pytest.raises(InputError, match=f"(?s){words}.*--force"):
        export(tiny(), to, **changes)
    assert not Path("job").exists()
    warnings = export(tiny(), to, force=True, **changes).warnings
    assert warnings and all(warning in Path("job/README.md").read_text() for warning in warnings)


def test_a_mixture_or_a_curriculum_is_not_exported_as_a_plain_shuffle(tiny):
    rows = [{"prompt": f"Row {n}", "answer": "1"} for n in range(4)]
    first, second = {"path": write_rows("a.jsonl", rows)}, {"path": write_rows("b.jsonl", rows)}
    with pytest.raises(InputError, match=r"(?s)data\.train\.weight: .*data\.order: .*--force"):
        export(tiny(), "trl", data={"train": [first | {"weight": 2}, second], "order": "file"})
    with pytest.raises(InputError, match=r"data\.train\.0\.reward: TRL is given one reward"):
        export(tiny(), "trl", force=True, data={"train": [first | {"reward": "exact"}, second]})


def test_a_forced_change_of_method_takes_that_methods_default_rate(tiny):
    export(tiny(), "slime", force=True, tuning={"method": "lora"}, optimizer={"lr": None})
    assert flags(launched("job"))["lr"] == "5e-06"


@pytest.mark.parametrize(
    ("to", "changes", "words"),
    [
        (
            "trl",
            {"algorithm": {"name": "ppo"}},
            "ppo cannot be exported to TRL. Export it --to verl or slime or trinity",
        ),
        ("verl", {"algorithm": {"loss": "mine.py:loss"}}, "algorithm.loss: verl cannot run your own loss"),
        ("trl", {"algorithm": {"advantage": "mine.py:rank"}}, "algorithm.advantage: TRL cannot run your own"),
        ("verl", {"env": {"tools": "score.py:letters"}}, "env: an export holds one turn"),
        ("trl", {"env": {"agent": {"command": "node"}}}, "env: an export holds one turn"),
        ("verl", {"resources": {"workers": 2}}, "needs 2 GPUs, and the machine has 1"),
        ("verl", {"sampling": {"max_new_tokens": 10**6}}, "sampling.max_new_tokens: verl needs room"),
        ("verl", {"data": {"max_prompt_tokens": 2}}, "no usable row. Dropped 10 rows"),
        ("trl", {"reward": "score.py:missing"}, "has no function missing"),
    ],
)
def test_what_no_job_could_do_is_refused_even_with_force(tiny, to, changes, words):
    with pytest.raises(InputError, match=words):
        export(tiny(), to, force=True, **changes)


@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        ({"tensor_model_parallel_size": 8}, "8 does not divide the model's 4 key-value heads. Choose from: 1, 2, 4"),
        ({"pipeline_model_parallel_size": 5}, "5 does not divide the model's 12 layers"),
        ({"pipeline_model_parallel_size": 4, "virtual_pipeline_model_parallel_size": 2}, "3 layers per stage"),
        ({"expert_model_parallel_size": 3}, "3 does not divide the model's 16 experts"),
        ({"expert_model_parallel_size": 16}, "a multiple of 16 GPUs, and the job has 8"),
        ({"pipeline_model_parallel_size": 3}, "a multiple of 3 GPUs"),
        ({"tensor_model_parallel_size": 2, "sequence_parallel": False}, "needs it for experts"),
        ({"recompute_granularity": "full", "recompute_num_layers": 13}, "only 12 layers"),
        ({"recompute_granularity": "selective", "recompute_modules": "mla_up_proj"}, "no latent attention"),
    ],
)
def test_megatron_is_checked_against_the_model_and_the_gpus(tiny, sizes, words):
    model = with_config(tiny(), num_hidden_layers=12, num_attention_heads=8, num_key_value_heads=4, num_experts=16)
    with pytest.raises(InputError, match=f"export.megatron.*{words}"):
        export(model, "verl", machine="8xh100", export={"megatron": sizes}, resources={"workers": None})


def test_expert_parallel_goes_to_megatron_and_is_refused_without_it(tiny):
    pinned = {"expert_parallel": 2, "workers": 4, "micro_batch_tokens": 512, "checkpointing": True}
    changes = {"machine": "8xh100", "force": True, "resources": pinned}
    export(tiny("qwen3_moe"), "slime", **changes)
    assert flags(launched("job"))["expert-model-parallel-size"] == "2"
    export(tiny("qwen3_moe"), "verl", export={"megatron": {"recompute_granularity": "full"}}, **changes)
    assert overrides(launched("job"))["actor_rollout_ref.actor.megatron.expert_model_parallel_size"] == "2"
    with pytest.raises(InputError, match=r"it is 2, and export\.megatron\.expert_model_parallel_size is 4"):
        export(tiny("qwen3_moe"), "verl", export={"megatron": {"expert_model_parallel_size": 4}}, **changes)
    for to in ("verl", "trl", "trinity"):
        with pytest.raises(InputError, match=r"resources\.expert_parallel: .* would use FSDP"):
            export(tiny("qwen3_moe"), to, **changes)


def test_a_dense_model_has_no_experts_to_divide(tiny):
    with pytest.raises(InputError, match="expert_model_parallel_size: the model has no experts"):
        export(tiny(), "slime", machine="8xh100", export={"megatron": {"expert_model_parallel_size": 2}})


def test_megatron_takes_the_whole_machine_but_trinitys_samplers(tiny):
    changes = {"export": {"megatron": {"tensor_model_parallel_size": 2}}, "resources": {"workers": None}}
    changes |= {"algorithm": {"rows_per_step": 24}, "machine": "2x8xh100", "force": True}
    assert "16 GPUs on 2 nodes, Megatron, tensor parallel 2" in export(tiny(), "verl", **changes).lines[3]
    assert overrides(launched("job"))["model_engine"] == "megatron"
    assert "8 GPUs, 8 more to sample" in export(tiny(), "trinity", **changes).lines[3]
    with pytest.raises(InputError, match="a multiple of 2 GPUs, and one more to sample, and the job has 2"):
        export(tiny(), "trinity", **changes | {"machine": "2xh100"})


def test_gpus_that_the_batch_cannot_fill_are_left_and_the_batch_stays(tiny):
    report = export(tiny(), "trl", machine="8xh100", algorithm={"rows_per_step": 3}, resources={"workers": 8})
    assert "so 6 of 8 GPUs learn" in "".join(report.lines)
    assert config()["arguments"]["generation_batch_size"] == 12


def test_slime_gets_the_smallest_replica_that_holds_a_large_model():
    shape = megatron.ModelShape.from_config(
        {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
    )
    sizes = [megatron.choose_sizes(shape, billions * 10**9, 64, 8, 80 * 2**30) for billions in (7, 32, 70)]
    assert [(s.tensor_model_parallel_size, s.pipeline_model_parallel_size) for s in sizes] == [(1, 1), (8, 1), (8, 2)]


@pytest.mark.slow
def test_the_plans_sizes_are_used_and_a_job_that_does_not_fit_is_still_exported(tiny):
    unpinned = {"micro_batch_tokens": None, "checkpointing": None, "workers": None}
    export(tiny(), "trl", resources=unpinned, sampling={"max_new_tokens": 64})
    assert config()["arguments"]["per_device_train_batch_size"] > 1
    assert not config()["arguments"]["activation_checkpointing"]
    report = export(tiny(), "trl", force=True, machine="2xh100", resources=unpinned | {"memory_limit": "10MB"})
    assert "trimtab's learner would not fit" in "".join(report.lines)
    assert config()["arguments"]["per_device_train_batch_size"] == 1
    assert config()["arguments"]["fsdp_config"]["activation_checkpointing"]


def test_rows_are_those_that_a_run_would_use(tiny):
    texts = [{"Question": f"Row {n}" * (40 if n == 3 else 1), "Answer": "2026-01-02"} for n in range(6)]
    data = {"train": write_rows("own.jsonl", texts), "eval": 0.2, "max_prompt_tokens": 100}
    report = export(tiny(), "verl", data=data, chat={"system": "Be brief."}, algorithm={"rows_per_step": 6})
    assert report.lines[2].startswith("Rows    4 to train on, 1 held out. Dropped 1 row for a prompt of more than 100")
    train, held_out = (pq.read_table(f"job/data/{part}.parquet").to_pylist() for part in ("train", "eval"))
    assert len(train) == 8  # Twice over, or verl would have no whole batch.
    assert {row["prompt"][1]["content"] for row in train + held_out} == {f"Row {n}" for n in (0, 1, 2, 4, 5)}
    assert held_out[0]["prompt"] not in [row["prompt"] for row in train]
    assert train[0]["prompt"][0] == {"role": "system", "content": "Be brief."}
    assert train[0]["reward_model"] == {"ground_truth": "2026-01-02"}


def test_held_out_rows_are_not_exported_for_training(tiny):
    texts = [{"prompt": f"Row {n}"} for n in range(4)]
    export(tiny(), "trl", data={"train": write_rows("all.jsonl", texts), "eval": write_rows("some.jsonl", texts[:2])})
    assert [row["prompt"][0]["content"] for row in rows("job/data/train.jsonl")] == ["Row 2", "Row 3"]


@pytest.mark.parametrize(
    ("row", "lost"),
    [
        ({"prompt": "Q", "tools": [{"name": "add"}]}, "tools"),
        ({"prompt": "Q", "chat_template_kwargs": {"mood": "calm"}}, "chat_template_kwargs"),
        ({"prompt": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "So"}]}, "opening words"),
        ({"prompt": "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"}, "already in the chat format"),
    ],
)
def test_what_another_trainer_would_lose_of_a_row_is_refused(tiny, row, lost):
    with pytest.raises(InputError, match=lost):
        export(tiny(), "trl", data={"train": write_rows("own.jsonl", [row])})


def test_raw_prompts_stay_raw(tiny):
    for to in ("trl", "slime"):
        export(tiny(), to, force=True, chat={"template": "none"})
        assert rows("job/data/train.jsonl")[0]["prompt"].endswith("Row 0")
    assert "apply-chat-template" not in flags(launched("job"))


def test_users_text_is_never_run(tiny):
    model = Path(f"model {NASTY}".replace("${", "$ {")).absolute()
    model.symlink_to(tiny())
    chat = {"template": "{{ mood }}", "template_args": {"mood": NASTY}}
    for to in TRAINERS:
        export(model, to, f"$(touch hacked) {to}", force=True, chat=chat, run={"dir": "$(touch hacked)"})
        words = launched(f"$(touch hacked) {to}")
        assert to != "slime" or str(model) in words
    assert not list(Path().rglob("hacked"))


def test_a_variables_value_is_in_no_file_and_is_filled_in_at_launch(tiny, monkeypatch):
    monkeypatch.setenv("MODELS", str(tiny().parent))
    monkeypatch.setenv("TOKEN", "a-secret-value")
    reward = [{"use": "regex", "args": {"pattern": "${TOKEN}"}}]
    for to in TRAINERS:
        report = export(f"${{MODELS}}/{tiny().name}", to, to, reward=reward)
        for secret in (str(tiny()), "a-secret-value"):
            assert not any(secret.encode() in content for content in snapshot(to).values())
            assert secret not in str(report.lines)
    assert flags(launched("slime", MODELS=str(tiny().parent)))["hf-checkpoint"] == str(tiny())
    with pytest.raises(subprocess.CalledProcessError):
        launched("verl")


@pytest.mark.slow
def test_the_wrapper_scores_without_trimtab_installed_and_the_export_imports_no_torch(tiny):
    rewards = [{"use": "score.py:letters", "weight": 2}, "exact"]
    export(tiny(), "verl", "first", reward=rewards, algorithm={"name": "dapo"})
    Path("try.py").write_text(
        "import sys, trimtab.cli\n"
        "trimtab.cli.main(['export', 'recipe.json', '--to', 'verl', '--out', 'job', '--machine', 'h100'])\n"
        "assert 'torch' not in sys.modules\n"
    )
    subprocess.run([sys.executable, "try.py"], check=True)
    assert zipfile.is_zipfile("job/trimtab.zip")
    Path("score.py").unlink()
    task = pq.read_table("job/data/train.parquet")["extra_info"][3].as_py()
    script = (
        "import asyncio, json, trimtab_reward, trimtab\n"
        "assert 'trimtab.zip' in trimtab.__file__\n"
        "async def both():\n"
        f"    infos = [{task} | {{'completion_ids': [1] * count}} for count in (1, 8)]\n"
        "    scores = [await trimtab_reward.compute_score('', t, '', i) for t, i in zip(['3', 'abcd'], infos)]\n"
        "    print(json.dumps([[score['score'], score['unshaped']] for score in scores]))\n"
        "asyncio.run(both())\n"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd="job", env={}, capture_output=True, text=True)
    assert done.stdout and json.loads(done.stdout) == [[1, 1], [0, 1]], done.stderr


@pytest.mark.slow
def test_an_export_carries_the_sandbox_for_the_code_reward(tiny):
    row = {"prompt": "def f():\n", "entry_point": "f", "test": "def check(g):\n    assert g() == 1"}
    Path("code.jsonl").write_text(f"{json.dumps(row)}\n" * 8)
    export(tiny(), "verl", reward="code", data={"train": "code.jsonl"})
    task = pq.read_table("job/data/train.parquet")["extra_info"][0].as_py() | {"completion_ids": [1]}
    script = (
        "import asyncio, trimtab_reward, trimtab\n"
        "assert 'trimtab.zip' in trimtab.__file__\n"
        "for text in ('    return 1', '    return 2'):\n"
        f"    print(asyncio.run(trimtab_reward.compute_score('', text, '', {task}))['score'])\n"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd="job", env={}, capture_output=True, text=True)
    assert done.stdout.split() == ["1.0", "0.0"], done.stderr


def test_force_replaces_an_earlier_job_and_leaves_what_the_user_added(tiny):
    export(tiny(), "trinity")
    Path("job/data/train/notes.txt").write_text("mine")
    with pytest.raises(InputError, match="holds an earlier export"):
        export(tiny(), "verl")
    export(tiny(), "verl", force=True)
    assert sorted(path.name for path in Path("job/data").rglob("*")) == ["notes.txt", "train", "train.parquet"]


def test_the_command_takes_overrides_and_needs_no_gpu(tiny, capsys):
    Path("recipe.json").write_text(json.dumps(small_recipe(tiny())))
    main(["export", "recipe.json", "tuning.method=full", "run.steps=7", "--to", "slime", "--out", "job"])
    assert "Steps   7 of grpo" in capsys.readouterr().out
    for option in ({"step": "1"}, {"dtype": "float16"}):
        with pytest.raises(InputError, match=f"--{next(iter(option))}: "):
            run_export("recipe.json", to="verl", out="other", **option)


def test_a_run_folders_code_runs_only_if_its_recipe_is_named(tiny):
    Path("theirs").mkdir()
    Path("theirs/own.py").write_text("open('ran', 'w').close()\ndef own(completion):\n    return 1\n")
    recipe = small_recipe(tiny(), reward="own.py:own", data={"train": "../rows.jsonl"})
    Path("theirs/recipe.yaml").write_text(json.dumps(recipe))
    with pytest.raises(InputError, match="If you trust them, name theirs"):
        run_export("theirs", to="verl", out="job")
    assert not Path("ran").exists()
    run_export("theirs", to="verl", out="job", overrides=["reward=exact"])
    run_export("theirs/recipe.yaml", to="verl", out="job", force=True)
    assert Path("ran").exists()


@pytest.mark.parametrize(
    "changes",
    [
        {"model": "org/${PRIVATE}"},
        {"data": {"train": "${PRIVATE}"}},
        {"reward": {"use": "regex", "args": {"pattern": "${PRIVATE}"}}},
    ],
)
def test_a_run_folder_reads_no_variable(tiny, monkeypatch, changes):
    monkeypatch.setenv("PRIVATE", "abc")  # It is too short to be hidden in an error.
    monkeypatch.setattr("trimtab.commands.export_job._resolve", lambda *_, **__: pytest.fail("It was not refused."))
    Path("theirs").mkdir()
    Path("theirs/recipe.yaml").write_text(json.dumps(small_recipe(tiny(), reward="exact") | changes))
    with pytest.raises(InputError, match=r"\$\{PRIVATE\} in .* came with the run folder"):
        run_export("theirs", to="trl", out="job")


def test_an_adapter_is_only_trained_on_where_it_would_also_be_the_reference(tiny):
    Path("adapter").mkdir()
    settings = {"peft_type": "LORA", "base_model_name_or_path": str(tiny()), "r": 4, "lora_alpha": 8}
    Path("adapter/adapter_config.json").write_text(json.dumps(settings))
    for to, method in (("trl", "full"), ("verl", "lora")):
        with pytest.raises(InputError, match="from an adapter"):
            export("adapter", to, force=True, tuning={"method": method})
    export("adapter", "trl", tuning={"method": "lora"})
    assert (config()["adapter_base"], config()["lora"]) == (str(tiny()), None)


@pytest.mark.parametrize("to", ["trl", "verl", "trinity"])
def test_lora_on_a_mixture_is_refused_unless_it_names_no_experts(tiny, to):
    with pytest.raises(InputError, match="whether routed experts and routers get an adapter"):
        export(tiny("qwen3_moe"), to, tuning={"method": "lora"})
    export(tiny("qwen3_moe"), to, tuning={"targets": ["q_proj"]})
    assert Path("job/launch.sh").is_file()
