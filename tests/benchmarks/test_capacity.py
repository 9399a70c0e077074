from pathlib import Path

import pytest

from benchmarks import capacity
from trimtab.models.files import ModelFiles, locate_model


@pytest.mark.parametrize(("room", "cell"), [(512, "none"), (5000, "1, 4K"), (8192, "8, 1K"), (10**9, "8, 32K")])
def test_a_cell_has_the_largest_model_and_then_its_longest_context(monkeypatch, room, cell):
    monkeypatch.setattr(capacity, "fits", lambda files, *rest: int(files.name) * rest[-1] <= room)
    assert capacity.largest([ModelFiles(size, Path(size), None) for size in "18"], "h100", "sft", "lora") == cell


@pytest.mark.parametrize(("room", "tokens"), [(512, 0), (5200, 5120), (10**9, 32768)])
def test_the_longest_context_is_the_last_multiple_of_1024_that_fits(monkeypatch, room, tokens):
    monkeypatch.setattr(capacity, "fits", lambda *arguments: arguments[-1] <= room)
    assert capacity.longest_context(None, "rtx3070", "sft", "qlora") == tokens


def test_a_context_beyond_the_models_own_does_not_count(tiny):
    files = locate_model(str(tiny(max_position_embeddings=1024)), None)
    assert [capacity.fits(files, "rtx3070", "sft", "lora", context) for context in (1024, 2048)] == [True, False]
