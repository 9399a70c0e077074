import pytest
import torch
from safetensors.torch import save_file

from trimtab.core.errors import InputError
from trimtab.models.safetensors_io import open_slices, open_tensors, read_slice, write_slices
from trimtab.models.tensor_slice import TensorSlice

MATRIX = torch.arange(35.0).view(7, 5)
WHOLE = TensorSlice.whole(MATRIX.shape)
SLICES = [WHOLE.with_spans(0, spans).chunk(n, 2) for spans in (((0, 2), (4, 5)), ((2, 4), (5, 7))) for n in range(2)]
THIRD = {"trimtab_file": "3 of 4"}


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "weights.safetensors"
    for number, tensor_slice in enumerate(SLICES):
        write_slices({"matrix": tensor_slice.extract(MATRIX)}, {"matrix": tensor_slice}, path, number, len(SLICES))
    return path


def test_slices_of_rows_are_read_whole_or_as_columns(path):
    assert torch.equal(open_tensors([path])["matrix"](), MATRIX)
    columns = WHOLE.with_spans(1, ((0, 1), (3, 5)))
    assert torch.equal(read_slice(columns, open_slices(path)["matrix"]), MATRIX[:, [0, 3, 4]])


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.unlink(),
        lambda file: file.write_bytes(file.read_bytes()[:-3]),
        lambda file: file.write_bytes(file.with_name("weights.1.safetensors").read_bytes()),
        lambda file: file.write_bytes(file.with_name("weights.safetensors").read_bytes()),
        lambda file: save_file({}, file, THIRD),
        lambda file: save_file({"matrix": MATRIX[:2]}, file, THIRD | {"trimtab_pieces": '{"matrix": 3}'}),
        lambda file: save_file({"matrix": MATRIX[:2]}, file, THIRD | {"trimtab_pieces": "{"}),
    ],
    ids=["missing", "cut short", "another's", "another's of its size", "empty", "a wrong header", "a broken header"],
)
def test_a_damaged_slice_is_an_error_and_never_zeros(path, damage):
    damage(path.with_name("weights.2.safetensors"))
    with pytest.raises(InputError, match="is not readable"):
        open_tensors([path])
