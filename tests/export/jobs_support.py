"""Exporting small jobs, and finding out what their launch.sh would run."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.runs_support import small_recipe
from trimtab.commands.export import run_export

PINNED = {"device": None, "micro_batch_tokens": 512, "checkpointing": False, "workers": 1}
"""With these no plan is needed."""
NASTY = "it's \"$(touch hacked)\" `touch hacked` ${oc.env:HOME} \\${x} \\' ; no, é\n--lr %s \\"


def export(model, to, out="job", *, machine="h100", force=False, **changes):
    changes = {"tuning": {"method": "full"}} | changes
    recipe = small_recipe(model, **changes | {"resources": PINNED | changes.get("resources", {})})
    Path("recipe.json").write_text(json.dumps(recipe))
    return run_export("recipe.json", to=to, out=str(out), machine=machine, force=force)


def launched(folder, **variables):
    """The words of the command that launch.sh ends in. The trainers' programs are stand-ins that record them."""
    stand_ins = Path("stand-ins").absolute()
    stand_ins.mkdir(exist_ok=True)
    record = """printf '%s\\0' "${0##*/}" "$@" > "$RECORD"\n"""
    scripts = dict.fromkeys(("ray", "trinity", "torchrun", "hf"), record)
    scripts["python3"] = f'if [ "$1" = -c ]; then exec "$PYTHON" -S "$@"; fi\n{record}'
    for name, script in scripts.items():
        (stand_ins / name).write_text(f"#!/bin/bash\n{script}")
        (stand_ins / name).chmod(0o755)
    variables |= {"PATH": f"{stand_ins}:{os.environ['PATH']}", "RECORD": str(stand_ins / "words")}
    subprocess.run(["bash", Path(folder, "launch.sh")], env=variables | {"PYTHON": sys.executable}, check=True)
    return (stand_ins / "words").read_text().split("\0")[:-1]


def flags(words):
    """Of slime's train.py, each with its values."""
    found = {}
    for word in words[2:]:
        if word.startswith("--"):
            values = found[word[2:]] = []
        else:
            values.append(word)
    return {name: " ".join(values) for name, values in found.items()}


def overrides(words):
    return dict(word.split("=", 1) for word in words[3:])


def rows(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]
