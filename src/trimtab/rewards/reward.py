"""Loads and runs one entry of the recipe's `reward`, and handles its failures."""

import asyncio
import inspect
import logging
import math
import pkgutil
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from trimtab.core.errors import TrimtabError
from trimtab.core.records import Episode, Task
from trimtab.core.text import excerpt
from trimtab.recipe.fingerprints import code_fingerprint, fingerprint
from trimtab.recipe.registry import REWARDS
from trimtab.recipe.reward import RewardConfig
from trimtab.recipe.user_code import is_async, load_function
from trimtab.recipe.variables import expand_variables, without_secrets
from trimtab.rewards import conventions, factories
from trimtab.rewards.builtin import BuiltinConfig, check_builtin_args
from trimtab.rewards.calls import RewardCall, RewardResult
from trimtab.rewards.loop_thread import LoopThread
from trimtab.rewards.worker_pool import InProcessRunner, WorkerPool
from trimtab.sandbox.choose import parallel_programs

log = logging.getLogger(__name__)

T = TypeVar("T")

_BUILTIN_REVISION = 2
"""Increase it when a built-in reward starts to score differently, so that old scores are not compared with new ones."""
_FINAL_ANSWER_REWARDS = ("exact", "contains", "json", "math", "judge", "code")
_TIME_LIMITS: dict[str | None, float] = {"math": 4, "judge": 120, "code": 10}
_GRACE_SECONDS: dict[str | None, float] = {"judge": 5, "code": math.inf}
"""These enforce their own time limit, because only they know if a failing service or a busy machine took the time."""
_MAX_FAILED_BATCHES = 3
_MIN_MATH_TIMEOUTS = 4
"""Fewer timeouts than this in a row are blamed on answers that are too large to check, and not on the time limit."""
_CONSEQUENCES = {"worst": "counts at its worst there", "zero": "scores 0 there", "skip": "leaves it unscored"}
_WORKER_REMEDY = "To run it in the main process, set its isolate to false."


