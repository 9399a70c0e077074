"""Tries a user's loss and advantage on made-up batches, so that a mistake is reported before any weight loads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle, islice

from trimtab.algorithms.advantages import group_advantages
from trimtab.algorithms.user_loss import check_loss
from trimtab.core.episode_dict import made_up_episode
from trimtab.core.errors import InputError
from trimtab.core.records import Task
from trimtab.recipe.algorithm import AlgorithmConfig
from trimtab.recipe.user_function import UserFunctionError

_REWARDS = {
    "a made-up group": (1.0, 0.0, 0.5, 0.0, 0.25),
    "a made-up group whose rewards are all 1": (1.0,),
    "a made-up group whose rewards are all 0": (0.0,),
}


def check_functions(settings: AlgorithmConfig, first_task: Callable[[], Task]) -> None:
    """Raise `InputError` if a user's function fails. The made-up episodes have a real row for it to read."""
    if loss := settings.user_loss:
        with _as_input_error("a made-up batch"):
            check_loss(loss, settings.loss_settings)
    if advantage := settings.user_advantage:
        task = first_task()
        for description, pattern in _REWARDS.items():
            rewards = list(islice(cycle(pattern), settings.group_size))
            episodes = [made_up_episode(task, reward, tokens=2 + i) for i, reward in enumerate(rewards)]
            with _as_input_error(description):
                group_advantages(advantage, rewards, episodes)


@contextmanager
def _as_input_error(description: str) -> Iterator[None]:
    try:
        yield
    except UserFunctionError as error:
        raise InputError(f"on {description}, {error.problem}", key=error.key, remedy=error.remedy) from None
