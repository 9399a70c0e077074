"""One entry of the recipe's `reward`: its function, where it runs, and what its failures mean."""

import asyncio
import inspect
import logging
import pkgutil
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from trimtab.core.errors import InputError, TrimtabError
from trimtab.core.records import Episode
from trimtab.core.text import excerpt
from trimtab.recipe.fingerprints import code_fingerprint, fingerprint
from trimtab.recipe.registry import REWARDS
from trimtab.recipe.schema import RewardConfig
from trimtab.recipe.user_code import is_async, load_function
from trimtab.recipe.variables import expand_variables
from trimtab.rewards.builtin import BuiltinConfig
from trimtab.rewards.calls import RewardCall, RewardResult
from trimtab.rewards.conventions import FinalAnswer, MadeInWorker, is_maker, make, recognize
from trimtab.rewards.worker_pool import InProcessRunner, RewardRunner, WorkerPool

log = logging.getLogger(__name__)

_BROKEN_BATCHES_ALLOWED = 3
_FEWEST_MATH_TIME_OUTS = 4
"""Fewer than these in a row are taken for answers too large to check, and not for a time limit that is too short."""
_JUDGE_GRACE_SECONDS = 5
_OF_FINAL_ANSWERS = ("exact", "contains", "json", "math", "judge")
_OUTCOMES = {"worst": "counts at its worst there", "zero": "scores 0 there", "skip": "leaves it unscored"}
_BUILT_IN_REVISION = 2
"""Raise it when a built-in reward starts to score differently, so that old scores are not compared with new ones."""
_SECRET_VARIABLE = re.compile(r"\$\{(\w*(?:KEY|TOKEN|SECRET|PASSWORD|AUTH|CREDENTIALS?)(?:_\w*)?)\}", re.IGNORECASE)
_WITHOUT_A_WORKER = "To run it in the main process, set its isolate to false."
_TIME_LIMITS: dict[str | None, float] = {"math": 4, "judge": 120}


