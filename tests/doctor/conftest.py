from tests.hardware.fakes import install, nvml  # noqa: F401
