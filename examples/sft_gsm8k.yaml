# SFT on the worked solutions of GSM8K's word problems.
#
#   pip install datasets
#   trimtab train examples/sft_gsm8k.yaml
#
# To use files of your own, with `question` and `answer` columns:
#
#   trimtab train examples/sft_gsm8k.yaml data.train=path/to/train.jsonl data.eval=path/to/test.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {path: openai/gsm8k, subset: main}
  eval: {path: openai/gsm8k, subset: main}
algorithm: {name: sft, rows_per_step: 8}
optimizer: {lr: 5e-4, schedule: cosine, warmup: 2}
eval: {limit: 32}
run: {steps: 12}
