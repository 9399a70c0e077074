from tests.hardware.stand_ins import install  # noqa: F401
