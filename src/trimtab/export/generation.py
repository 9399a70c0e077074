"""Translates a run's sampling settings for transformers' `generate`, and streams a reply with them."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationConfig, StoppingCriteriaList

from trimtab.core.records import FinishReason, ModelInput, SamplingParams
from trimtab.hardware.library_defaults import GENERATE_OPTIONS, torch_settings
from trimtab.models.submodules import unwrap_peft
from trimtab.models.vision_encoder import stock_inputs
from trimtab.tokenization.chat_tokenizer import ChatTokenizer


def generation_settings(params: SamplingParams, tokenizer: ChatTokenizer) -> dict[str, Any]:
    """Return a generation config that samples and stops as training did. `top_k` would otherwise default to 50."""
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


def generate_reply(
    model: Any, tokenizer: ChatTokenizer, prompt: ModelInput, params: SamplingParams, write: Callable[[str], None]
) -> tuple[str, FinishReason]:
    """Generate one reply, and pass its text to `write` piece by piece."""
    model = unwrap_peft(model)
    # `generate` takes every setting that it is not given from the model's own config, so that is replaced whole.
    settings = generation_settings(params, tokenizer)
    model.generation_config = GenerationConfig(max_new_tokens=params.max_new_tokens, **settings)
    text, written, has_ended = "", 0, False

    def on_token(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        nonlocal text, written, has_ended
        if not has_ended:
            reply = ids[0, len(prompt.ids) :].cpu().numpy()
            text = tokenizer.completion_text(reply, params.stop)
            has_stop_string = any(string in tokenizer.decode(reply.tolist()) for string in params.stop)
            has_ended = reply[-1] in tokenizer.end_ids or has_stop_string
            complete = text.rstrip("\ufffd")  # The rest of a character's bytes may be in the next token.
            write(complete[written:])
            written = max(written, len(complete))
        return torch.tensor([has_ended], device=ids.device)

    with torch_settings(), stock_inputs(model, prompt) as inputs:
        model.generate(**inputs, stopping_criteria=StoppingCriteriaList([on_token]), **GENERATE_OPTIONS)
    write(text[written:])
    return text, "stop" if has_ended else "length"
