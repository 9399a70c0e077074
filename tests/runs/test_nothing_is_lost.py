"""A result is deleted only when its replacement is whole, and a start that trains no step deletes nothing."""

import errno
import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest

import trimtab
from tests.export.saved_run_support import export, same
from tests.runs_support import checkpoints, lines, on_call, outcome, raising, snapshot, summary
from trimtab.learner.learner import LocalLearner
from trimtab.runs.checkpoints import CHECKSUMS, find_damage
from trimtab.runs.folder import RunFolder
from trimtab.runs.saved_run import open_run
from trimtab.runs.transactions import complete_publish, complete_restart, publish_model, stage_restart
from trimtab.tokenization.chat_tokenizer import ChatTokenizer

slow = pytest.mark.slow
RECIPE = {"model": "a/b", "tuning": {"method": "full", "dtype": "float32"}, "run": {"dir": "/run"}}


class Weights:
    """Stands for a learner. Its files hold a word, so that tests of the folder need no training."""

    def __init__(self, word):
        self.word = word

    def save(self, folder):
        for name in ("weights.safetensors", "weights.1.safetensors", f"{self.word}.bin"):
            (folder / name).write_text(self.word)


def fill(folder, word, steps):
    folder.begin(0, RECIPE, {}, versions={"trimtab": "0"}, word=word)
    for step in steps:
        folder.metrics.append([{"step": step, "word": word}])
        folder.checkpoints.save(step, [Weights(word)])


def finished_run(name="run"):
    folder = RunFolder(Path(name).absolute())
    folder.path.mkdir()
    fill(folder, "old", [1, 2, 3])
    publish_model(folder, 3, Weights("old").save)
    folder.update_summary(status="finished", steps=3)
    (folder.model / "mine.gguf").write_text("mine")
    return folder


def flip_a_bit(path):
    content = bytearray(Path(path).read_bytes())
    content[-1] ^= 0x40
    Path(path).write_bytes(content)


class Killed(BaseException):
    pass


