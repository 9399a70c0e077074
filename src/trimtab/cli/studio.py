"""`trimtab studio`."""

from trimtab.core.extras import require


def studio(recipe: str | None = None, /, *, port: int | None = None, runs: str = "runs") -> None:
    """Edit recipes, start and watch runs, read samples and export, in a browser. Runs go on after it ends.

    Parameters
    ----------
    recipe
        A recipe file to edit. By default the editor starts from the demo.
    port
        The port on 127.0.0.1. By default 8642, or any free one if that is taken.
    runs
        The folder that holds the run folders.
    """
    require("nicegui", "studio", "trimtab studio")

    from trimtab.studio.server import serve

    serve(recipe, port, runs)
