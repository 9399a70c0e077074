import json
import os
import subprocess
from pathlib import Path

import pytest

from trimtab import InputError
from trimtab.data.readers import contents
from trimtab.preprocess.scan import RowScan
from trimtab.recipe.data import DataConfig

CODE = {"main.py": "print(1)\n", "package.json": '{"name": "x"}\n', "src/a/b.py": "b = 2\n", "docs/é x.md": "# B\n"}
SUMMARY = json.dumps({"format": 1, "versions": {"trimtab": "0.1.0"}})
ROW = '{"prompt": "Q", "completion": "A"}\n'


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def git(*arguments):
    subprocess.run(["git", *arguments], check=True, capture_output=True)


def track(files):
    write(files)
    git("init")
    git("add", "--force", ".")


def index(path=".", **source):
    data = DataConfig(train={"path": path, **source})
    return RowScan(data.train, data, "data.train", "sft").index


def texts(*arguments, **source):
    return {document.id: document.text for document in index(*arguments, **source)}


def test_a_repository_gives_its_tracked_files_whatever_its_runs_write():
    track(CODE | {"old/summary.json": SUMMARY, "old/train.log": "Tracked by mistake"})
    before = index().fingerprint
    write({"secret.txt": "Untracked", "runs/a/summary.json": SUMMARY, "old/train.log": "Longer"})
    assert texts() == CODE
    assert index().fingerprint == before
    assert texts("src") == {"a/b.py": "b = 2\n"}
    write({"main.py": "print(2)\n"})
    assert index().fingerprint != before


def test_a_plain_folder_gives_what_its_user_wrote():
    generated = [".env", ".cache/a", "env/pyvenv.cfg", "env/a.py", "node_modules/a.js", "runs/a/train.log"]
    write(CODE | dict.fromkeys(generated, "No") | {"runs/a/summary.json": SUMMARY})
    assert texts() == CODE
    assert texts("docs/é x.md") == {"é x.md": "# B\n"}


def test_a_folder_that_git_leaves_alone_is_a_plain_one():
    git("init")
    write({"notes/a.txt": "A"})
    assert texts("notes") == {"a.txt": "A"}
    with pytest.raises(InputError, match="git tracks no file"):
        index()


@pytest.mark.skipif(os.name == "nt", reason="needs symbolic links")
def test_what_is_not_text_is_skipped_and_counted():
    Path("link.py").symlink_to("main.py")
    odd = {"a.png": b"\x89PNG\0", "latin.txt": b"caf\xe9", "__init__.py": "\n", "gone.py": "x", "moved/b.py": "x"}
    track(CODE | odd)
    for name in ("gone.py", "moved/b.py"):
        Path(name).unlink()
    Path("moved").rmdir()
    Path("moved").symlink_to("src/a")
    assert texts() == CODE
    assert sorted(index().dropped.values()) == [1, 1, 1, 1, 2]
    assert len(index(limit=2)) == 2


def test_files_as_windows_saves_them_give_the_same_text():
    write({"a.py": "\ufeffa\r\nb\r\n", "b.py": "a\rb\r", "c.py": "a\nb\n"})
    assert list(texts().values()) == ["a\nb\n"] * 3


@pytest.mark.skipif(os.name == "nt", reason="needs a shell")
def test_a_repositorys_config_runs_no_command(monkeypatch):
    track(CODE)
    git("config", "core.fsmonitor", "touch ran; false")
    with monkeypatch.context() as patch:
        patch.setenv("GIT_DIR", "elsewhere")
        assert texts() == CODE
    assert not Path("ran").exists()
    git("ls-files")
    assert Path("ran").exists()


@pytest.mark.parametrize(
    ("include", "expected"),
    [
        ("*.py", ["main.py", "src/a/b.py"]),
        ("**/*.py", ["main.py", "src/a/b.py"]),
        ("./*.py", ["main.py"]),
        ("src\\**\\*.py", ["src/a/b.py"]),
        (["docs/", "src/**"], ["docs/é x.md", "src/a/b.py"]),
    ],
)
def test_include_chooses_files(include, expected):
    write(CODE)
    assert list(texts(include=include)) == expected


def test_an_include_that_does_nothing_is_refused():
    write(CODE)
    with pytest.raises(InputError, match=r"\*\.rs matches no file"):
        index(include=["*.py", "*.rs"])
    with pytest.raises(InputError, match="include chooses files in a folder"):
        index("package.json", include="*.py")


def test_a_folder_of_data_files_gives_their_rows_tracked_or_not():
    track({"data/README.md": "About"})
    write({"data/a.jsonl": ROW * 2, "data/more/b.jsonl": ROW})
    assert [len(index("data")), len(index("data", include="*.jsonl"))] == [2, 3]
    assert index("data")[0].conversations[0].messages[1]["content"] == "A"


def test_text_files_are_refused_for_rl():
    write({"a.py": "a"})
    data = DataConfig(train=".")
    with pytest.raises(InputError, match=r"suit algorithm\.name: sft"):
        RowScan(data.train, data, "data.train")


def test_editing_a_file_does_not_disturb_a_run(monkeypatch):
    monkeypatch.setattr(contents, "_SPOOL_MEMORY_BYTES", 50)
    write(CODE)
    indexed = index()
    write(dict.fromkeys(CODE, "Changed"))
    assert {document.id: document.text for document in indexed} == CODE
