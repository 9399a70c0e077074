from dataclasses import replace

import pytest

from trimtab import InputError, Machine
from trimtab.hardware.machine import Device
from trimtab.hardware.selection import select_gpus

GPUS = [Device(backend="rocm", index=index) for index in range(4)]
MASKED = Machine(devices=(GPUS[3], GPUS[1]), hidden_devices=(GPUS[0], GPUS[2]), masks={"HIP_VISIBLE_DEVICES": "3,1"})


@pytest.mark.parametrize(
    ("device", "ids", "expected"), [(None, None, [3, 1]), ("cuda", [], [3, 1]), (None, [1, 3], [1, 3]), ("cpu", [], [])]
)
def test_ids_are_physical_and_none_means_all(device, ids, expected):
    assert [gpu.index for gpu in select_gpus(MASKED, device, ids)] == expected


@pytest.mark.parametrize(
    ("machine", "device", "ids", "expected_text"),
    [
        (MASKED, None, [1, 1, -1, 9], "1 is repeated; -1 is negative; there is no GPU 9. Valid ids: 1, 3."),
        (MASKED, None, [0], "hidden by HIP_VISIBLE_DEVICES=3,1. Valid ids: 1, 3."),
        (MASKED, "cpu", [1], "resources.device is cpu"),
        (MASKED, "mps", None, "no mps device.*Choose from: cuda, cpu"),
        (replace(MASKED, masks={"ROCR_VISIBLE_DEVICES": "GPU-ab"}), None, [1], "by UUID"),
        (replace(MASKED, devices=()), "cuda", None, "hides every GPU"),
        (Machine(), None, [0], "no GPU to use"),
    ],
)
def test_a_wrong_choice_is_refused(machine, device, ids, expected_text):
    with pytest.raises(InputError, match=expected_text):
        select_gpus(machine, device, ids)


def test_a_split_card_offers_one_instance_and_an_empty_one_nothing():
    card = Device(backend="cuda", index=0, position=0, memory_bytes=80)
    split = replace(card, mig_instances=(replace(card, memory_bytes=10), replace(card, memory_bytes=20)))
    machine = Machine(devices=(split, replace(card, index=1, mig_instances=())))
    assert [gpu.memory_bytes for gpu in select_gpus(machine, None, None)] == [10]
