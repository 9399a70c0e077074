"""The arguments of `trimtab generate`."""


def generate_command(model: str, /) -> None:
    """Answer a file of rows."""
    raise NotImplementedError
