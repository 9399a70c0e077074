"""Runs the files and commands that a Markdown page shows, as a reader would in an empty folder.

A page is read as a series of fenced blocks:

- A block whose first line is a comment with a file name, such as `# reward.py`, is saved under that name.
- An `sh` block is run by bash, and must exit with status 0.
- A `text` block that directly follows an `sh` block shows what that block prints.

An HTML comment on the line above a block changes how it is treated. Readers do not see these comments.

- `<!-- not run -->` skips the block.
- `<!-- exit status 3 -->` expects that status from an `sh` block.
- `<!-- sampled -->` says that a `text` block is all sampled by a model, so no two runs need to agree on it.
"""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT.parent / "shared/data/models"
PAGES = [
    "README.md",
    "docs/tutorials/classifier.md",
    "docs/tutorials/rl.md",
    "docs/tutorials/sft.md",
    "docs/tutorials/agent.md",
    "docs/guides/not-learning.md",
    "docs/guides/small-gpu.md",
]
# These pages only plan, so a folder with the model's config.json takes the place of the hub.
PLANNED_MODELS = {"docs/guides/small-gpu.md": "Qwen/Qwen3-8B"}
SHOWN_FOLDER = "/path/to/project"

_BLOCK = re.compile(
    r"^(?:<!-- (?P<note>[^\n]*) -->\n)?```(?P<language>\w*)\n(?P<body>.*?)^```\n", re.MULTILINE | re.DOTALL
)
_ONLY_ON_FIRST_USE = "Downloading the weights of"
_FILE_NAME = re.compile(r"# ([\w-]+\.(?:py|yaml))\n")


@dataclass
class Command:
    """An `sh` block that was run, with the block that shows its output if the page has one."""

    script: str
    printed: str
    output_block: re.Match | None = None


def missing_config(page):
    """The name of the model whose config.json the page needs and this machine lacks, or None."""
    model = PLANNED_MODELS.get(page)
    return model if model and not _config_folder(model).is_dir() else None


def run_page(page, folder):
    """Save the page's files into the folder and run its commands there, in the order of the page."""
    if model := PLANNED_MODELS.get(page):
        (folder / model).mkdir(parents=True)
        (folder / model / "config.json").symlink_to(_config_folder(model) / "config.json")

    text = (ROOT / page).read_text(encoding="utf-8")
    commands = []
    end_of_command = None
    for block in _BLOCK.finditer(text):
        note, language, body = block["note"] or "", block["language"], block["body"]
        if note == "not run":
            continue
        if language == "sh":
            status = int(note.removeprefix("exit status ")) if note else 0
            commands.append(Command(body, _run(body, folder, status)))
            end_of_command = block.end()
        elif name := _FILE_NAME.match(body):
            (folder / name[1]).write_text(body, encoding="utf-8")
        elif language == "text" and commands and not text[end_of_command : block.start()].strip():
            commands[-1].output_block = block
        else:
            raise ValueError(f"{page} has a block that is not a file, a command or its output:\n{block[0]}")
    return commands


def write_output(page, commands):
    """Replace the page's output blocks with what its commands printed."""
    text = (ROOT / page).read_text(encoding="utf-8")
    for command in reversed(commands):
        if block := command.output_block:
            if not text.startswith(block[0], block.start()):
                raise RuntimeError(f"{page} was edited while its commands ran. Record it again.")
            text = text[: block.start("body")] + command.printed + text[block.end("body") :]
    (ROOT / page).write_text(text, encoding="utf-8")


def _config_folder(model):
    return CONFIGS / model.replace("/", "--")


def _run(script, folder, expected_status):
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "-1",  # The pages show runs on a CPU.
        "OMP_NUM_THREADS": "1",  # The recorded run and the tested run then round alike, on one kind of CPU.
        "COLUMNS": "100",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "PYTHONUNBUFFERED": "1",  # This keeps standard output and standard error in order.
    }
    process = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", script],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    if process.returncode != expected_status:
        raise RuntimeError(f"{script}exited with status {process.returncode}, not {expected_status}:\n{process.stdout}")
    printed = process.stdout.replace(str(folder.resolve()), SHOWN_FOLDER)
    lines = (line for line in printed.splitlines() if not line.startswith(_ONLY_ON_FIRST_USE))
    return "".join(line.rstrip() + "\n" for line in lines)
