"""The names and digests that trimtab stores. Many are class or field names, so a rename can change a file format.

If a test here fails after a rename, keep the stored name. Do not change what the test expects: files that users already
have still hold it. A new key may be added. Changing or removing one takes a migration in `runs/formats.py`.
"""

import json
import re
import shutil
from dataclasses import asdict, fields
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import trimtab
from tests.runs_support import lines, summary
from trimtab.core.fast_paths import PathResult
from trimtab.core.records import EvalResult
from trimtab.core.settings import ParallelDims
from trimtab.doctor.checkup import Checkup
from trimtab.doctor.problems import MachineProblem
from trimtab.hardware.machine import Device, DriverFault, GpuProcess, Machine
from trimtab.job.inputs import open_inputs
from trimtab.models.safetensors_io import write_slices
from trimtab.models.tensor_slice import TensorSlice
from trimtab.runs.batch_io import RECORD_TYPES
from trimtab.runs.eval_log import EvalLog
from trimtab.runs.folder import RunFolder
from trimtab.runs.stages import stage_of_run, stages_to_json
from trimtab.runs.summary import RunSummary
from trimtab.training.evaluator import score_record
from trimtab.training.resolve import job_to_run
from trimtab.training.resume import fingerprints

RELEASE = Path(__file__).with_name("released") / "fb1cf46"
CODE = b"""from trimtab import Env, Reply

def letters(completion):
    return sum("a" <= c <= "z" for c in completion) / 6

class Game(Env):
    async def reset(self, row):
        return row["prompt"]

    async def step(self, message):
        return Reply("Over", 1.0, done=True)
"""
COMMON = {
    "model": "base",
    "data": {"train": "rows.jsonl", "eval": 0.25},
    "tuning": {"rank": 2, "dtype": "float32"},
    "run": {"dir": "run", "steps": 1},
    "resources": {"device": "cpu"},
}
SAMPLING = COMMON | {"reward": [{"use": "own.py:letters", "isolate": False}], "sampling": {"max_new_tokens": 4}}
SMALL_STEP = {"rows_per_step": 2, "group_size": 2}
RECIPES = {
    "ppo": SAMPLING | {"algorithm": {"name": "ppo", "staleness": 1, "kl_in_reward": {"coef": 0.01}, **SMALL_STEP}},
    "env": SAMPLING
    | {
        "algorithm": SMALL_STEP,
        "reward": [{"use": "exact", "isolate": False}],
        "env": {"use": "own.py:Game", "max_tokens": 100},
    },
    "distill": COMMON
    | {"algorithm": {"name": "distill", "teacher": "base", **SMALL_STEP}, "sampling": {"max_new_tokens": 4}},
    "sft": COMMON | {"algorithm": {"name": "sft"}, "chat": {"system": "Be brief."}},
    "dpo": COMMON | {"algorithm": {"name": "dpo"}, "data": {"train": "pairs.jsonl", "eval": "pairs.jsonl"}},
}

# The digests that these recipes' runs have stored.
MODEL = {"model": "710fe5e37de72da1", "chat.template": "a28ffcb6"}
MODEL_AND_ROWS = MODEL | {"data.train": "bb9ae4da98e5269d"}
FINGERPRINTS = {
    "distill": MODEL_AND_ROWS | {"algorithm.teacher": "710fe5e37de72da1"},
    "dpo": MODEL | {"data.train": "4e7543bac2de704d", "data.eval": "4e7543bac2de704d"},
}
NO_REWARD = "a330395cc0a53ad1"
REWARD_FINGERPRINTS = {"ppo": "55a392fd98e6dde2", "env": "d051f5074c9cb8bd"}
COMMON_RECORD = {
    "rows": "6b21c1ca4f7858d8",
    "environment": "dc937b59892604f5",
    "model": "f871af90b4eca208",
    "seed": "5feceb66ffc86f38",
}
SCORE_RECORDS = {
    "ppo": {"reward": "31fccfe152ac9df9", "settings": "e6d7d014e59bdf52"},
    "env": {"reward": "0b18da24c1236c58", "settings": "e6d7d014e59bdf52", "environment": "0153b2466a097e9e"},
    "distill": {"reward": "01f187ed2bfe4d83", "settings": "c83292ee31003d7b"},
    "sft": {"reward": "67a13f8fab1a749e", "settings": "5e3ba52bb803bcd3"},
    "dpo": {"reward": "67a13f8fab1a749e", "settings": "7cb8c253da4260ca", "rows": "6c1b996085ba8fdf"},
}


