"""`trimtab serve`: loads a model, and answers OpenAI's chat API with it until it is interrupted."""

from __future__ import annotations

import logging
import os
import re
import socket
from collections.abc import Iterable
from dataclasses import replace
from ipaddress import ip_address
from typing import TYPE_CHECKING

from trimtab.core.errors import InputError, explain_out_of_memory
from trimtab.core.listening import listen
from trimtab.core.nested import get_nested
from trimtab.core.records import NO_LIMIT, SamplingParams
from trimtab.core.text import plural, printable
from trimtab.inference.settings import choose_model
from trimtab.recipe.validation_errors import RecipeError
from trimtab.runs.log import RunLog

if TYPE_CHECKING:
    from trimtab.inference.model import InferenceModel

log = logging.getLogger(__name__)

KEY_VARIABLE = "TRIMTAB_API_KEY"


def run_serve(
    name: str,
    overrides: Iterable[str],
    step: str | None,
    *,
    host: str,
    port: int,
    api_key: str | None,
    max_queue: int,
    screen: logging.Handler,
) -> None:
    """Serve until KeyboardInterrupt. The port is taken before torch is imported, so a busy one is reported at once."""
    api_key, host = _read_key(api_key), host.strip("[]")
    if api_key is None and not _is_loopback(host):
        problem = f"other machines could reach {host or 'an empty host'}, so the server needs a key."
        raise InputError(problem, key="--host", remedy=f"Set {KEY_VARIABLE}, or give --api-key.")
    if max_queue < 0:
        raise InputError(f"{max_queue} is negative.", key="--max-queue", remedy="Give 0 or more.")
    choice = choose_model(name, overrides, step)
    choice.refuse_row_keys("serve")
    for key in choice.overrides("run.seed"):
        raise RecipeError("serve has no use for it.", place="override", key=key, remedy="Give a seed in each request.")
    with listen(host, port) as listener, RunLog(screen, choice.secrets):
        log.info("Loading %s.", name)

        from trimtab.inference.model import open_model

        _serve(open_model(choice), listener, api_key, max_queue)


def _serve(model: InferenceModel, listener: socket.socket, api_key: str | None, max_queue: int) -> None:
    from trimtab.inference.model import OOM_REMEDY
    from trimtab.sampler.online import OnlineSampler
    from trimtab.sampler.sequence import StopCriteria
    from trimtab.server.app import create_api, single_backend
    from trimtab.server.backend import SamplerBackend
    from trimtab.server.http_server import serving_http

    tokenizer, defaults = model.tokenizer, _default_sampling(model)
    address, port = listener.getsockname()[:2]
    with model.load() as loaded:
        settings = loaded.settings
        with explain_out_of_memory(OOM_REMEDY):
            sampler = OnlineSampler(loaded.policy, StopCriteria(tokenizer.end_ids, tokenizer.decode), settings)
        context_length = min(_context_length(model), settings.cache_tokens or NO_LIMIT)
        backend = SamplerBackend(model.name, tokenizer, sampler.stream, defaults, context_length)
        api = create_api(
            single_backend(backend, api_key),
            max_completions=settings.parallel_episodes + max_queue,
            loopback_only=_is_loopback(address),
        )
        batch = plural(settings.parallel_episodes, "completion")
        log.info("%s: %s at once, and a context of %s.", loaded.device_name, batch, plural(context_length, "token"))
        log.info("%s", _describe_defaults(defaults))
        if model.context_length != model.spec.context_length:
            log.info("The model uses LongRoPE's short table. For a longer context, set data.max_prompt_tokens.")
        if not tokenizer.has_template:
            log.warning("The model has no chat template, so it only continues the text of a single user message.")
        with serving_http(api, listener):
            url = f"http://[{address}]:{port}/v1" if ":" in address else f"http://{address}:{port}/v1"
            access = "It needs the API key." if api_key else "It needs no API key."
            print(printable(f"Serving {model.name} at {url}\n{access} Ctrl-C stops it."), flush=True)
            sampler.run()


def _read_key(given: str | None) -> str | None:
    source = KEY_VARIABLE if given is None else "--api-key"
    key = (os.environ.get(KEY_VARIABLE) or None) if given is None else given
    if key is not None and not re.fullmatch(r"[!-~]+", key := key.strip()):
        problem = "a key must be ASCII without spaces, and not empty, since clients send it in a header."
        raise InputError(problem, key=source, remedy="Choose another.")
    return key


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _context_length(model: InferenceModel) -> int:
    """Return the model's context, or less if an override of `data.max_prompt_tokens` asks for less."""
    context, prompt_tokens = model.context_length or NO_LIMIT, model.config.data.max_prompt_tokens
    if prompt_tokens and model.choice.overrides("data.max_prompt_tokens"):
        return min(context, prompt_tokens + model.sampling.max_new_tokens)
    return context


def _default_sampling(model: InferenceModel) -> SamplingParams:
    """Return the model's sampling settings. As at OpenAI, an answer may fill the context, unless a recipe limits it."""
    trees = [model.choice.run.tree, model.choice.run.tree.get("eval")] if model.choice.run else []
    is_stored = any(get_nested(tree, "sampling", "max_new_tokens") for tree in trees)
    if is_stored or model.choice.overrides("sampling.max_new_tokens"):
        return model.sampling
    return replace(model.sampling, max_new_tokens=NO_LIMIT)


def _describe_defaults(params: SamplingParams) -> str:
    plain = SamplingParams(NO_LIMIT)
    names = [name for name in ("top_p", "top_k", "min_p") if getattr(params, name) != getattr(plain, name)]
    parts = [f"{name} {getattr(params, name):g}" for name in ("temperature", *names)]
    if params.max_new_tokens != NO_LIMIT:
        parts.append(f"max_completion_tokens {params.max_new_tokens}")
    return f"Defaults for requests: {', '.join(parts)}."
