"""The program that a probe runs. It multiplies two matrices on a device, and prints the result as a line of JSON."""

import json
import re
import sys
from dataclasses import asdict, replace

from trimtab.core.errors import DoesNotFitError, first_line
from trimtab.doctor.probe import ProbeResult
from trimtab.hardware.machine import Device
from trimtab.hardware.process import torch_index

_MATRIX_SIZE = 256


def try_matmul(device: Device | None) -> ProbeResult:
    """Check a matrix product on a GPU, or on the CPU if `device` is None."""
    import torch

    try:
        if device and device.torch_type == "cuda":
            torch.cuda.init()  # This says why CUDA does not start, which a device count of 0 would not.
        target = f"{device.torch_type}:{torch_index(device)}" if device else "cpu"
        # With small integers the product is exact in any order of summation, even in TF32.
        left, right = torch.randint(-4, 5, (2, _MATRIX_SIZE, _MATRIX_SIZE), generator=torch.Generator().manual_seed(0))
        product = (left.float().to(target) @ right.float().to(target)).cpu()
    except DoesNotFitError:
        return ProbeResult("torch does not see it", "not_visible")
    except Exception as error:
        fault = first_line(error)
        if "out of memory" in str(error).lower():
            return ProbeResult("out of memory", "oom")
        if re.search("no kernel image|invalid device function", fault):
            return ProbeResult(fault, "wrong_build")
        return ProbeResult(fault, "not_visible" if "No HIP GPUs" in fault else None)
    return ProbeResult(None if torch.equal(product, (left @ right).float()) else "it multiplied wrongly")


def _cudnn_version() -> str | None:
    import torch

    try:
        code = torch.backends.cudnn.version() if torch.version.cuda else None
    except RuntimeError:
        return None
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}" if code else None


if __name__ == "__main__":
    identity = json.loads(sys.argv[1])
    try:
        result = replace(try_matmul(identity and Device(**identity)), cudnn=_cudnn_version())
    except (ImportError, OSError) as error:
        result = ProbeResult(f"torch does not load: {first_line(error)}", "wrong_build")
    print("\n" + json.dumps(asdict(result)))
