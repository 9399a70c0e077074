"""vLLM as the sampler. It runs in a process of its own, and only token ids, numbers and weights cross over.

sampler.py           `VllmSampler`, which also sizes vLLM's KV cache.
weight_sync.py       The weight sync, through safetensors files: a LoRA adapter, or a whole model in buckets.
client.py            Starts vLLM's process and sends it calls. server.py runs in that process.
worker_extension.py  Runs in each of vLLM's ranks, where it loads the weights and applies the temperature.
checks.py            Refuses what vLLM cannot sample for.
"""
