"""Kernels for x86 and Arm CPUs, written in C and compiled on first use. Without them, torch's operators are used."""
