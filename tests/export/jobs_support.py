"""Helpers that export small jobs, and find out what their launch.sh would run."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.runs_support import small_recipe
from trimtab.commands.export import run_export

PINNED = {"device": None, "micro_batch_tokens": 512, "checkpointing": False, "workers": 1}
"""With these settings, an export needs no plan."""
NASTY = "it's \"$(touch hacked)\" `touch hacked` ${oc.env:HOME} \\${x} \\' ; no, é\n--lr %s \\"


def export(model, to, out="job", *, machine="h100", force=False, **changes):
    changes = {"tuning": {"method": "full"}} | changes
    recipe = small_recipe(model, **changes | {"resources": PINNED | changes.get("resources", {})})
    Path("recipe.json").write_text(json.dumps(recipe))
    return run_export("recipe.json", to=to, out=str(out), machine=machine, force=force)


def launched(folder, **variables):
    """Return the words of launch.sh's last command. The trainers' programs are fakes that record their arguments."""
    fakes = Path("fakes").absolute()
    fakes.mkdir(exist_ok=True)
    record = """printf '%s\\0' "${0##*/}" "$@" > "$RECORD"\n"""
    scripts = dict.fromkeys(("ray", "trinity", "torchrun", "hf"), record)
    scripts["python3"] = f'if [ "$1" = -c ]; then exec "$PYTHON" -S "$@"; fi\n{record}'
    for name, script in scripts.items():
        (fakes / name).write_text(f"#!/bin/bash\n{script}")
        (fakes / name).chmod(0o755)
    variables |= {"PATH": f"{fakes}:{os.environ['PATH']}", "RECORD": str(fakes / "words")}
    subprocess.run(["bash", Path(folder, "launch.sh")], env=variables | {"PYTHON": sys.executable}, check=True)
    return (fakes / "words").read_text().split("\0")[:-1]


def flags(words):
    """Return the flags of slime's train.py, each with its values."""
    parsed = {}
    for word in words[2:]:
        if word.startswith("--"):
            values = parsed[word[2:]] = []
        else:
            values.append(word)
    return {name: " ".join(values) for name, values in parsed.items()}


def overrides(words):
    return dict(word.split("=", 1) for word in words[3:])


def rows(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]
