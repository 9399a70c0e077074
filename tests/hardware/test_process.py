import os
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.hardware.samples import MIB, nvidia_card, nvidia_xml, uuid
from trimtab import Machine, detect
from trimtab.core.errors import DoesNotFitError
from trimtab.hardware import metrics
from trimtab.hardware.detection import GpuVendor
from trimtab.hardware.machine import Device, Host
from trimtab.hardware.process import limit_threads, set_allocator_options, torch_index

GPU = Device(backend="cuda", index=0, position=0)


@pytest.fixture
def torch(monkeypatch):
    """A stand-in, with eight threads and the GPUs in `seen`."""
    fake = SimpleNamespace(__version__="2.13.0", threads=8, seen=[], started=False)
    fake.get_num_threads, fake.set_num_threads = lambda: fake.threads, lambda count: setattr(fake, "threads", count)
    fake.cuda = fake.xpu = SimpleNamespace(
        is_initialized=lambda: fake.started,
        device_count=lambda: len(fake.seen),
        get_device_properties=lambda index: SimpleNamespace(**fake.seen[index]),
    )
    monkeypatch.setitem(sys.modules, "torch", fake)
    monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"]})
    return fake


@pytest.mark.parametrize(
    ("system", "device", "users", "started", "is_set"),
    [
        ("Linux", GPU, {}, False, True),
        ("Linux", GPU, {"PYTORCH_ALLOC_CONF": ""}, False, False),
        ("Linux", GPU, {}, True, False),
        ("Windows", GPU, {}, False, False),
        ("Linux", replace(GPU, backend="rocm"), {}, False, False),
    ],
)
def test_allocator_options_yield_to_the_user_and_the_platform(torch, system, device, users, started, is_set):
    os.environ.update(users)
    torch.started = started
    set_allocator_options(Machine(host=Host(system=system), devices=(device,)))
    assert os.environ.get("PYTORCH_CUDA_ALLOC_CONF") == ("expandable_segments:True" if is_set else None)


@pytest.mark.parametrize(("quota", "users", "expected"), [(2, {}, 2), (16, {}, 8), (2, {"MKL_NUM_THREADS": "8"}, 8)])
def test_threads_are_only_ever_lowered_to_the_quota(torch, quota, users, expected):
    os.environ.update(users)
    limit_threads(Host(threads=quota))
    assert torch.threads == expected


@pytest.mark.parametrize(
    ("facts", "second"),
    [
        ({"uuid": uuid(0)}, {"uuid": uuid(0)[4:]}),
        ({"backend": "rocm", "uuid": "GPU-00000000000000ab"}, {"uuid": b"00000000000000ab".hex()}),
        ({"backend": "rocm", "pci_address": "0000:e1:00.0"}, {"pci_bus_id": 0xE1}),
        ({"backend": "xpu", "uuid": "0000-0bda8086"}, {"uuid": "8680da0b-0000"}),
    ],
)
def test_torchs_device_is_found_by_identity_whatever_its_order(torch, facts, second):
    other = {"uuid": uuid(1)[4:], "pci_domain_id": 0, "pci_bus_id": 1, "pci_device_id": 0}
    torch.seen = [other, other | second]
    assert torch_index(replace(GPU, **facts)) == 1
    torch.seen = [other]
    with pytest.raises(DoesNotFitError, match="does not see GPU 0"):
        torch_index(replace(GPU, **facts))


@pytest.fixture
def fresh_pollers():
    metrics._poller.cache_clear()
    yield
    metrics._poller.cache_clear()


def test_readings_are_those_of_the_runs_device(install, fresh_pollers, monkeypatch):
    mine = nvidia_card(1, used=900, processes=[(os.getpid(), "C", "python", 700), (1, "C", "other", 200)])
    install("nvidia-smi", {"-q -x": nvidia_xml(nvidia_card(0), mine)})
    monkeypatch.setattr(metrics, "_WAIT_SECONDS", 30)
    values = metrics.read_machine_metrics(detect().devices[1])
    assert (values["machine/used_bytes"], values["machine/process_bytes"]) == (900 * MIB, 700 * MIB)
    assert (values["machine/power_watts"], values["machine/temperature_celsius"]) == (80.5, 41)
    assert set(metrics.read_machine_metrics(None)) == {"machine/host_free_bytes", "machine/host_process_bytes"}


def test_a_step_does_not_wait_for_a_vendor_that_hangs_or_fails(fresh_pollers, monkeypatch):
    release, calls = threading.Event(), []

    def read():
        calls.append(1)
        release.wait()
        raise OSError

    monkeypatch.setitem(metrics.VENDORS, "cuda", GpuVendor("NVIDIA", read))
    steps = [metrics.read_machine_metrics(GPU) for _ in range(3)]
    release.set()
    assert metrics._poller("cuda")._query.exception(30) and calls == [1]
    assert all(step["machine/used_bytes"] is None and step["machine/host_free_bytes"] for step in steps)
