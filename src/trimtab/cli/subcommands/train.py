"""The arguments of `trimtab train`."""

from trimtab.cli.subcommands import Flag, LogLevel


def train_command(
    recipe: str, /, *overrides: str, restart: Flag = False, from_step: int | None = None, log_level: LogLevel = "info"
) -> None:
    """Train a model from a recipe, or resume its run from the latest checkpoint.

    It checks the data, plans the memory, and scores the held-out rows before and after training.

    Parameters
    ----------
    recipe
        A YAML or JSON recipe file, or demo for the built-in example.
    overrides
        Changes to the recipe as key=value, such as run.steps=20.
    restart
        Start over. The old run in the folder is replaced once the new one has a checkpoint.
    from_step
        Resume from the checkpoint of this step. Later results are moved aside, not deleted.
    log_level
        The lowest level of message to show. train.log always has info and above.
    """
    from trimtab.recipe.schema import Recipe

    loaded = Recipe.load(recipe, overrides)

    from trimtab.cli.display import open_display
    from trimtab.commands.train import open_trainer

    screen, progress = open_display()
    screen.setLevel(log_level.upper())
    with open_trainer(loaded, restart=restart, from_step=from_step, screen=screen, progress=progress) as trainer:
        trainer.train()
