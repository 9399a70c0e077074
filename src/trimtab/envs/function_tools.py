"""Typed Python functions as tools. The signature and the docstring tell the model how to call one."""

import asyncio
import inspect
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from trimtab.core.errors import InputError, first_line
from trimtab.core.records import Reply
from trimtab.envs.tools import EnvTool, FunctionCall, Toolbox, ToolResult, failure
from trimtab.recipe.user_code import is_async, load_function
from trimtab.recipe.variables import expand_variables
from trimtab.rewards.worker_pool import WorkerPool, pickled

_KEY = "env.tools"
_WITHOUT_A_WORKER = "To run it in the main process, make it async."
# Quick calls take turns in one process, and slow ones each get their own.
_PATIENCE_SECONDS = 0.1


class ToolSignature:
    def __init__(self, function: Callable[..., Any], key: str) -> None:
        inner = function.func if isinstance(function, partial) else function
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        if not re.fullmatch(r"\w+", self.name):
            raise InputError(f"{key}: a tool needs a name, which a lambda lacks. Define it with def.")
        text = docstring_parser.parse(inspect.getdoc(inner) or "")
        self.description = (text.description or "").strip()
        described = {parameter.arg_name: parameter.description for parameter in text.params}
        try:
            signature = inspect.signature(function, eval_str=True)
            self._model = _arguments_model(signature, described, getattr(function, "keywords", ()))
            self.parameters = self._model.model_json_schema()
        except Exception as error:
            raise InputError(
                f"{key}: the parameters of {self.name} cannot be described to a model: {first_line(error)[:200]} "
                "Give each a name and a JSON type, such as str, int, list[float] or a pydantic model."
            ) from None
        del self.parameters["additionalProperties"]
        self.gives_rewards = Reply in (
            signature.return_annotation,
            *getattr(signature.return_annotation, "__args__", ()),
        )

    def checked(self, arguments: dict[str, Any]) -> dict[str, Any] | ToolResult:
        """The arguments in their declared types, or the error for the model."""
        try:
            valid = self._model.model_validate(arguments)
        except ValidationError as error:
            problems = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            return failure(f"bad arguments for {self.name}. {problems}.")
        fields = self._model.model_fields
        return {str(fields[name].alias): getattr(valid, name) for name in fields if name in valid.model_fields_set}


def _arguments_model(signature: inspect.Signature, described: dict[str, Any], fixed: Any) -> type[BaseModel]:
    fields: dict[str, Any] = {}
    for number, (name, parameter) in enumerate(signature.parameters.items()):
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise TypeError("a tool is called by keyword.")
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and name not in fixed:
            kind = Any if parameter.annotation is parameter.empty else parameter.annotation
            # Under an alias, since pydantic keeps names such as `schema` and `copy` for itself.
            field = Field(alias=name, **({"description": described[name]} if described.get(name) else {}))
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[f"field_{number}"] = Annotated[kind, field], default
    config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    return create_model("arguments", __config__=config, **fields)


class FunctionTools:
    """Plain functions run in worker processes, which can be stopped. Async ones run on the environments' loop."""

    def __init__(self, uses: Sequence[Any], time_limit: float) -> None:
        self._time_limit = time_limit
        self.tools: list[EnvTool] = []
        self.gives_rewards = False
        sources: dict[str, str | bytes] = {}
        for use in (expand_variables(use, _KEY) for use in uses):
            function = load_function(use, _KEY) if isinstance(use, str) else use
            signature = ToolSignature(function, _KEY)
            name = signature.name
            if any(tool.name == name for tool in self.tools):
                raise InputError(f"{_KEY}: two tools are named {name}. Rename one.")
            if not is_async(function):
                sources[name] = use if isinstance(use, str) else pickled(use, f"{_KEY} {name}", _WITHOUT_A_WORKER)
            call = partial(self._call, signature, function)
            self.tools.append(EnvTool(name, signature.description, signature.parameters, call))
            self.gives_rewards |= signature.gives_rewards
        self.workers = (
            WorkerPool(Toolbox(sources), time_limit, "A tool", _WITHOUT_A_WORKER, _PATIENCE_SECONDS)
            if sources
            else None
        )

    async def _call(
        self, signature: ToolSignature, function: Callable[..., Any], arguments: dict[str, Any]
    ) -> ToolResult:
        if isinstance(checked := signature.checked(arguments), ToolResult):
            return checked
        outcome = await self._run(function, FunctionCall(signature.name, checked))
        return outcome.of_tool(gives_rewards=signature.gives_rewards)

    async def _run(self, function: Callable[..., Any], call: FunctionCall) -> ToolResult:
        try:
            if self.workers and not is_async(function):
                return await self.workers.run(call)
            async with asyncio.timeout(self._time_limit):
                return await call.run(function)
        except TimeoutError:
            words = f"{call.name} was stopped at its limit of {self._time_limit:g} s."
            return failure(words, f"{words} If it needs longer, raise env.timeout_seconds.")
