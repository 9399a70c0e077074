"""The samplers, which generate completions: the built-in one here, and vLLM in `vllm/`.

engine.py        `BuiltinSampler`, its side of a weight sync (`load_weights`), and the continuous batching engine.
scheduler.py     Which sequences run, and how large the KV cache is. cache_shape.py has the arithmetic.
online.py        `OnlineSampler`, which streams tokens for a server. online_engines.py has its scheduler and engines.
slot_manager.py  Which slot of the KV cache each prompt and each sequence has.
model_runner.py  The prefill and decode steps. The KV cache is allocated here, in `ModelRunner.__init__`.
kv_cache.py      The KV cache's tensors, and the attention backends that read and write them.
state_cache.py   The same for the states of recurrent layers.
sequence.py      The state of one request. sampling.py picks its next token.
cuda_graphs.py   Decode steps as CUDA graphs. cpu_fused.py is the fast path on a CPU.
hf_engine.py     The fallback for any other model, through transformers' `generate`.
"""
