"""FSDP2, Ulysses sequence parallelism and tensor parallelism, applied to a model from outside.

One rule makes them combine. The ranks that share a micro-batch each take an equal fraction of its loss, and the
backward pass of every collective is its exact adjoint. A weight's gradient is then the plain sum over the ranks that
hold that weight, whatever the layout.

mesh.py           The data × sequence × tensor mesh, and differentiable collectives.
sharded_model.py  `parallelize`, which applies fsdp.py, tensor_parallel.py and ulysses.py to a policy.
expert_*.py       Dividing a mixture's routed experts, which `parallelize` does too, and reading only a rank's own.
host_collectives.py
                  FSDP2's all-gather and reduce-scatter on CPUs.
loading.py        Loading only one rank's slices, with the help of placeholders.py. save.py writes them back whole.
validate.py       Which layouts a model supports.
"""
