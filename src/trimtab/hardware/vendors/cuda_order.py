"""A program that prints the UUIDs of NVIDIA's GPUs in CUDA's order. It starts CUDA, so it has a process of its own."""

import ctypes
import sys
import uuid


def main() -> None:
    cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if status := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        sys.exit(f"CUDA error {status}")
    for ordinal in range(count.value):
        if status := cuda.cuDeviceGet(ctypes.byref(device), ordinal) or cuda.cuDeviceGetUuid(raw, device):
            sys.exit(f"CUDA error {status}")
        print(f"GPU-{uuid.UUID(bytes=raw.raw)}")


if __name__ == "__main__":
    main()
