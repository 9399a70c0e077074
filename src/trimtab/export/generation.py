"""Translates a run's sampling settings into a generation config for transformers."""

from typing import Any

from trimtab.core.records import SamplingParams
from trimtab.tokenization.chat_tokenizer import ChatTokenizer


def generation_settings(params: SamplingParams, tokenizer: ChatTokenizer) -> dict[str, Any]:
    """Return a generation config that samples and stops as training did. `top_k` would otherwise default to 50."""
    if params.temperature == 0:
        return {"do_sample": False} | token_settings(tokenizer)
    settings = {"do_sample": True, "temperature": params.temperature, "top_p": params.top_p, "top_k": params.top_k}
    if params.min_p:
        settings["min_p"] = params.min_p
    return settings | token_settings(tokenizer)


def token_settings(tokenizer: ChatTokenizer) -> dict[str, Any]:
    """Return the BOS, EOS and padding tokens, under the names that a generation config has for them."""
    hf_tokenizer = tokenizer.hf_tokenizer
    end_ids = sorted(tokenizer.end_ids, key=lambda token: (token != hf_tokenizer.eos_token_id, token))
    pad_id = next((token for token in (hf_tokenizer.pad_token_id, *end_ids) if token is not None), None)
    settings = {"bos_token_id": hf_tokenizer.bos_token_id, "eos_token_id": end_ids or None, "pad_token_id": pad_id}
    return {name: value for name, value in settings.items() if value is not None}
