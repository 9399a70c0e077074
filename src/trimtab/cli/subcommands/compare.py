"""The arguments of `trimtab compare`."""


def compare_command(*models: str) -> None:
    """Score several models on the same rows."""
    raise NotImplementedError