def is_killed_at(moment, monkeypatch, action, *arguments):
    """Run `action`, with every change to a folder failing from call number `moment` on, as if the process had died."""
    calls = itertools.count()

    def dying(original):
        def call(*arguments, **options):
            if next(calls) >= moment:
                raise Killed
            return original(*arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir", "mkdir"):
            patch.setattr(os, name, dying(getattr(os, name)))
        try:
            action(*arguments)
        except Killed:
            return True
    return False


@pytest.fixture
def _no_flushing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.usefixtures("_no_flushing")
def test_a_restart_killed_at_any_moment_leaves_one_whole_run(monkeypatch):
    def restart(folder):
        home = folder.path
        stage_restart(folder)
        fill(folder, "new", [2])
        complete_restart(home)

    seen = set()
    for moment in itertools.count():
        folder = finished_run(name := f"run{moment}")
        if not is_killed_at(moment, monkeypatch, restart, folder):
            break
        run = open_run(name)
        word = run.checkpoint.read_text()
        assert (run.step, run.folder.summary["word"], run.warnings) == ({"old": 3, "new": 2}[word], word, ())
        complete_restart(Path(name))
        seen.add(surviving := summary(name)["word"])
        assert surviving == "new" or word == "old"
        assert checkpoints(name) == {"old": [1, 2, 3], "new": [2]}[surviving]
        assert {line["word"] for line in lines("metrics", name)} == {surviving}
        assert Path(name, "model/old.bin").exists() == (surviving == "old")
        assert Path(name, "model/mine.gguf").exists()
    assert seen == {"old", "new"}


@pytest.mark.usefixtures("_no_flushing")
def test_replacing_the_model_never_leaves_a_mixture_and_keeps_the_users_files(monkeypatch):
    seen = set()
    for moment in itertools.count():
        folder = finished_run(f"run{moment}")
        if not is_killed_at(moment, monkeypatch, publish_model, folder, 4, Weights("new").save):
            break
        assert len({path.read_text() for path in folder.model.glob("weights*")}) <= 1
        complete_publish(RunFolder.open(folder.path))
        seen.add(word := (folder.model / "weights.safetensors").read_text())
        assert {path.name for path in folder.model.glob("*.[bg]*")} == {f"{word}.bin", "mine.gguf"}
        assert find_damage(folder.model) is None
        assert summary(folder.path)["model_step"] in (None, {"old": 3, "new": 4}[word])
    assert seen == {"old", "new"}


@pytest.mark.parametrize("damage", [flip_a_bit, os.remove, lambda path: Path(path).write_text("")])
@pytest.mark.parametrize("file", ["weights.safetensors", "weights.1.safetensors"])
def test_damaged_weights_are_named_and_the_next_whole_ones_are_read(damage, file):
    finished_run()
    damage(f"run/checkpoints/step-000003/{file}")
    run = open_run("run")
    assert (run.step, run.checkpoint) == (3, None)
    assert f"step-000003 is damaged: {file}" in run.warnings[0]
    damage(f"run/model/{file}")
    run = open_run("run")
    assert (run.step, run.model_dir, len(run.warnings)) == (2, None, 2)
    with pytest.raises(trimtab.InputError, match="step-000003 is damaged"):
        open_run("run", "3")


def test_checksums_cover_a_save_in_the_background_and_may_be_absent():
    class InBackground:
        def save(self, folder):
            return lambda: (folder / "state.json").write_text("[1]")

    folder = finished_run()
    folder.checkpoints.save(4, [InBackground()])()
    assert folder.checkpoints.find_damage(4) is None
    Path("run/checkpoints/step-000004/state.json").write_text("[2]")
    assert "state.json does not match its checksum" in folder.checkpoints.find_damage(4)
    Path("run/checkpoints/step-000004", CHECKSUMS).unlink()
    assert folder.checkpoints.find_damage(4) is None
    Path("run/checkpoints/step-000004/state.json").write_text("[2")
    assert "state.json is not readable" in folder.checkpoints.find_damage(4)


def broken(completion):
    return undefined_name  # noqa: F821


def test_a_restart_that_fails_leaves_the_earlier_run_as_it_was(recipe):
    def breaks_later(completions, trainer_state):
        return [1 / (trainer_state.global_step < 1), 0, 0, 0]

    trimtab.train(recipe())
    before = snapshot("run")
    for reward in ({"use": broken}, {"use": breaks_later, "on_error": "stop"}):
        with pytest.raises(trimtab.TrimtabError, match=r"NameError|ZeroDivisionError"):
            trimtab.train(recipe(reward=[reward | {"isolate": False}]), restart=True)
        assert snapshot("run") == before


@slow
def test_a_restart_that_is_interrupted_after_a_step_can_be_resumed(recipe, monkeypatch):
    trimtab.train(recipe(run={"dir": "unbroken", "seed": 1}))
    trimtab.train(recipe())
    on_call(monkeypatch, LocalLearner, "step", 1, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        trimtab.train(recipe(run={"seed": 1}), restart=True)
    assert (checkpoints(), summary()["status"]) == ([1], "interrupted")
    trimtab.train(recipe(run={"seed": 1}))
    assert outcome("run") == outcome("unbroken")


@slow
def test_checkpoints_are_pruned_only_as_asked_and_only_after_a_new_one(recipe):
    def falling(completions, trainer_state):
        return [len(text) / 99 - trainer_state.global_step for text in completions]

    def train(**run):
        reward = [{"use": falling, "isolate": False}]
        trimtab.train(recipe(reward=reward, data={"eval": 0.2}, run={"steps": 4, "save_every": 1} | run))
        return checkpoints(), summary()["best_step"]

    assert train(keep=8, keep_best=True) == ([1, 2, 3, 4], 1)
    assert train() == ([1, 2, 3, 4], 1)
    assert train(steps=5) == ([1, 2, 3, 4, 5], 1)
    assert train(steps=5, keep=1) == train(steps=5, keep=1) == ([1, 2, 3, 4, 5], 1)
    assert train(steps=6, keep=1) == ([1, 6], 1)


@slow
def test_one_flipped_bit_never_reaches_the_model_or_an_export(recipe, capsys):
    job = recipe(run={"save_every": 1})
    trimtab.train(job)
    expected, good = outcome("run"), shutil.copytree("run/model", "good")
    flip_a_bit("run/checkpoints/step-000002/weights.safetensors")
    assert export("adapter") == 0
    assert same("out", good)
    assert "step-000002 is damaged" in "".join(capsys.readouterr())
    with pytest.raises(trimtab.InputError, match="step-000002 is damaged"):
        trimtab.train(job, from_step=2)
    with pytest.raises(trimtab.InputError, match="2 steps are done already"):
        trimtab.train(recipe(run={"save_every": 1, "steps": 1}))
    trimtab.train(job)
    assert (outcome("run"), checkpoints("run/set-aside/1")) == (expected, [2])

    flip_a_bit("run/model/adapter_model.safetensors")
    trimtab.train(job)
    assert outcome("run") == expected

    Path("run/checkpoints/step-000002", CHECKSUMS).unlink()  # As the first release wrote it.
    flip_a_bit("run/checkpoints/step-000002/weights.safetensors")
    trimtab.train(job)
    assert outcome("run") == expected


@slow
@pytest.mark.xdist_group("ray")
def test_sharded_workers_replace_an_earlier_run_and_pass_over_a_damaged_shard(recipe):
    pytest.importorskip("ray")
    sft = {"reward": None, "sampling": None, "algorithm": {"name": "sft", "group_size": None}}
    trimtab.train(recipe(run={"steps": 5}, **sft))
    sharded = recipe(resources={"workers": 2, "sharding": True}, run={"steps": 3, "save_every": 1}, **sft)
    trimtab.train(sharded, restart=True)
    assert (checkpoints(), len(lines("metrics"))) == ([2, 3], 3)
    flip_a_bit("run/checkpoints/step-000003/second_moments.1.safetensors")
    trimtab.train(recipe(run={"steps": 3}, **sft))
    log = Path("run/train.log").read_text()
    assert "second_moments.1.safetensors does not match its checksum" in log
    assert "Resuming after step 2" in log


@slow
def test_a_run_whose_summary_is_lost_exports_and_resumes(recipe):
    trimtab.train(recipe(run={"dir": "unbroken", "steps": 3}))
    trimtab.train(recipe())
    Path("run/summary.json").write_text('{"form')
    trimtab.train(recipe(run={"steps": 3}))
    assert outcome("run") == outcome("unbroken")
    for number, name in enumerate(["summary.json", ".summary.json.copy"]):
        Path("run", name).unlink()
        assert export("adapter", out=f"out{number}") == 0
        assert same(f"out{number}", "unbroken/model")
    with pytest.raises(trimtab.InputError, match="Restore it to resume"):
        trimtab.train(recipe(run={"steps": 4}))


@slow
@pytest.mark.parametrize("restart", [False, True])
def test_a_disk_that_fills_at_any_file_is_explained_and_loses_nothing(recipe, monkeypatch, restart):
    job = recipe(data={"eval": 0.2})
    trimtab.train(recipe(data={"eval": 0.2}, run={"dir": "unbroken"}))
    trimtab.train(recipe(data={"eval": 0.2}, run={"steps": 1}))
    Path("run").rename("earlier")
    original, tried, is_full = Path.open, set(), False

    def open_on_a_filling_disk(path, mode="r", *arguments, **options):
        """The disk fills at the first file that it has not filled at before, and stays full."""
        nonlocal is_full
        if mode[0] in "wa" and "run" in path.parts and (is_full or path.absolute() not in tried):
            tried.update([] if is_full else [path.absolute()])
            is_full = True
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(path, mode, *arguments, **options)

    while True:
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("earlier", "run")
        is_full = False
        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", open_on_a_filling_disk)
            try:
                trimtab.train(job, restart=restart)
                break
            except trimtab.TrimtabError as error:
                assert "No space left" in str(error)
        run = open_run("run")
        assert run.step in (1, 2)
        assert run.warnings == ()
    assert len(tried) > 10
    assert outcome("run")[3] == outcome("unbroken")[3]


@slow
@pytest.mark.parametrize(
    "error", [Exception("No space left on device (os error 28)"), OSError(errno.ENOSPC, "No space left on device")]
)
def test_a_full_disk_at_the_tokenizer_is_explained_and_keeps_the_earlier_model(recipe, monkeypatch, capsys, error):
    trimtab.train(recipe())
    before = snapshot("run/model")
    monkeypatch.setattr(ChatTokenizer, "save", lambda *_: raising(error)())
    with pytest.raises(trimtab.TrimtabError, match=r"could not be read or written: .*No space left"):
        trimtab.train(recipe(run={"steps": 3}))
    assert snapshot("run/model") == before
    assert export() == 1
    assert "Make room" in capsys.readouterr().err
