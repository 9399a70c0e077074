import json

import pytest

from tests.parallel.ranks_support import TIMEOUT, Job, layout
from trimtab.core.errors import InputError
from trimtab.parallel.mesh import Mesh, RankGroup
from trimtab.parallel.tensor_parallel import tensor_parallel_slice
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
        (layout(3, expert_parallel=3), "qwen3_moe", "lora", ["expert_parallel: 3", "4 experts", "1, 2, 4."]),
        (layout(3, expert_parallel=2), "qwen3_moe", "lora", ["resources.workers: 3", "expert_parallel, which is 2"]),
        (layout(2, expert_parallel=2), "llama", "lora", ["expert_parallel", "dense model"]),
        (layout(2, expert_parallel=2), "phimoe", "lora", ["expert_parallel", "phimoe", "slow path"]),
        (layout(tensor=2, expert_parallel=2), "qwen3_moe", "full", ["expert_parallel", "with tensor_parallel"]),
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


def ranks_along_each_dimension(settings):
    mesh = Mesh(settings.dims, "cpu", TIMEOUT)
    other = mesh.new_device_mesh(outer=2, inner=2)
    assert other.get_group("inner") is mesh.tensor.group and mesh.device_mesh.get_group("data") is mesh.data.group
    groups = mesh.data, mesh.sequence, mesh.tensor, mesh.replicas, mesh.model_parallel
    return mesh.device_mesh.get_coordinate(), [ranks.all_gather_object(mesh.rank) for ranks in groups]


@pytest.mark.slow
@pytest.mark.xdist_group("ranks")
def test_neighboring_ranks_share_a_tensor_parallel_group(pool):
    coordinate, groups = pool.run(layout(2, tensor=2), ranks_along_each_dimension)[2]
    assert list(coordinate) == [1, 0, 0]
    assert groups == [[0, 2], [2], [2, 3], [0, 2], [2, 3]]


def test_the_splits_follow_the_plan_of_transformers(tiny, monkeypatch):
    config = Job(tiny()).model_arguments()[1].text_config

    def own_shape(projection, weight="weight"):
        name = f"model.layers.1.{projection}.{weight}"
        return tensor_parallel_slice(name, (8, 6), config, RankGroup(2, 1)).shape

    assert [own_shape("self_attn.q_proj"), own_shape("mlp.up_proj"), own_shape("mlp.down_proj")] == [
        (4, 6),
        (4, 6),
        (8, 3),
    ]
    assert own_shape("mlp.up_proj", "lora_A.default.weight") == (8, 6)
    attention_only = {path: style for path, style in config.base_model_tp_plan.items() if "self_attn" in path}
    monkeypatch.setattr(type(config), "base_model_tp_plan", attention_only)
    assert [own_shape("self_attn.q_proj"), own_shape("mlp.up_proj")] == [(4, 6), (8, 6)]


@pytest.mark.parametrize("plan", [None, {"layers.*.mlp.up_proj": "colwise", "layers.*.mlp.down_proj": "a_new_style"}])
def test_a_plan_that_is_missing_or_has_an_unknown_style_is_refused(tiny, monkeypatch, plan):
    folder = tiny()
    monkeypatch.setattr("transformers.LlamaConfig.base_model_tp_plan", plan)
    assert "no tensor-parallel plan" in reason(layout(tensor=2), folder)
    assert not reason(layout(sequence=2), folder)
