"""Runs a model outside training, for `generate`, `serve`, `chat` and `Result.generate`.

settings.py     Finds the run or the model that a name leads to, and applies the overrides.
model.py        `open_model`, and the `InferenceModel` that it returns, which loads the weights into a sampler.
capacity.py     The batch size and the KV cache that fit in the free memory.
prompts.py      Turns a row into the prompt of training, without its answer.
answers.py      Answers many prompts in batches.
input_rows.py   The rows that `generate` reads.
output_file.py  The file that `generate` writes, and the journal from which it resumes. writers.py has the formats.
"""
