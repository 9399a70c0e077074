"""The arguments of `trimtab eval`."""

import sys
from contextlib import redirect_stdout

from trimtab.cli.subcommands import Flag


def eval_command(
    run_or_recipe: str,
    /,
    *overrides: str,
    step: str | None = None,
    out: str | None = None,
    force: Flag = False,
    json: Flag = False,
) -> None:
    """Score a model on held-out rows, with a confidence interval.

    It changes nothing in the run folder, so it is safe to use while the run is training.

    Parameters
    ----------
    run_or_recipe
        A run folder or its recipe. If the recipe has never been trained, its starting model is scored. With data.eval=,
        this can also be a model folder, an adapter folder or a hub id.
    overrides
        Changes as key=value, such as data.eval=test.csv, reward=exact, model=Qwen/Qwen3-8B or
        eval.sampling.temperature=0.
    step
        The step of a kept checkpoint, the word "best", or 0 for the starting model. The default is the last step.
    out
        Write each completion with its reward to this .jsonl, .csv, .tsv or .parquet file.
    force
        Let --out replace a file that exists.
    json
        Print only JSON: a line like those of evals.jsonl.
    """
    from trimtab.cli.display import open_display
    from trimtab.commands.eval import run_eval
    from trimtab.runs.files import to_json

    with redirect_stdout(sys.stderr if json else sys.stdout):
        screen, progress = open_display()
        result = run_eval(
            run_or_recipe, step, overrides=overrides, out=out, force=force, screen=screen, progress=progress
        )
    if json:
        print(to_json(result.line), end="")
