"""An exported job lists what it imports, and starts the Ray that it needs."""

import ast
import os
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import packages_distributions, requires
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.export.jobs_support import export
from trimtab.recipe.registry import REWARDS

ALONE = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
ARGUMENTS = {"judge": {"model": "m", "base_url": "http://127.0.0.1:9/v1", "rubric": "Is it kind?"}}


def listed(folder="job"):
    return {canonicalize_name(Requirement(line).name) for line in Path(folder, "requirements.txt").read_text().split()}


def with_dependencies(names):
    result, waiting = set(), list(names)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in result:
            result.add(name)
            needs = map(Requirement, requires(name) or ())
            waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return result


def imports_of(source):
    """Yield the imported modules, including those imported inside functions."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def outside_imports(archive, *modules):
    """What these modules of the archive import from outside it, directly or through one another."""
    seen, waiting = set(), list(modules)
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            if name.startswith("trimtab."):
                stem = name.replace(".", "/")
                paths = [path for path in (f"{stem}.py", f"{stem}/__init__.py") if path in archive.namelist()]
                assert paths, f"The job does not carry {name}."
                waiting += imports_of(archive.read(paths[0]))
    return {name.partition(".")[0] for name in seen} - sys.stdlib_module_names - {"trimtab"}


@pytest.fixture(scope="module")
def packages():
    return {module: set(map(canonicalize_name, names)) for module, names in packages_distributions().items()}


@pytest.mark.parametrize("name", ["exact", "math", "judge"])
def test_a_job_lists_all_that_its_built_in_reward_imports(tiny, packages, name):
    export(tiny(), "verl", reward=[{"use": name, "args": ARGUMENTS.get(name, {})}])
    with zipfile.ZipFile("job/trimtab.zip") as archive:
        entries = ("trimtab.export.trainers.scoring", "trimtab.rewards.worker", REWARDS[name].partition(":")[0])
        imported = outside_imports(archive, *entries)
    assert "pydantic" in imported
    installed = with_dependencies(listed())
    assert [module for module in imported if not packages[module] & installed] == []


def test_a_job_lists_what_the_users_files_and_its_own_script_import(tiny, packages):
    Path("helper.py").write_text("def width(text):\n    from PIL import Image\n    return 1.0\n")
    Path("mine.py").write_text("import json, helper, jinja2\ndef score(completion):\n    return helper.width('')\n")
    export(tiny(), "trl", reward="mine.py:score", tuning={"method": "qlora"})
    assert {"pillow", "jinja2", "bitsandbytes"} <= listed()
    assert not {"json", "helper", "trimtab"} & listed()
    script = {name.partition(".")[0] for name in imports_of(Path("job/train.py").read_text())}
    assert [name for name in script - sys.stdlib_module_names - {"trimtab_reward"} if name not in listed()] == []


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux.")
def test_launching_starts_a_ray_that_the_trainer_can_join(tiny):
    pytest.importorskip("ray")
    if not shutil.which("ip") or subprocess.run([*ALONE, "true"], check=False).returncode:
        pytest.skip("It needs iproute2, and the right to make namespaces.")
    export(tiny(), "trinity")
    trainer = Path("fakes/trinity").absolute()
    trainer.parent.mkdir()
    trainer.write_text(f"#!{sys.executable}\nimport ray\nray.init('auto')\nprint('nodes:', len(ray.nodes()))\n")
    trainer.chmod(0o755)
    with TemporaryDirectory() as home:  # Its path is short enough for Ray's sockets.
        path = os.pathsep.join([str(trainer.parent), str(Path(sys.executable).parent), os.environ["PATH"]])
        variables = {"PATH": path, "HOME": home, "RAY_TMPDIR": home}
        command = [*ALONE, "sh", "-c", "ip link set lo up && bash job/launch.sh"]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=400, check=False)
        assert "nodes: 1" in done.stdout, done.stdout + done.stderr
        assert Path(home, ".ray/auth_token").read_text().strip() not in done.stdout + done.stderr
