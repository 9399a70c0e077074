"""Triton kernels for NVIDIA and AMD GPUs, and the functions of tensors that launch them.

The kernels are in `source/`, which alone imports Triton. The modules beside it allocate every result with torch, and
launch nothing for fake tensors, so the planner traces their memory exactly on a machine that has no GPU.

Matrix multiplication, attention for training, the recurrent scans and the 4-bit product stay with cuBLAS,
FlashAttention, flash-linear-attention and bitsandbytes. The kernels here do what those libraries lack.
"""
