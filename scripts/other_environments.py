"""Installs other projects' packages for the slow tests, each into a virtual environment of its own, `.venv-NAME`.

    .venv/bin/python scripts/other_environments.py [NAME ...]

They stay out of `.venv` because trimtab does not depend on them, and because some need other releases of its
dependencies: hud pins `mcp<2`.

`vllm` is different. It goes into `.vllm` without its dependencies, which are gigabytes of CUDA, and runs on the CPU
with the packages of `.venv`.
"""

import sys

from environment import packages_without_dependencies, python_with_packages

PACKAGES = {
    "agents": ("openai-agents==0.30.0", "openai==3.76.1"),
    "hud": ("hud==0.6.21", "fastmcp==3.4.10", "mcp==1.30.0"),
    "reasoning-gym": ("reasoning-gym==0.1.25",),
}
VLLM = (
    *("vllm==0.35.0", "vllm-bnb-plugin==0.0.3"),
    # What its engine imports, beside the packages of .venv.
    *("apache-tvm-ffi==0.1.11", "blake3==1.0.12", "cachetools==8.0.5", "cbor2==6.4.0", "compressed-tensors==0.20.1"),
    *("einops==0.8.2", "ijson==3.6.0", "llguidance==1.7.6", "loguru==0.8.0", "mistral-common==1.13.1"),
    *("msgspec==0.23.0", "oss-harmony==0.0.12", "partial-json-parser==0.2.1.1.post7", "prometheus-client==0.27.0"),
    *("py-cpuinfo==9.0.0", "pybase64==1.6.0", "pycountry==26.2.16", "pydantic-extra-types==2.11.1"),
    *("python-json-logger==4.2.0", "sentencepiece==0.2.3", "setproctitle==1.3.8", "tiktoken==0.14.0"),
    "xgrammar==0.2.9",
)
NAMES = (*PACKAGES, "vllm")


def install_vllm() -> None:
    folder = packages_without_dependencies("vllm", VLLM)
    for cuda_library in (folder / "vllm").rglob("*.so"):
        cuda_library.unlink()


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]).difference(NAMES):
        sys.exit(f"There is no environment named {min(unknown)}. The names are: {', '.join(NAMES)}.")
    for name in sys.argv[1:] or NAMES:
        if name in PACKAGES:
            python_with_packages(name, PACKAGES[name])
        elif sys.platform == "linux":
            install_vllm()
