"""Builds one file that runs the GPU check on a Linux x86-64 machine with no network.

.venv/bin/python -m benchmarks.gpu_bundle        here, with a network
python3 dist/gpu_check.pyz --out report.json     there

That machine needs torch, numpy and pyarrow. The file holds trimtab, the benchmarks, and every other dependency at the
version that is installed here.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipapp
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parent.parent
LARGEST_MIB = 56
"""This leaves room for a checkout beside the bundle, where only 64 MiB can be copied."""
_ON_THE_MACHINE = {"torch", "numpy", "pyarrow", "sympy"}  # torch depends on sympy.
# pip matches a platform tag exactly, so each glibc version up to 2.28 is named.
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 29))]


def carried_packages(python: str) -> dict[str, str]:
    """Return the installed version of each package that trimtab needs with QLoRA, and that the machine may lack."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    machine = {"python_version": python, "python_full_version": f"{python}.0", "extra": ""}
    machine |= {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64", "os_name": "posix"}
    pending = [*project["dependencies"], *project["optional-dependencies"]["quantized"]]
    versions = {}
    while pending:
        requirement = Requirement(pending.pop())
        name = canonicalize_name(requirement.name)
        if name in versions or name in _ON_THE_MACHINE:
            continue
        if requirement.marker and not requirement.marker.evaluate(machine):
            continue
        versions[name] = metadata.version(name)
        for text in metadata.requires(name) or []:
            needed = Requirement(text)
            extras = ["", *requirement.extras]
            if not needed.marker or any(needed.marker.evaluate(machine | {"extra": extra}) for extra in extras):
                needed.marker = None
                pending.append(str(needed))
    return versions


def build(bundle: Path, *, python: str, cuda: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        site = Path(folder, "site")
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", site]
        wheels = ["--only-binary=:all:", f"--python-version={python}", *(f"--platform={tag}" for tag in _PLATFORMS)]
        pins = [f"{name}=={version}" for name, version in carried_packages(python).items()]
        subprocess.run([*install, *wheels, *pins], check=True)
        shutil.rmtree(site / "bin")  # These scripts name this machine's interpreter.
        subprocess.run([*install, ROOT], check=True)
        shutil.rmtree(site / "bin")
        _keep_one_cuda_build(site / "bitsandbytes", cuda)
        shutil.copytree(ROOT / "benchmarks", site / "benchmarks", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "benchmarks/gpu_bundle_main.py", Path(folder, "__main__.py"))
        Path(folder, "python-version").write_text(python)
        bundle.parent.mkdir(parents=True, exist_ok=True)
        zipapp.create_archive(folder, bundle, compressed=True)


def _keep_one_cuda_build(package: Path, cuda: str) -> None:
    """bitsandbytes ships a library for each version of CUDA and ROCm. Together they would not fit."""
    wanted = f"libbitsandbytes_cuda{cuda.replace('.', '')}.so"
    libraries = {path.name: path for path in package.glob("libbitsandbytes_*.so")}
    if wanted not in libraries:
        sys.exit(f"--cuda: bitsandbytes has no build for CUDA {cuda}. It has {', '.join(sorted(libraries))}.")
    for name, path in libraries.items():
        if name not in (wanted, "libbitsandbytes_cpu.so"):
            path.unlink()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=ROOT / "dist/gpu_check.pyz", help="the file to write")
    parser.add_argument("--python", default="3.12", help="that machine's version of Python (default: %(default)s)")
    parser.add_argument("--cuda", default="13.0", help="its torch.version.cuda (default: %(default)s)")
    options = parser.parse_args(arguments)
    try:
        build(options.out, python=options.python, cuda=options.cuda)
    except subprocess.CalledProcessError:
        sys.exit("The bundle was not built: see pip's message above.")
    size = options.out.stat().st_size / 2**20
    if size > LARGEST_MIB:
        sys.exit(f"{options.out} is {size:.1f} MiB, which is over the limit of {LARGEST_MIB} MiB.")
    print(f"Wrote {options.out} ({size:.1f} MiB). Copy it, and run: python3 {options.out.name} --out report.json")


if __name__ == "__main__":
    main()
