# Grade-school word problems (GSM8K, Cobbe et al., 2021), rewarded for the right final number.
#
#   pip install datasets
#   trimtab train examples/gsm8k.yaml
#
# To use files of your own, with `question` and `answer` columns:
#
#   trimtab train examples/gsm8k.yaml data.train=train.jsonl data.eval=test.jsonl
#
# This model is small enough for a laptop, but it solves too few of these problems to learn much, and the run warns
# about that. On a GPU, try model=Qwen/Qwen2.5-1.5B-Instruct algorithm.rows_per_step=16 run.steps=200.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {path: openai/gsm8k, subset: main, split: train}
  eval: {path: openai/gsm8k, subset: main, split: test}
reward: math
algorithm: {rows_per_step: 2, group_size: 8}
sampling: {max_new_tokens: 192}
eval: {limit: 128}
run: {steps: 12}
