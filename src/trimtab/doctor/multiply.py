"""The program that a probe runs: it allocates, multiplies and checks the product. Its last line of output is JSON."""

import json
import sys

from trimtab.core.errors import DoesNotFitError, first_line
from trimtab.hardware.machine import Device
from trimtab.hardware.process import torch_index

_SIDE = 256


def fault_of(device: Device | None) -> str | None:
    import torch

    try:
        if device and device.torch_type == "cuda":
            torch.cuda.init()  # It says why CUDA does not start, where a count of 0 would not.
        target = f"{device.torch_type}:{torch_index(device)}" if device else "cpu"
        # Small whole numbers: the product is exact in any order of summing, and in TF32 too.
        left, right = torch.randint(-4, 5, (2, _SIDE, _SIDE), generator=torch.Generator().manual_seed(0))
        product = (left.float().to(target) @ right.float().to(target)).cpu()
    except DoesNotFitError:
        return "torch does not see it"
    except Exception as error:
        return "out of memory" if "out of memory" in str(error).lower() else first_line(error)
    return None if torch.equal(product, (left @ right).float()) else "it multiplied wrongly"


def _cudnn() -> str | None:
    import torch

    try:
        code = torch.backends.cudnn.version() if torch.version.cuda else None
    except RuntimeError:
        return None
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}" if code else None


if __name__ == "__main__":
    identity = json.loads(sys.argv[1])
    try:
        print("\n" + json.dumps({"fault": fault_of(identity and Device(**identity)), "cudnn": _cudnn()}))
    except (ImportError, OSError) as error:
        print("\n" + json.dumps({"fault": f"torch does not load: {first_line(error)}"}))
