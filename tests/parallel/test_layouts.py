import json

import pytest

from tests.parallel.ranks_support import Job, layout
from trimtab.core.errors import InputError
from trimtab.parallel.validate import check_parallel_dims


def reason(settings, folder, **tuning):
    files, spec, tuning = Job(folder, tuning).model_arguments()
    try:
        check_parallel_dims(settings.dims, spec, tuning, files)
    except InputError as error:
        return str(error)
    return ""


@pytest.mark.parametrize(
    ("settings", "family", "method", "words"),
    [
        (layout(tensor=2).with_changes(workers=3), "llama", "lora", ["resources.workers: 3", "is 2"]),
        (layout(sequence=3), "llama", "lora", ["sequence_parallel: 3", "4 attention heads", "1, 2, 4."]),
        (layout(tensor=4), "llama", "full", ["tensor_parallel: 4", "2 key-value heads", "1, 2."]),
        (layout(sequence=4, tensor=2), "llama", "lora", ["sequence_parallel: 4", "2 attention heads", "1, 2."]),
        (layout(tensor=2), "llama", "qlora", ["tensor_parallel", "qlora", "resources.sharding"]),
        (layout(sequence=2), "cohere", "lora", ["sequence_parallel", "cohere", "resources.sharding"]),
        (layout(tensor=2), "cohere", "lora", ["tensor_parallel", "cohere"]),
    ],
)
def test_a_layout_that_cannot_work_is_refused_by_name(tiny, settings, family, method, words):
    found = reason(settings, tiny(family), method=method)
    assert all(word in found for word in words), found


@pytest.mark.parametrize(
    ("lora_options", "method", "settings", "word"),
    [
        ({"use_dora": True}, "full", layout(2, sharding=True), "DoRA"),
        ({"use_dora": True}, "lora", layout(tensor=2), "DoRA"),
        ({"init_lora_weights": "pissa"}, "lora", layout(2, sharding=True), "pissa"),
    ],
)
def test_an_adapter_that_needs_whole_matrices_is_refused_only_where_they_are_split(
    tiny, tmp_path, lora_options, method, settings, word
):
    config = {"peft_type": "LORA", "base_model_name_or_path": str(tiny()), "r": 2, "lora_alpha": 2} | lora_options
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert word in reason(settings, tmp_path, method=method)
    assert not reason(layout(2, sequence=2), tmp_path, method=method)
