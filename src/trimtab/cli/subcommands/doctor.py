"""The arguments of `trimtab doctor`."""

from trimtab.cli.subcommands import Flag
from trimtab.core.errors import InputError


def doctor_command(
    *,
    full: Flag = False,
    json: Flag = False,
    watch: Flag = False,
    free: int | None = None,
    yes: Flag = False,
    machine: str | None = None,
) -> None:
    """Check this machine's hardware, drivers and packages, and say what to fix.

    The exit status is 3 if the machine is unhealthy.

    Parameters
    ----------
    full
        Also test each accelerated path against stock transformers, on random weights. Include this in a bug report.
    json
        Print only JSON. Save it to a file to use with --machine elsewhere.
    watch
        Show a live table of device readings until Ctrl-C.
    free
        List the processes on the GPU with this id, and after confirmation stop those that are yours.
    yes
        With --free, skip the confirmation.
    machine
        Show another machine, such as rtx3070, or one saved by doctor --json.
    """
    modes = {"--watch": watch, "--free": free is not None, "--json": json, "--machine": machine is not None}
    flags = [flag for flag, is_given in (modes | {"--full": full}).items() if is_given]
    if len(flags) > 1 and flags[0] in ("--watch", "--free"):
        raise InputError(f"{flags[0]} cannot be used with {flags[1]}.")
    if full and machine is not None:
        raise InputError("--full tests this machine, so it cannot be used with --machine.")
    if yes and free is None:
        raise InputError("--yes only skips the confirmation of --free.", remedy="Add --free and a GPU's id.")

    from trimtab.cli.doctor_view import free_and_report, show_checkup, watch_readings

    if free is not None:
        free_and_report(free, ask=not yes)
    elif watch:
        watch_readings()
    else:
        show_checkup(machine, full=full, as_json=json)
