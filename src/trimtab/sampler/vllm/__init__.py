"""vLLM as the sampler. It runs in a process of its own, and only token ids, numbers and weights cross over.

sampler.py           `VllmSampler`, which also sizes vLLM's KV cache.
weight_sync.py       The weight sync: a whole model in buckets, or a LoRA adapter.
bucket_buffer.py     The memory through which a bucket reaches vLLM, by CUDA IPC.
client.py            Starts vLLM's process and sends it calls. server.py runs in that process.
worker_extension.py  Runs in each of vLLM's ranks, where it applies the temperature and checks an adapter.
four_bit_loader.py   Quantizes QLoRA's base model in vLLM as the learner does.
checks.py            Refuses what vLLM cannot sample for.
"""
