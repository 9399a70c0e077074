"""The arguments of `trimtab generate`."""

import sys


def generate_command(
    model: str, /, *overrides: str, data: str, out: str, step: str | None = None, limit: int | None = None
) -> None:
    """Answer each row of a file, in the prompt format of training.

    Decoding is greedy, unless an override sets a temperature. After an interruption, the same command resumes.

    Parameters
    ----------
    model
        A run folder or its recipe, a model folder, an adapter folder or a hub id.
    overrides
        Settings as key=value, such as sampling.max_new_tokens=512 or data.columns.prompt=review.
    data
        The rows to answer: a file, a folder or a hub dataset. They need no answers.
    out
        The .jsonl, .csv, .tsv or .parquet file to write. It gets each row with its completion and finish_reason.
    step
        The step of a kept checkpoint, or the word "best". The default is the last step.
    limit
        Answer only this many rows, starting from the first.
    """
    from trimtab.cli.display import open_screen
    from trimtab.cli.generate_view import RowBar, RowLines
    from trimtab.commands.generate import run_generate

    screen, console = open_screen()
    progress = RowBar(console) if console else RowLines()
    try:
        run_generate(model, overrides, data=data, out=out, step=step, limit=limit, screen=screen, progress=progress)
    except KeyboardInterrupt:
        print("Interrupted. The answers so far are saved, and the same command resumes.", file=sys.stderr)
        sys.exit(130)
