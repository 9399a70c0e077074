from tests.hardware.stand_ins import install, nvml  # noqa: F401