@pytest.fixture
def project(tmp_path):
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("runs"))
    Path("own.py").write_bytes(CODE)


def assert_names(actual, expected):
    assert set(actual) == set(expected.split())


def read_json(path):
    return json.loads(Path(path).read_bytes())


@pytest.mark.usefixtures("project")
def test_the_files_and_keys_of_a_run_folder():
    trimtab.train(RECIPES["ppo"])

    written = summary()
    assert_names(
        written,
        """format versions status steps total_steps rows warnings error tracking_id reward_errors unscored
        model revision base_revision partner_revisions earlier_stages given_keys fingerprints reward_fingerprint
        function_fingerprints
        column_roles python_values eval_before eval_after eval_metric eval_change eval_verdict eval_caveat eval_record
        eval_on_training_rows machine predicted_peak_bytes peak_bytes worker_peak_bytes out_of_memory
        best_step retention model_files model_step stopped_early longest_prompt rotary_length""",
    )
    assert_names(RunSummary.__optional_keys__ - set(written), "restarting rewinding")
    assert_names(written["rows"], "train eval dropped")
    assert_names(written["machine"], "device name memory_bytes")
    assert_names(written["retention"], "keep best_by")

    plan = read_json("run/plan.json")
    assert_names(
        plan,
        """fits parameters peak_bytes capacity_bytes phases process_bytes resources device_name dtype fast_path
        turned_off rough offloaded_bytes step_seconds run_seconds serving_bytes reasons notes suggestions more_gpus
        scaling""",
    )
    assert_names(plan["phases"], "load sample learn optimizer evaluate save")
    assert_names(plan["phases"]["learn"], "peak_bytes weights gradients optimizer activations cache overheads")
    assert_names(
        plan["resources"],
        """device micro_batch_tokens checkpointing offload parallel_episodes cache_tokens sampling_copy workers
        sharding sequence_parallel tensor_parallel expert_parallel sampler_devices sampler_parallel""",
    )

    checkpoint = Path("run/checkpoints/step-000001")
    assert_names(
        (path.name for path in checkpoint.iterdir()),
        """weights.safetensors first_moments.safetensors second_moments.safetensors optimizer.json
        critic_weights.safetensors critic_first_moments.safetensors critic_second_moments.safetensors
        critic_optimizer.json ahead.json ahead.safetensors algorithm.json signal.json source.json checksums.json
        eval_samples.jsonl""",
    )
    assert_names(read_json(checkpoint / "optimizer.json"), "attempts loss_scale steps")
    assert_names(read_json(checkpoint / "algorithm.json"), "skips_in_a_row kl_coef steps")
    assert_names(read_json(checkpoint / "algorithm.json")["skips_in_a_row"], "policy critic")
    assert_names(
        read_json(checkpoint / "signal.json"),
        "across_batch groups with_signal solved episodes unscored lowest highest ranges",
    )
    tensors = safe_open(checkpoint / "critic_weights.safetensors", "pt").keys()
    assert_names((name.rpartition(".")[2] for name in tensors if "lora" not in name), "value_weight value_bias")

    assert_names(
        lines("samples")[0], "step task_id group prompt completion messages reward rewards advantage finish_reason"
    )


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("name", RECIPES)
def test_the_digests_that_a_run_is_resumed_against(name):
    with open_inputs(trimtab.Recipe(**RECIPES[name])) as inputs:
        job = job_to_run(inputs)
        record = score_record(job)
    del record["platform"]  # It depends on the machine and on trimtab's version.
    assert record == COMMON_RECORD | SCORE_RECORDS[name]
    assert fingerprints(job) == FINGERPRINTS.get(name, MODEL_AND_ROWS)
    assert inputs.scorer.fingerprint == REWARD_FINGERPRINTS.get(name, NO_REWARD)


def test_the_tags_and_fields_of_a_pending_batch():
    stored = {tag: " ".join(field.name for field in fields(kind)) for tag, kind in RECORD_TYPES.items()}
    assert stored == {
        "Batch": "groups metrics",
        "Group": "episodes samples source",
        "Episode": "task messages text prompt_ids completion reward rewards error images sequences turns tool_errors "
        "out_of_turns failed_rewards is_all_reasoning environment",
        "Task": "id prompt row roles tools template_args source reward_key",
        "Completion": "ids logprobs entropies finish_reason experts",
        "Turn": "message tokens reward prompt_tokens parent",
        "Sample": "ids loss_mask values images experts",
        "Image": "digest places inputs",
        "Reply": "content reward done",
    }