class RewardFunction:
    """One reward, ready to call. An async function runs in this process, and by default any other in a worker."""

    def __init__(self, config: RewardConfig, max_new_tokens: int | None, calls_per_batch: int = 1) -> None:
        use = expand_variables(config.use, "reward")
        builtin = use if isinstance(use, str) and use in REWARDS else None
        function, default_name = _load(use)
        self.name = config.name or default_name
        self.runs_code = builtin == "code"
        self.weight, self.on_error = config.weight, config.on_error
        key = f"reward {self.name}"
        args = expand_variables(config.args, key)

        code = [builtin, _BUILTIN_REVISION] if builtin else code_fingerprint(use, "reward")
        limit = max_new_tokens if builtin == "overlong" else None
        self.fingerprint = fingerprint([code, without_secrets(config.args, key), limit, self.weight, self.on_error])

        self.gives_one_number = builtin not in (None, "judge", "code")
        self._time_limit = config.timeout_seconds or _TIME_LIMITS.get(builtin, 30)
        self._close = None
        if builtin and isinstance(function, type):
            function, args = function(BuiltinConfig(key, args, config.args, self._time_limit, max_new_tokens)), {}
            self._close = getattr(function, "close", None)
        elif builtin:
            check_builtin_args(builtin, args)
        elif factories.is_reward_factory(function):
            use = factories.LazyReward(use, args, key)
            function, args = factories.build_reward(function, args, key), {}
        self.convention = conventions.detect_convention(function, args, key)
        if builtin in _FINAL_ANSWER_REWARDS and not getattr(function, "sees_reasoning", False):
            self.convention = conventions.FinalAnswerConvention(inspect.signature(function), args, key)

        self._check_row = getattr(function, "check_row", None) if builtin else None
        self.drops_rows = bool(builtin and getattr(function, "drops_rows", False))
        """Whether a row that `check_row` finds fault with is left out, and not refused."""

        self._runner: InProcessRunner | WorkerPool
        if is_async(function) or not config.isolate or self.convention.reads_environments:
            self._runner = InProcessRunner(function, self._time_limit + _GRACE_SECONDS.get(builtin, 0))
        else:
            self._runner = WorkerPool(function if builtin else use, self._time_limit, key, _WORKER_REMEDY)
        concurrency = config.concurrency or (
            parallel_programs() if builtin == "code" else 32 if is_async(function) else 1
        )
        self._concurrency = asyncio.Semaphore(concurrency)

        self.starts_early = isinstance(self._runner, WorkerPool) or builtin in ("judge", "code")
        """Whether it may be called during sampling. A user's code in this process may not, because it could use the
        device's memory, torch's random numbers or signals, which need the main thread."""
        self.may_keep_state = self.starts_early and not builtin and concurrency == 1
        """Whether one worker runs a user's code for all the calls, so that their order could decide the scores."""
        self._thread = LoopThread()
        self._turn = asyncio.Lock()

        self._timeout_scores_zero = builtin == "math"  # An answer that is too large to check in time is wrong.
        self._calls_per_batch = calls_per_batch
        self._has_worked = False
        self._failed_batches = 0.0
        self._reported: set[tuple[bool, bool]] = set()

    def check_row(self, task: Task) -> str | None:
        """Return an error message if a built-in reward could score no completion of this row."""
        return self._check_row(self.convention.row_arguments(task)) if self._check_row else None

    async def start(self) -> None:
        await self._on_own_loop(self._runner.start)

    def start_call(self, episodes: Sequence[Episode], step: int, steps: int) -> Future[list[RewardResult]]:
        """Start scoring one episode, or one group if the reward takes groups. It needs `starts_early`."""
        return self._thread.submit(partial(self._call_in_turn, episodes, step, steps))

    def cancel_calls(self) -> None:
        self._thread.cancel()

    async def score(
        self,
        groups: Sequence[Sequence[Episode]],
        step: int,
        steps: int,
        started: Sequence[Future[list[RewardResult]]],
        batch_share: float = 1,
    ) -> list[RewardResult]:
        """Return a result for each episode, group after group. The `Scorer` gives failures their worst score.

        `started` is either empty, or holds all the calls for these groups from `start_call`. `batch_share` is less than
        1 if the rest of the batch has other rewards.
        """
        pending: list[Awaitable[list[RewardResult]]] = [asyncio.wrap_future(call) for call in started]
        if not started:
            calls = groups if self.convention.takes_groups else [[episode] for group in groups for episode in group]
            pending = [self._on_own_loop(partial(self._call_in_turn, episodes, step, steps)) for episodes in calls]
        results = [result for call in await asyncio.gather(*pending) for result in call]
        self._stop_if_broken(results, batch_share)
        self._warn_of_first_failures(results)
        if self.on_error == "zero":
            return [replace(r, score=0.0) if r.error and not r.service_failed else r for r in results]
        return results

    async def close(self) -> None:
        self.cancel_calls()
        try:
            await self._on_own_loop(self._runner.close)
            if self._close:
                await self._on_own_loop(self._close)
        finally:
            self._thread.stop()

    async def _on_own_loop(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` on the one event loop that this reward uses, since pipes and connections are bound to it."""
        return await (asyncio.wrap_future(self._thread.submit(work)) if self.starts_early else work())

    async def _call_in_turn(self, episodes: Sequence[Episode], step: int, steps: int) -> list[RewardResult]:
        # Without the lock, timing would decide whether the retries of a failed group come before the next group.
        async with self._turn if self.may_keep_state else nullcontext():
            return await self._call_isolating_failures(episodes, step, steps)

    async def _call_isolating_failures(self, episodes: Sequence[Episode], step: int, steps: int) -> list[RewardResult]:
        """If a call for a whole group fails, find the completions that make it fail, and score the rest without them.

        Otherwise one bad completion would give its whole group the same reward, and never get a negative advantage.
        """
        together = await self._call(episodes, step, steps)
        if len(episodes) == 1 or not all(result.error and not result.service_failed for result in together):
            return together
        alone = [result for (result,) in await asyncio.gather(*(self._call([e], step, steps) for e in episodes))]
        passing = [episode for episode, result in zip(episodes, alone, strict=True) if not result.error]
        if len(passing) <= 1 or (len(passing) == len(episodes) and together[0].timed_out):
            return alone
        rescored = await self._call(passing, step, steps)  # The function may compare the completions with one another.
        if rescored[0].timed_out:
            return alone
        return [result if result.error else rescored.pop(0) for result in alone]

    async def _call(self, episodes: Sequence[Episode], step: int, steps: int) -> list[RewardResult]:
        group_size = len(episodes) if self.convention.takes_groups else None
        call = RewardCall(self.convention.arguments(episodes, step, steps), group_size, self.convention.nan_is_none)
        async with self._concurrency:
            try:
                results = await self._runner.run(call)
            except TimeoutError:
                error = f"It was stopped at its limit of {self._time_limit:g} s, which its timeout_seconds sets."
                if self._timeout_scores_zero:
                    return [RewardResult(0.0, error=error, timed_out=True)]
                results = call.failed(error, timed_out=True)
        task = episodes[0].task
        results = [replace(r, error=r.error + self.convention.advice(r.error, task)) if r.error else r for r in results]
        for episode, result in zip(episodes, results, strict=True):
            if result.error and self.on_error == "stop":
                raise TrimtabError(
                    f"The reward {self.name} failed on task {task.id} and the completion "
                    f'"{excerpt(episode.text, 80)}", and its on_error is stop:\n{result.error}'
                )
        return results

    def _stop_if_broken(self, results: Sequence[RewardResult], batch_share: float) -> None:
        """Stop the run after a batch in which every call failed, or after a few in a row if the reward has worked."""
        if not all(result.error for result in results):
            self._has_worked, self._failed_batches = True, 0
            return
        self._failed_batches += batch_share if self._has_worked else 1  # A few rows fail together more easily.
        are_few = self._failed_batches * len(results) < _MIN_MATH_TIMEOUTS
        if self._timeout_scores_zero and results[0].timed_out and are_few:
            return
        if self._failed_batches >= self._calls_per_batch * (_MAX_FAILED_BATCHES if self._has_worked else 1):
            problem = f"The reward {self.name} failed on every completion.\n{results[0].error}"
            raise TrimtabError(problem, remedy="Fix the reward.", resumable=True)

    def _warn_of_first_failures(self, results: Sequence[RewardResult]) -> None:
        for result in results:
            if result.error and (kind := (result.timed_out, result.service_failed)) not in self._reported:
                self._reported.add(kind)
                rule = "skip" if result.service_failed else "zero" if result.score is not None else self.on_error
                consequence = _CONSEQUENCES[rule] if self.weight else "has no weight"
                message = "The reward %s failed on a completion, and %s. Later failures are only counted.\n%s"
                log.warning(message, self.name, consequence, result.error)


def _load(use: Any) -> tuple[Any, str]:
    """Return the callable that a reward's `use` names, and the reward's default name."""
    if not isinstance(use, str):
        return use, getattr(use, "__name__", type(use).__name__).strip("<>")
    function = pkgutil.resolve_name(REWARDS[use]) if use in REWARDS else load_function(use, "reward")
    return function, use.rpartition(":")[2]
