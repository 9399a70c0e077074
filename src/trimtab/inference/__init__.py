"""Runs a model outside training, for `generate`, `serve`, `chat` and `Result.generate`.

settings.py  Finds the run or the model that a name leads to, and applies the overrides. It imports no torch.
model.py     `open_model`, and the `InferenceModel` that it returns, which loads the weights into a sampler.
capacity.py  The batch size and the KV cache that fit in the free memory.
"""
