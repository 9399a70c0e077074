"""One answer from transformers' `generate`, handed over as it is written."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteriaList

from trimtab.core.records import FinishReason, ModelInput, SamplingParams
from trimtab.hardware.library_defaults import GENERATE_OPTIONS, torch_settings
from trimtab.models.submodules import unwrap_peft
from trimtab.models.vision_encoder import stock_inputs
from trimtab.tokenization.chat_tokenizer import ChatTokenizer


def generation_settings(sampling_params: SamplingParams, tokenizer: ChatTokenizer) -> dict[str, Any]:
    """Drawing and stopping as in training, by transformers' names. Its own default `top_k` is 50."""
    settings = {
        "do_sample": True,
        "temperature": sampling_params.temperature,
        "top_p": sampling_params.top_p,
        "top_k": sampling_params.top_k,
    }
    return settings | ({"min_p": sampling_params.min_p} if sampling_params.min_p else {}) | token_settings(tokenizer)


def token_settings(tokenizer: ChatTokenizer) -> dict[str, Any]:
    """The tokens that start, end and pad an answer, by transformers' names."""
    ends = sorted(tokenizer.end_ids, key=lambda token: (token != tokenizer.hf_tokenizer.eos_token_id, token))
    settings = {
        "bos_token_id": tokenizer.hf_tokenizer.bos_token_id,
        "eos_token_id": ends or None,
        "pad_token_id": next(
            (token for token in (tokenizer.hf_tokenizer.pad_token_id, *ends) if token is not None), None
        ),
    }
    return {name: value for name, value in settings.items() if value is not None}


def generate_reply(
    model: Any,
    tokenizer: ChatTokenizer,
    prompt: ModelInput,
    sampling_params: SamplingParams,
    write: Callable[[str], None],
) -> tuple[str, FinishReason]:
    """`write` gets the text piece by piece."""
    # generate fills every setting that it is not given from the model's own.
    inner = unwrap_peft(model)
    inner.generation_config = GenerationConfig(
        max_new_tokens=sampling_params.max_new_tokens, **generation_settings(sampling_params, tokenizer)
    )
    text, shown, ended = "", 0, False

    def watch(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        nonlocal text, shown, ended
        answer = ids[0, len(prompt.ids) :].cpu().numpy()
        if not ended:
            text = tokenizer.completion_text(answer, sampling_params.stop)
            ended = answer[-1] in tokenizer.end_ids or any(
                string in tokenizer.decode(answer.tolist()) for string in sampling_params.stop
            )
            whole = text.rstrip("\ufffd")  # The rest of a character's bytes may be in the next token.
            write(whole[shown:])
            shown = max(shown, len(whole))
        return torch.tensor([ended], device=ids.device)

    with torch_settings(), stock_inputs(inner, prompt) as inputs:
        inner.generate(**inputs, stopping_criteria=StoppingCriteriaList([watch]), **GENERATE_OPTIONS)
    write(text[shown:])
    return text, "stop" if ended else "length"