class RewardFunction:
    def __init__(self, settings: RewardConfig, max_new_tokens: int | None, calls_per_batch: int = 1) -> None:
        use = expand_variables(settings.use, "reward")
        built_in = use if isinstance(use, str) and use in REWARDS else None
        function: Any
        if isinstance(use, str):
            function = pkgutil.resolve_name(REWARDS[use]) if built_in else load_function(use, "reward")
            own_name = use.rpartition(":")[2]
        else:
            function, own_name = use, getattr(use, "__name__", type(use).__name__).strip("<>")
        self.name = settings.name or own_name
        self.weight = settings.weight
        key = f"reward {self.name}"
        args = expand_variables(settings.args, key)
        code = [built_in, _BUILT_IN_REVISION] if built_in else code_fingerprint(use, "reward")
        limit = max_new_tokens if built_in == "overlong" else None
        self.fingerprint = fingerprint(
            [code, _without_secrets(settings.args, key), limit, self.weight, settings.on_error]
        )
        self._time_limit = settings.timeout_seconds or _TIME_LIMITS.get(built_in, 30)
        self._close = None
        if built_in and isinstance(function, type):
            function, args = function(BuiltinConfig(key, args, settings.args, self._time_limit, max_new_tokens)), {}
            self._close = getattr(function, "close", None)
        elif is_maker(function):
            use = MadeInWorker(use, args, key)
            function, args = make(function, args, key), {}
        _check_built_in(built_in, args)
        self.convention = recognize(function, args, key)
        if built_in in _OF_FINAL_ANSWERS and not getattr(function, "sees_reasoning", False):
            self.convention = FinalAnswer(inspect.signature(function), args, key)

        awaits = is_async(function)
        # An answer too large to check in time is a wrong answer.
        self._timeout_is_zero = built_in == "math"
        self.on_error = settings.on_error
        self._turns = asyncio.Semaphore(settings.concurrency or (32 if awaits else 1))
        # The judge keeps to its own limit, because only it knows whether the time went on a failing service.
        grace = _JUDGE_GRACE_SECONDS if built_in == "judge" else 0
        self.runner: RewardRunner = (
            InProcessRunner(function, self._time_limit + grace, is_async=awaits)
            if awaits or not settings.isolate
            else WorkerPool(function if built_in else use, self._time_limit, key, _WITHOUT_A_WORKER)
        )
        self._patience = calls_per_batch
        self._has_worked = False
        self._broken_batches = 0
        self._reported: set[tuple[bool, bool]] = set()

    async def judge(self, groups: Sequence[Sequence[Episode]], step: int, steps: int) -> list[RewardResult]:
        """Return a verdict for each episode, group after group. A failure that has no score is left to the scorer."""
        parts = groups if self.convention.takes_groups else [[episode] for group in groups for episode in group]
        results = await asyncio.gather(*(self._judge_part(part, step, steps) for part in parts))
        verdicts = [verdict for result in results for verdict in result]
        self._stop_if_broken(verdicts)
        self._report_first_failures(verdicts)
        if self.on_error == "zero":
            return [replace(v, score=0.0) if v.error and not v.service_failed else v for v in verdicts]
        return verdicts

    async def close(self) -> None:
        await self.runner.close()
        if self._close:
            await self._close()

    async def _judge_part(self, episodes: Sequence[Episode], step: int, steps: int) -> list[RewardResult]:
        """If a call for a whole group fails, find the completions that make it fail, and score the rest without them.

        Otherwise one bad completion would give its whole group the same reward, and never be pushed down.
        """
        together = await self._call(episodes, step, steps)
        if len(episodes) == 1 or not all(v.error and not v.service_failed for v in together):
            return together
        alone = [v for (v,) in await asyncio.gather(*(self._call([episode], step, steps) for episode in episodes))]
        sound = [episode for episode, verdict in zip(episodes, alone, strict=True) if not verdict.error]
        if len(sound) <= 1 or (len(sound) == len(episodes) and together[0].timed_out):
            return alone
        again = await self._call(sound, step, steps)  # The function may compare the completions with one another.
        if again[0].timed_out:
            return alone
        rest = iter(again)
        return [verdict if verdict.error else next(rest) for verdict in alone]

    async def _call(self, episodes: Sequence[Episode], step: int, steps: int) -> list[RewardResult]:
        group_size = len(episodes) if self.convention.takes_groups else None
        call = RewardCall(self.convention.arguments(episodes, step, steps), group_size, self.convention.nan_is_none)
        async with self._turns:
            try:
                verdicts = await self.runner.run(call)
            except TimeoutError:
                error = f"It was stopped at its limit of {self._time_limit:g} s, which its timeout_seconds sets."
                if self._timeout_is_zero:
                    return [RewardResult(0.0, error=error, timed_out=True)]
                verdicts = call.failed(error, timed_out=True)
        task = episodes[0].task
        verdicts = [
            replace(v, error=v.error + self.convention.advice(v.error, task)) if v.error else v for v in verdicts
        ]
        for episode, verdict in zip(episodes, verdicts, strict=True):
            if verdict.error and self.on_error == "stop":
                raise TrimtabError(
                    f"The reward {self.name} failed on task {task.id} and the completion "
                    f'"{excerpt(episode.text, 80)}", and its on_error is stop:\n{verdict.error}'
                )
        return verdicts

    def _stop_if_broken(self, verdicts: Sequence[RewardResult]) -> None:
        if not all(verdict.error for verdict in verdicts):
            self._has_worked, self._broken_batches = True, 0
            return
        self._broken_batches += 1
        are_few = self._broken_batches * len(verdicts) < _FEWEST_MATH_TIME_OUTS
        if self._timeout_is_zero and verdicts[0].timed_out and are_few:
            return
        if self._broken_batches >= self._patience * (_BROKEN_BATCHES_ALLOWED if self._has_worked else 1):
            raise TrimtabError(
                f"The reward {self.name} failed on every completion.\n{verdicts[0].error}",
                remedy="Fix the reward.",
                resumable=True,
            )

    def _report_first_failures(self, verdicts: Sequence[RewardResult]) -> None:
        for verdict in verdicts:
            if verdict.error and (kind := (verdict.timed_out, verdict.service_failed)) not in self._reported:
                self._reported.add(kind)
                rule = "skip" if verdict.service_failed else "zero" if verdict.score is not None else self.on_error
                outcome = _OUTCOMES[rule] if self.weight else "has no weight"
                message = "The reward %s failed on a completion, and %s. Later failures are only counted.\n%s"
                log.warning(message, self.name, outcome, verdict.error)


def _without_secrets(written: Any, key: str) -> Any:
    """The arguments with their variables filled in, except those that hold credentials, which change no score."""
    if isinstance(written, Mapping):
        return {
            name: _without_secrets(value, key) for name, value in written.items() if name not in ("api_key", "headers")
        }
    if isinstance(written, list):
        return [_without_secrets(value, key) for value in written]
    return expand_variables(_SECRET_VARIABLE.sub(r"\1", written), key) if isinstance(written, str) else written


def _check_built_in(name: str | None, args: dict[str, Any]) -> None:
    if name == "regex" and "pattern" in args:
        try:
            re.compile(str(args["pattern"]))
        except re.error as error:
            raise InputError(f"reward regex: args.pattern is not a regular expression: {error}.") from None
    if name == "length" and "target" in args and not (type(args["target"]) is int and args["target"] > 0):
        raise InputError(f"reward length: args.target is a number of tokens, 1 or more, not {args['target']!r}.")
    if not isinstance(args.get("ignore_case", False), bool) and name:
        raise InputError(f"reward {name}: args.ignore_case is true or false, not {args['ignore_case']!r}.")
