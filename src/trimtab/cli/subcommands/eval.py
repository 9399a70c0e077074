"""The arguments of `trimtab eval`."""


def eval_command(run_or_recipe: str, /, *, step: str | None = None) -> None:
    """Score a model on the held-out rows, with a confidence interval.

    It writes nothing, so it is safe to use while the run is training.

    Parameters
    ----------
    run_or_recipe
        A run folder or its recipe. If the recipe has never been trained, the starting model is scored.
    step
        The step of a kept checkpoint, the word "best", or 0 for the starting model. The default is the last step.
    """
    from trimtab.cli.display import open_display
    from trimtab.commands.eval import run_eval

    screen, progress = open_display()
    run_eval(run_or_recipe, step, screen=screen, progress=progress)
