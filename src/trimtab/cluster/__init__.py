"""Learners and samplers as Ray actors. The training loop, the rewards and the environments stay on the driver.

On the driver:
connection.py  Starts a private Ray, or joins a cluster. resources.py finds out what a cluster has.
waiting.py     Waits for a cluster's devices, which autoscaler.py asks for.
launch.py      Reserves devices, starts the actors, and has them build their models.
placement.py   When learners and samplers run, and when a weight sync happens.
remote.py      The proxies that the loop uses as its learners and its sampler. rpc.py makes their calls.

On each node of a Slurm job:
node.py  Starts Ray.

In each worker:
actor.py        The Ray actor, which passes each call to worker.py. remote_errors.py carries its errors back.
worker_spec.py  What the driver tells a worker. affinity.py and process_groups.py bind it to its GPU and its peers.
weight_sync.py  The weight sync between processes. Its docstring maps every path from learner to sampler.
"""
