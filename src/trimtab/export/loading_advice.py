"""What a user must add to `from_pretrained` for an adapter, whose base brings its own config and end tokens."""

from trimtab.models.files import ModelFiles, read_json
from trimtab.models.spec import ModelSpec
from trimtab.tokenization.chat_tokenizer import ChatTokenizer


def attention_argument(spec: ModelSpec) -> str:
    """The text to append to `from_pretrained`'s arguments. It is empty for most models."""
    return f', attn_implementation="{attention}"' if (attention := spec.stock_attention) else ""


def base_lacks_end_tokens(base: ModelFiles, spec: ModelSpec, codec: ChatTokenizer) -> bool:
    """Whether `generate`, under the base model's settings, would run past a token at which training stopped."""
    path = base.folder / "generation_config.json"
    ends = read_json(path).get("eos_token_id") if path.is_file() else getattr(spec.text, "eos_token_id", None)
    return not codec.end_ids <= set(ends if isinstance(ends, list) else [ends])


def resized_vocabulary(base: ModelFiles, spec: ModelSpec) -> int | None:
    """The size that the base's embeddings must be given before the adapter is loaded. None if they have it."""
    config, size = read_json(base.folder / "config.json"), spec.text.vocab_size
    return size if size != config.get("text_config", config).get("vocab_size", size) else None
