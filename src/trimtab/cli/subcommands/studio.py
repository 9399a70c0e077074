"""The arguments of `trimtab studio`."""

from trimtab.core.errors import require_package


def studio_command(recipe: str | None = None, /, *, port: int | None = None, runs: str = "runs") -> None:
    """Edit recipes, start and watch runs, read samples and export, all in a browser.

    Runs keep training after the studio is closed.

    Parameters
    ----------
    recipe
        A recipe file to edit. Without one, you start from your own data or from the demo.
    port
        The port to listen on, at 127.0.0.1. The default is 8642, or any free port if that is taken.
    runs
        The folder that holds the run folders.
    """
    require_package("nicegui", "studio", "trimtab studio")

    from trimtab.studio.server import serve_studio

    serve_studio(recipe, port, runs)
