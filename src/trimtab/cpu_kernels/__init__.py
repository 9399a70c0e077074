"""float32 kernels for x86 CPUs, written in C and compiled on first use. Without gcc, torch's operators are used."""
