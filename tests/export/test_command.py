import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from tests.export.saved_run_support import export, make_run, run_lines, same
from tests.runs_support import snapshot
from trimtab.export import trained_model
from trimtab.models.files import locate_model


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def test_the_tokenizer_template_and_stop_tokens_are_those_of_training(tiny):
    base = Path(shutil.copytree(tiny(), "base"))
    edit(base / "generation_config.json", eos_token_id=[0], repetition_penalty=1.3)
    make_run(base, recipe={"chat": {"system": "Be brief."}, "sampling": {"temperature": 0.5}})
    before = snapshot("run")
    assert export() == 0
    text = AutoTokenizer.from_pretrained("out").apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    assert text == "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
    settings = GenerationConfig.from_pretrained("out")
    assert (settings.eos_token_id, settings.temperature, settings.top_k) == ([2, 0], 0.5, 0)
    assert settings.repetition_penalty in (None, 1)
    card = Path("out/README.md").read_text()
    assert "| Step | 2 |" in card
    assert str(Path.cwd()) not in card
    assert snapshot("run") == before


@pytest.mark.parametrize("to", ["adapter", "hf", "gguf", "ollama"])
def test_no_variables_value_is_exported(tiny, monkeypatch, capsys, to):
    shutil.copytree(tiny(), "hush-hush/base")
    monkeypatch.setenv("MODELS", str(Path("hush-hush").absolute()))
    make_run("hush-hush/base", recipe={"model": "${MODELS}/base"})
    assert export(to) == 0
    assert [path for path, content in snapshot("out").items() if b"hush-hush" in content] == []
    assert "hush-hush" not in capsys.readouterr().out


def test_a_run_folder_cannot_send_a_variable_to_the_hub(tiny, monkeypatch, capsys):
    make_run(tiny(), recipe={"model": "stranger/${PRIVATE}"})
    monkeypatch.setenv("PRIVATE", "hush-hush")
    asked = []
    monkeypatch.setattr(
        trained_model, "locate_model", lambda name, *_: asked.append(name) or locate_model(str(tiny()), None)
    )
    assert export("hf") == 2
    assert "came with the run folder" in " ".join(capsys.readouterr().err.split())
    assert asked == []
    assert export("hf", run="run/recipe.yaml") == 0
    assert asked == ["stranger/hush-hush"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["onnx"], "cannot export to onnx. Choose from: adapter, hf, gguf, ollama, verl"),
        (["hf", "run.steps=3"], "run.steps=3: weights are exported as they were trained"),
        (["hf", "--machine", "8xh100"], "--machine"),
        (["hf", "--step", "3"], "no checkpoint of step 3. Kept steps: 2, 4."),
        (["hf", "--step", "best"], "run.keep_best"),
        (["hf", "--step", "last"], "a number or best"),
        (["hf", "--dtype", "int8"], "bfloat16"),
        (["hf", "--quantize", "q8_0"], "--to hf writes none"),
        (["verl", "--quantize", "q8_0"], "--to verl writes none"),
        (["gguf", "--quantize", "q5_k_m"], "Choose from: f32, f16, bf16, q8_0, q4_k_m"),
        (["ollama", "--quantize", "f16", "--dtype", "float32"], "Keep one"),
        (["adapter"], "has no adapter. Use --to hf"),
    ],
)
def test_bad_arguments_are_refused_with_a_remedy(tiny, capsys, arguments, words):
    make_run(tiny(), steps=(2, 4), method="full")
    assert export(*arguments, out="a/b") == 2
    assert words in capsys.readouterr().err
    assert not Path("a").exists()


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda: shutil.rmtree("run"), "no such folder or file"),
        (lambda: shutil.rmtree("run/checkpoints"), "no checkpoint and no finished model"),
        (lambda: [Path("run", name).unlink() for name in ("summary.json", "recipe.yaml")], "no summary.json"),
        (lambda: edit("run/summary.json", format=99), "newer trimtab"),
        (lambda: edit("run/recipe.yaml", sampling={"top_p": 7}), "sampling.top_p"),
        (
            lambda: edit("run/recipe.yaml", tuning={"method": "lora", "dtype": "float32", "rank": 2, "alpha": 4}),
            "does not fit",
        ),
        (lambda: Path("run/checkpoints/step-000002/weights.safetensors").write_text("cut"), "not readable"),
        (lambda: shutil.rmtree("base"), "which is gone"),
        (lambda: Path("base/model.safetensors").write_text("other"), "not those that the run started from"),
    ],
)
def test_a_damaged_run_is_refused_by_name(tiny, capsys, damage, words):
    make_run(shutil.copytree(tiny(), "base"))
    damage()
    assert export() == 2
    assert words in capsys.readouterr().err
    assert not list(Path().glob("*out*"))


def test_a_project_that_was_moved_whole_finds_its_base(tiny):
    stock = make_run(shutil.copytree(tiny(), "old/base"), "old/run")
    Path("old").rename("new")
    assert export(run="new/run") == 0
    assert same("out", stock)


