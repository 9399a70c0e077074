"""The options of `trimtab plan`. All else is imported only when it runs."""

import sys

from trimtab.cli.options import Switch


def plan(recipe: str, /, *overrides: str, machine: str | None = None, json: Switch = False) -> None:
    """The plan and its memory by phase, without loading a weight. Exits 3 if nothing fits.

    Parameters
    ----------
    recipe
        A YAML or JSON file, or demo.
    overrides
        Changes to the recipe, such as model=Qwen/Qwen3-8B.
    machine
        Plan for another machine: a name such as rtx3070 or 8xh100, or saved output of doctor --json or a vendor's tool.
    json
        Print only JSON.
    """
    from trimtab.recipe.schema import Recipe

    checked = Recipe.load(recipe, overrides)

    from dataclasses import asdict

    from trimtab import commands
    from trimtab.core.errors import DoesNotFitError
    from trimtab.runs.files import to_json

    found = commands.plan(checked, machine)
    if json:
        print(to_json(asdict(found), indent=2), end="")
    else:
        from trimtab.cli.plan_view import show_plan

        show_plan(found, checked)
    if not found.fits:
        sys.exit(DoesNotFitError.exit_status)
