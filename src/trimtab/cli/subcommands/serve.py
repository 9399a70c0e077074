"""The arguments of `trimtab serve`."""


def serve_command(model: str, /) -> None:
    """Serve a model with OpenAI's chat API."""
    raise NotImplementedError
