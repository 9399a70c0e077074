"""The `__main__.py` of the GPU check's bundle. It unpacks the bundle, since Python cannot load a library from a zip."""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path


def main() -> int:
    with zipfile.ZipFile(sys.argv[0]) as bundle, tempfile.TemporaryDirectory() as folder:
        built_for = bundle.read("python-version").decode()
        running = f"{sys.version_info.major}.{sys.version_info.minor}"
        if built_for != running:
            sys.exit(f"This bundle is for Python {built_for}, not {running}. Build it again with --python {running}.")
        bundle.extractall(folder)
        environment = os.environ | {"PYTHONPATH": str(Path(folder, "site"))}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Each child process would compile transformers again.
        # With -P, a checkout in the working folder does not hide the bundle's own `benchmarks`.
        return subprocess.call([sys.executable, "-P", "-m", "benchmarks.gpu_check", *sys.argv[1:]], env=environment)


if __name__ == "__main__":
    sys.exit(main())