def test_a_line_of_evals_jsonl():
    record = {"rows": "a"}
    score = EvalResult(
        mean=0.5,
        interval=(0.25, 0.75),
        count=2,
        metric="loss",
        is_loss=True,
        values=[0.0, 1.0],
        weights=[3, 4],
        others={"accuracy": EvalResult(1.0, None, 2, "accuracy")},
        record=record,
        on_training_rows=True,
        unscored=1,
        unscored_shares=[0.5, 0.0],
        extremes=[-1.0, 2.0],
        units=[0, 1],
    )
    log = EvalLog(RunFolder(Path()), record)
    log.append(3, score, change=EvalResult(0.125, None, 1))
    assert read_json("evals.jsonl") == {
        "step": 3,
        "score": 0.5,
        "interval": [0.25, 0.75],
        "count": 2,
        "metric": "loss",
        "lower_is_better": True,
        "values": [0.0, 1.0],
        "weights": [3, 4],
        "others": {"accuracy": {"score": 1.0, "interval": None, "count": 2}},
        "record": record,
        "settings": "60d6e21b",
        "on_training_rows": True,
        "unscored": 1,
        "unscored_shares": [0.5, 0.0],
        "extremes": [-1.0, 2.0],
        "units": [0, 1],
        "change": {"score": 0.125, "interval": None, "count": 1},
    }
    assert log.read() == {3: score}


def test_the_keys_of_a_stage():
    (stage,) = stages_to_json([stage_of_run(RunFolder.open(RELEASE / "runs/sft"), 2)])
    assert_names(
        stage,
        """start commit algorithm tuning step metric score_before score_after on_training_rows train_fingerprint
        held_out_share scored_rows rewards""",
    )


def test_the_header_of_a_sharded_checkpoint():
    top_half = TensorSlice(whole_shape=(4, 3), spans=(((0, 2),), ((0, 3),)))
    write_slices({"w": torch.zeros(2, 3)}, {"w": top_half}, Path("weights.safetensors"), 1, 2)
    assert safe_open("weights.1.safetensors", "pt").metadata() == {
        "trimtab_file": "2 of 2",
        "trimtab_pieces": '{"w": [[4, 3], [[[0, 2]], [[0, 3]]]]}',
    }


def test_the_keys_of_a_layout_in_a_plan():
    assert_names(
        asdict(ParallelDims()),
        "workers sharding sequence_parallel tensor_parallel expert_parallel sampler_devices sampler_parallel",
    )


def test_the_keys_of_doctor_json():
    machine = Machine(
        devices=(Device(backend="cuda", index=0, holders=(GpuProcess(pid=1),)),),
        faults=(DriverFault(backend="cuda", text="", remedy=""),),
    )
    report = Checkup(machine, problems=(MachineProblem("", ""),), paths=(PathResult("", "", "passed"),)).as_json()
    names = "format host devices nodes versions notes hidden_devices masks faults paths sandbox healthy problems"
    assert_names(report, names)
    assert_names(
        report["host"],
        """system memory_bytes free_bytes threads instructions free_disk_bytes processor physical_cores logical_cores
        load_percent""",
    )
    assert_names(
        report["devices"][0],
        """backend index position name uuid memory_bytes used_bytes free_bytes shared_memory compute_capability
        precisions holders load_percent temperature_celsius power_watts power_limit_watts pci_address numa_node
        mig_instances health""",
    )
    assert_names(report["devices"][0]["holders"][0], "pid name user memory_bytes graphics")
    assert_names(report["faults"][0], "backend text remedy index")
    assert_names(report["problems"][0], "text remedy command fatal")
    assert_names(report["paths"][0], "path device status dtypes reason")


def test_the_source_gets_only_keys_that_the_summary_has():
    """mypy checks `summary[key]` and `update_summary`, but it lets `get` take any key."""
    source = "".join(path.read_text(encoding="utf-8") for path in Path(trimtab.__file__).parent.rglob("*.py"))
    keys = set(re.findall(r'\bsummary\.get\(\s*"(\w+)"', source))
    assert keys
    assert keys <= RunSummary.__optional_keys__


def test_a_summary_key_from_a_later_release_survives_an_update():
    Path("summary.json").write_text(json.dumps({"format": 2, "versions": {"trimtab": "9"}, "later": [1]}))
    RunFolder.open(Path()).update_summary(steps=1)
    assert summary(".") == {"format": 2, "versions": {"trimtab": "9"}, "later": [1], "steps": 1}
