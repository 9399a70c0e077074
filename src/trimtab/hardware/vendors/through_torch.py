"""The last resort for AMD and Intel, whose tools are often absent on Windows and WSL: torch, in a child process."""

import json
import sys

from trimtab.hardware import vendor_tools
from trimtab.hardware.faults import failed
from trimtab.hardware.machine import Backend, Device, Machine
from trimtab.hardware.vendors.amd_cards import with_shared_pool

_TIME_LIMIT_SECONDS = 60


def read(backend: Backend) -> Machine:
    """Only the visible GPUs, numbered as torch numbers them."""
    try:
        output = vendor_tools.run_tool([sys.executable, "-P", "-m", __name__, backend], _TIME_LIMIT_SECONDS)
        cards = [Device(backend=backend, **facts) for facts in json.loads(output.splitlines()[-1])]
    except (vendor_tools.ToolError, *vendor_tools.MALFORMED) as error:
        return failed(backend, vendor_tools.ToolError(f"torch could not list the GPUs: {error}"))
    if backend == "rocm":
        cards = [with_shared_pool(card, None, None) for card in cards]
    note = f"Only torch finds these GPUs. Readings need {'amd-smi' if backend == 'rocm' else 'xpu-smi'}."
    return Machine(devices=tuple(cards), notes=(note,) if cards else ())


def _list_devices(backend: str) -> None:
    import torch

    module = torch.xpu if backend == "xpu" else torch.cuda
    cards = []
    for index in range(module.device_count()):
        facts = module.get_device_properties(index)
        try:
            free = module.mem_get_info(index)[0]
        except RuntimeError:  # Some of Intel's drivers cannot say.
            free = None
        cards.append(
            {
                "index": index,
                "name": facts.name,
                "memory_bytes": facts.total_memory,
                "free_bytes": free,
                "shared_memory": bool(getattr(facts, "is_integrated", False)),
                "compute_capability": getattr(facts, "gcnArchName", "").partition(":")[0] or None,
            }
        )
    print(json.dumps(cards))


if __name__ == "__main__":
    _list_devices(sys.argv[1])
