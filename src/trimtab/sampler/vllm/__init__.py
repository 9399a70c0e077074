"""vLLM as the sampler. It runs in a process of its own."""
