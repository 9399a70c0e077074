"""The arguments of `trimtab compare`."""

import os
import re
import sys
from contextlib import redirect_stdout
from typing import Annotated

from cyclopts import Parameter, validators

from trimtab.cli.subcommands import Flag


def compare_command(
    *models: str,
    recipe: str | None = None,
    rows: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 3,
    out: str | None = None,
    force: Flag = False,
    json: Flag = False,
) -> None:
    """Score several models on the same rows, and compare each with the first.

    It shows the paired change with its confidence interval, and the rows that were mended and broken.

    Parameters
    ----------
    models
        Run folders, model folders, adapter folders or hub ids. RUN@best and RUN@30 name a step of a run, and RUN@0 its
        starting model. Changes as key=value may follow, such as data.eval=test.csv or reward=exact.
    recipe
        The recipe or run that gives the rows, the reward and the sampling settings. The default is the first run named.
    rows
        How many mended rows and how many broken rows to show for each model.
    out
        Write each model's completions with their rewards to this .jsonl, .csv, .tsv or .parquet file.
    force
        Let --out replace a file that exists.
    json
        Print only JSON: a list with one entry per model.
    """
    from trimtab.cli.display import open_display
    from trimtab.commands.compare import run_compare
    from trimtab.runs.files import to_json

    overrides = [word for word in models if re.match(r"[\w.]*=", word) and not os.path.exists(word)]  # noqa: PTH110
    names = [word for word in models if word not in overrides]
    with redirect_stdout(sys.stderr if json else sys.stdout):
        screen, progress = open_display()
        compared = run_compare(
            names, recipe=recipe, overrides=overrides, out=out, force=force, screen=screen, progress=progress
        )
    if json:
        print(to_json([model.to_json() for model in compared], indent=2), end="")
    else:
        from trimtab.cli.compare_view import show_compared_models

        show_compared_models(compared, rows)
