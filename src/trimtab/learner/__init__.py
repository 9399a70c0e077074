"""The learner, which turns a mini-batch and a loss into one optimizer update.

learner.py         The update: forward and backward over micro-batches, float16 loss scaling, and the optimizer step.
distributed.py     The same learner as one rank of a mesh (see `trimtab.parallel`).
batching.py        Micro-batches under a token budget, and sequence-length balancing over data-parallel ranks.
scoring.py         Forward passes without gradients, and the teacher for distillation.
optimizer.py       AdamW with float32 master weights. adam8bit.py quantizes its moments.
schedule.py        The learning rate schedule.
offload.py         Offloading of tensors to host memory or disk.
checkpoint.py      The learner's files in a checkpoint.
gradient_check.py  Detection of kernels that silently drop gradients.

The learner only adds up its micro-batches. The loss is normalized in `algorithms/losses.py`.
"""
