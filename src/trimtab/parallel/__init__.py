"""FSDP2, Ulysses and tensor parallelism, applied to a model from outside.

One rule makes them combine. The ranks that share a micro-batch each take an equal fraction of its loss, and the
backward pass of every collective is its exact adjoint. A weight's gradient is then the plain sum over the ranks that
hold that weight, whatever the layout.
"""
