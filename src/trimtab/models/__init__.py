"""Loads stock transformers models, and computes log-probabilities with them.

`files.py` finds a model, `spec.py` reads its config, and `loading.py` builds the `Policy` of `policy.py`. On the fast
path, a policy packs its samples into a prefix tree (`packing.py`), runs tree attention over it (`attention.py`) and
applies the LM head in chunks (`lm_head.py`). `families.py` says which models can take that path, and how to add one.

Some families need more: `recurrent_layers.py` for convolutions and linear attention, `latent_attention.py`, and
`experts.py` and `routing.py` for mixtures of experts.
"""
