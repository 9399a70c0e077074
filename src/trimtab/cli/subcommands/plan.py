"""The arguments of `trimtab plan`."""

import sys

from trimtab.cli.subcommands import Flag
from trimtab.core.errors import DoesNotFitError


def plan_command(recipe: str, /, *overrides: str, machine: str | None = None, json: Flag = False) -> None:
    """Show how a recipe would run and how much memory it needs, without loading weights.

    The exit status is 3 if it does not fit.

    Parameters
    ----------
    recipe
        A YAML or JSON recipe file, or demo for the built-in example.
    overrides
        Changes to the recipe as key=value, such as model=Qwen/Qwen3-8B.
    machine
        Plan for another machine: a name such as rtx3070 or 8xh100, or a file with the output of trimtab doctor --json
        or of a vendor's tool such as nvidia-smi.
    json
        Print only JSON.
    """
    from trimtab.recipe.schema import Recipe

    loaded = Recipe.load(recipe, overrides)

    from dataclasses import asdict

    from trimtab import commands
    from trimtab.runs.files import to_json

    result = commands.plan(loaded, machine)
    if json:
        print(to_json(asdict(result), indent=2), end="")
    else:
        from trimtab.cli.plan_view import show_plan

        show_plan(result, loaded)
    if not result.fits:
        sys.exit(DoesNotFitError.exit_status)
