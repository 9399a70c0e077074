"""The arguments of `trimtab check`."""


def check_command(recipe: str, /, *overrides: str) -> None:
    """Try a recipe without training, to see whether there is anything to learn from.

    It shows a row as the model sees it, token lengths and, for RL, some scored samples. It writes no run folder.

    Parameters
    ----------
    recipe
        A YAML or JSON recipe file, or demo for the built-in example.
    overrides
        Changes to the recipe as key=value, such as sampling.temperature=0.8.
    """
    from trimtab.recipe.schema import Recipe

    loaded = Recipe.load(recipe, overrides)

    from trimtab.cli.check_view import show_check_report
    from trimtab.cli.display import open_display
    from trimtab.commands.check import run_check
    from trimtab.recipe.stored import secrets_of

    screen, progress = open_display()
    show_check_report(run_check(loaded, screen=screen, progress=progress), secrets_of(loaded))
