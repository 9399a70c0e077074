"""What `trimtab check` adds for the `code` reward: why programs failed, and whether the rows' own solutions pass."""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from trimtab.core.records import Episode, Task
from trimtab.core.text import excerpt
from trimtab.data.index import Tasks
from trimtab.rewards.code_listing import first_failure
from trimtab.rewards.scorer import Scorer

_SOLUTION_COLUMNS = ("canonical_solution", "solution", "code", "solutions")
_MAX_SOLUTIONS = 32
_MAX_SHOWN = 5


def common_failures(scorer: Scorer, episodes: Sequence[Episode]) -> list[tuple[str, int]]:
    """Return the commonest reasons for which programs failed their first failing test, with their counts."""
    listings = (
        episode.rewards.get(f"{reward.name}/tests", "")
        for episode in episodes
        if (reward := scorer.code_reward(episode.task))
    )
    return Counter(filter(None, map(first_failure, listings))).most_common(_MAX_SHOWN)


def solution_warnings(scorer: Scorer, tasks: Tasks, example: Episode) -> list[str]:
    """Run the reference solutions of some rows, evenly spread. If one fails, perhaps no program can pass its tests."""
    count = min(len(tasks), _MAX_SOLUTIONS) if scorer.runs_code else 0
    calls = []
    for task in (tasks[i * len(tasks) // count] for i in range(count)):
        if (reward := scorer.code_reward(task)) and (solution := _solution_of(task)):
            episode = replace(example, task=task, text=solution, is_all_reasoning=False)
            calls.append((task, reward.start_call([episode], step=0, steps=1)))
    failures = []
    for task, call in calls:
        (result,) = call.result()
        if not result.score:
            reason = result.error or first_failure(str(result.details["tests"]))
            failures.append(f"\n  Task {task.id}: {excerpt(reason or '', 200)}")
    if not failures:
        return []
    problem = f"In {len(failures)} of the {len(calls)} rows that were tried, the row's own solution fails its tests."
    return [f"{problem} Perhaps no program can pass them.{''.join(failures[:_MAX_SHOWN])}"]


def _solution_of(task: Task) -> str | None:
    row = {column.strip().lower(): value for column, value in task.row.items()}
    column = next((name for name in _SOLUTION_COLUMNS if isinstance(row.get(name), str)), None)
    if column == "solutions":  # APPS has a list of them, as JSON.
        with suppress(ValueError, LookupError, TypeError):
            return str(json.loads(row[column])[0])
        return None
    return row[column] if column else None
