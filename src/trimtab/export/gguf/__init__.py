"""Writes a trained model as one GGUF file, the format of llama.cpp, Ollama and LM Studio.

`architectures` has an entry for each model family, `vocabulary` translates the tokenizer, `quantize` encodes the
weights, and `model_file` puts them together. Whatever llama.cpp would compute differently from transformers is refused.
"""

from trimtab.core.errors import InputError

GGUF_NAME = "trimtab fine-tune"
"""The model's name at the start of each file. It is never the user's, since llama.cpp tokenizes some names apart."""
CONVERTER = "convert_hf_to_gguf.py"
"""llama.cpp's own converter, which knows more model families."""


class NoGgufError(InputError):
    """trimtab cannot write this model as a GGUF file that behaves as the model did in training."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"trimtab cannot write this model as GGUF: {reason}.",
            remedy=f"Use --to hf. transformers and vLLM load that folder, and llama.cpp's {CONVERTER} may convert it.",
        )
