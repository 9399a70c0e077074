"""The options of `trimtab doctor`. All else is imported only when it runs."""

from trimtab.cli.options import Switch
from trimtab.core.errors import InputError


def doctor(
    *,
    full: Switch = False,
    json: Switch = False,
    watch: Switch = False,
    free: int | None = None,
    yes: Switch = False,
    machine: str | None = None,
) -> None:
    """Hardware, health, versions, and what to mend. Exits 3 if the machine is unhealthy.

    Parameters
    ----------
    full
        Also test each accelerated path against stock transformers, on random weights. Paste this into a bug report.
    json
        Print only JSON, which --machine reads back.
    watch
        A live table of readings, until Ctrl-C.
    free
        List the processes on the GPU with this id, ask, and stop those that are yours.
    yes
        With --free, do not ask.
    machine
        Show another machine: a name such as rtx3070 or 2x8xh100, or the saved output of --json or of a vendor's tool.
    """
    given = {"--watch": watch, "--free": free is not None, "--json": json, "--machine": machine is not None}
    given["--full"] = full
    flags = [flag for flag, is_given in given.items() if is_given]
    if len(flags) > 1 and flags[0] in ("--watch", "--free"):
        raise InputError(f"{flags[0]} cannot be used with {flags[1]}.")
    if full and machine is not None:
        raise InputError("--full tests this machine, so it cannot be used with --machine.")
    if yes and free is None:
        raise InputError("--yes answers the question of --free. Add --free and a GPU's id.")

    if free is not None:
        from trimtab.cli.doctor_view import free_and_report

        free_and_report(free, ask=not yes)
    elif watch:
        from trimtab.cli.doctor_view import watch_readings

        watch_readings()
    else:
        from trimtab.cli.doctor_view import show_checkup

        show_checkup(machine, full=full, as_json=json)
