"""Every kernel compiles for a T4, an RTX 3070 and an H100, and fits their shared memory."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from trimtab import gpu_kernels

pytest.importorskip("triton")


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "shared_kib"), [(75, 64), (86, 99), (90, 227)])
def test_every_kernel_compiles(tmp_path, capability, shared_kib):
    command = [sys.executable, Path(__file__).with_name("compile_for_gpus.py"), str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    shared_bytes = json.loads(done.stdout)
    sources = (Path(gpu_kernels.__file__).parent / "source").glob("*.py")
    assert shared_bytes.keys() == {
        f"{path.stem}.{name}" for path in sources for name in re.findall(r"def (\w+)_kernel\(", path.read_text())
    }
    assert max(shared_bytes.values()) <= shared_kib * 1024, shared_bytes
