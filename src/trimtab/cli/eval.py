"""`trimtab eval`."""


def evaluate(run_or_recipe: str, /, *, step: str | None = None) -> None:
    """The held-out score, with its confidence interval. Nothing is written, and the run may be going on.

    Parameters
    ----------
    run_or_recipe
        A run folder or its recipe. Of a recipe that was never trained, the starting model is scored.
    step
        A kept step's number, best, or 0 for the starting model. By default the last.
    """
    from trimtab.cli.display import open_display
    from trimtab.commands.eval import run_eval

    screen, progress = open_display()
    run_eval(run_or_recipe, step, screen=screen, progress=progress)
