"""Lists AMD's or Intel's GPUs with torch in a child process, since Windows and WSL often lack their tools."""

import json
import sys

from trimtab.hardware.faults import report_errors
from trimtab.hardware.machine import Backend, Device, Machine
from trimtab.hardware.vendor_tools import PARSE_ERRORS, ToolError, run_tool
from trimtab.hardware.vendors.amd import with_shared_pool

_TIME_LIMIT_SECONDS = 60


def read_through_torch(backend: Backend) -> Machine:
    """Return only the visible GPUs, numbered as torch numbers them."""
    try:
        output = run_tool([sys.executable, "-P", "-m", __name__, backend], _TIME_LIMIT_SECONDS)
        gpus = [Device(backend=backend, **properties) for properties in json.loads(output.splitlines()[-1])]
    except (ToolError, *PARSE_ERRORS) as error:
        return report_errors(backend, ToolError(f"torch could not list the GPUs: {error}"))
    if backend == "rocm":
        gpus = [with_shared_pool(gpu, None, None) for gpu in gpus]
    note = f"Only torch finds these GPUs. Readings need {'amd-smi' if backend == 'rocm' else 'xpu-smi'}."
    return Machine(devices=tuple(gpus), notes=(note,) if gpus else ())


def _list_devices(backend: str) -> None:
    import torch

    module = torch.xpu if backend == "xpu" else torch.cuda
    gpus = []
    for index in range(module.device_count()):
        properties = module.get_device_properties(index)
        try:
            free = module.mem_get_info(index)[0]
        except RuntimeError:  # Some of Intel's drivers cannot say.
            free = None
        gpus.append(
            {
                "index": index,
                "name": properties.name,
                "memory_bytes": properties.total_memory,
                "free_bytes": free,
                "shared_memory": bool(getattr(properties, "is_integrated", False)),
                "compute_capability": getattr(properties, "gcnArchName", "").partition(":")[0] or None,
            }
        )
    print(json.dumps(gpus))


if __name__ == "__main__":
    _list_devices(sys.argv[1])