def test_a_run_folder_cannot_grant_itself_the_right_to_run_code(tiny, capsys):
    base = Path(shutil.copytree(tiny(), "base"))
    make_run(base, recipe={"trust_remote_code": True, "reward": "base/own.py:score"})
    (base / "own.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    edit(base / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    assert export() == 2
    assert "comes with its own code" in capsys.readouterr().err
    assert not Path("ran").exists()


def test_other_files_are_refused_and_force_replaces_only_an_earlier_export(tiny, capsys):
    stock = make_run(tiny())
    Path("mine").mkdir()
    Path("mine/README.md").write_text("mine")
    assert export("hf", "--force", out="mine") == export(out="mine/README.md") == 2
    assert snapshot("mine") == {Path("mine/README.md"): b"mine"}

    assert export("adapter") == 0
    assert export() == 2
    assert "Add --force" in capsys.readouterr().err
    Path("out/config.json").write_text("mine")
    before = snapshot("out")
    assert export("hf", "--force") == 2
    assert snapshot("out") == before

    Path("out/config.json").rename("out/notes.txt")
    assert export("hf", "--force") == 0
    assert Path("out/notes.txt").read_text() == "mine"
    assert not list(Path("out").glob("adapter*"))
    assert same("out", stock)


def test_force_keeps_every_edited_file_and_no_other(tiny, capsys):
    make_run(tiny(), steps=(2, 4))
    assert export("ollama", "--step", "2") == export("ollama", "--force") == 0
    assert not list(Path("out").glob("*.bak*"))
    for text in ("first", "second"):
        Path("out/README.md").write_text(text)
        assert export("ollama", "--force") == 0
    assert "README.md may hold your edits, so it is kept as README.md.bak2." in capsys.readouterr().out
    Path("out/Modelfile").write_text("mine")
    assert export("hf", "--force") == 0
    kept = {path.name: path.read_text() for path in Path("out").glob("*.bak*")}
    assert kept == {"README.md.bak": "first", "README.md.bak2": "second", "Modelfile.bak": "mine"}
    assert "| Step | 4 |" in Path("out/README.md").read_text()


def test_without_hashes_force_keeps_whatever_it_would_change(tiny):
    make_run(tiny())
    assert export() == 0
    edit("out/trimtab_export.json", sha256=None)
    Path("out/README.md").write_text("mine")
    assert export("hf", "--force") == 0
    assert {path.name: path.read_text() for path in Path("out").glob("*.bak*")} == {"README.md.bak": "mine"}


@pytest.mark.parametrize("to", ["ollama", "hf", "trl"])
def test_a_folder_is_not_written_under_the_name_of_a_gguf_file(capsys, to):
    assert export(to, out="x.GGUF") == 2
    assert "writes a folder" in " ".join(capsys.readouterr().err.split())
    assert not Path("x.GGUF").exists()


def test_the_printed_code_loads_an_adapters_base_in_the_dtype_of_training(tiny):
    base = shutil.copytree(tiny(), "base")
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    stock = make_run(base, dtype="float32")
    assert export("adapter") == 0
    model = run_lines(Path("out/README.md").read_text(), "model = ", "out")
    assert model.dtype == torch.float32
    assert same(model, stock)


def test_force_does_not_replace_the_model_that_the_run_started_from(tiny):
    make_run(tiny(), "first")
    assert export(run="first") == 0
    make_run("out")
    before = snapshot("out")
    assert export("hf", "--force") == 2
    assert snapshot("out") == before


@pytest.mark.parametrize(("error", "status"), [(OSError(28, "No space left"), 1), (KeyboardInterrupt(), 130)])
@pytest.mark.parametrize("moment", ["writing", "moving"])
def test_a_failed_export_leaves_everything_as_it_was(tiny, monkeypatch, error, status, moment):
    make_run(tiny())
    assert export("adapter") == 0
    Path("out/README.md").write_text("edited")
    before, rename = (snapshot("."), sorted(Path().rglob("*"))), Path.rename

    def fail(*_):
        raise error

    def fail_late(source, target):
        is_late = target.name == "b" or (source.parent.name, source.name) == ("new", "tokenizer.json")
        return fail() if is_late else rename(source, target)

    if moment == "writing":
        monkeypatch.setattr("trimtab.export.weights._copy_files", fail)
    else:
        monkeypatch.setattr(Path, "rename", fail_late)
    assert export("hf", "--force") == export(out="a/b") == status
    assert (snapshot("."), sorted(Path().rglob("*"))) == before


def test_a_live_export_is_left_alone_and_a_killed_one_is_cleared(tiny, capsys):
    make_run(tiny())
    Path(".out.export.partial/new").mkdir(parents=True)
    Path(".out.export.partial/new/half").touch()
    with FileLock(".out.export.partial/lock"):
        assert export() == 2
    assert "another export" in capsys.readouterr().err
    assert export() == 0
    assert not [*Path().glob(".*"), *Path("out").glob("half")]


def test_a_wrong_run_is_refused_without_torch():
    arguments = ["export", "none", "--to", "hf", "--out", "out"]
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "trimtab", *arguments], capture_output=True)
    assert done.returncode == 2
    assert b"no such folder" in done.stderr
    assert b" torch\n" not in done.stderr
