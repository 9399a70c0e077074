"""float32 kernels for x86 processors, in C, built on first use. Without gcc, torch's own operators do the same work."""
