from pathlib import Path

import trimtab
from benchmarks.accuracy import Case, train_command
from tests.runs_support import write_rows


def test_a_case_becomes_a_recipe_that_can_be_planned(tiny, tmp_path):
    data = Path(write_rows("problems.jsonl", [{"question": f"{n} + 1?", "answer": str(n + 1)} for n in range(30)]))
    case = Case(str(tiny()), "lora", "short", 4000, 8, ("resources.checkpointing=true",))
    recipe, *overrides = train_command(case, data, tmp_path, steps=2)[4:]
    plan = trimtab.plan(trimtab.Recipe.load(recipe, overrides))
    assert (plan.resources["memory_limit"], plan.resources["checkpointing"]) == (4000 * 2**20, True)
