"""llama.cpp's converter, for the models that Ollama cannot import by itself."""

import shutil
import subprocess
from pathlib import Path

from trimtab.core.errors import InputError, TrimtabError

CONVERTER = "convert_hf_to_gguf.py"
FILE = "model.gguf"
_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def find_converter(kind: str) -> str:
    if found := shutil.which(CONVERTER):
        return found
    raise InputError(
        f"--to ollama: Ollama cannot import this {kind} model by itself, and llama.cpp's {CONVERTER} is not on PATH. "
        "Install it, and export again:\n"
        "  git clone --depth 1 https://github.com/ggml-org/llama.cpp\n"
        "  pip install sentencepiece protobuf\n"
        '  export PATH="$PWD/llama.cpp:$PATH"'
    )


def convert(converter: str, source: Path, folder: Path, dtype: str) -> None:
    command = [converter, str(source), "--outfile", str(folder / FILE), "--outtype", _TYPES[dtype]]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode or not (folder / FILE).is_file():
        ending = "".join(f"\n  {line}" for line in done.stderr.strip().splitlines()[-3:])
        raise TrimtabError(
            f"{converter} failed, so nothing was exported. Update llama.cpp and install what it needs, or use --to hf. "
            f"It said:{ending}"
        )
