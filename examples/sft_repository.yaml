# SFT on the Python files of a code base, as plain text. A tenth of the files is held out for evaluation.
# By default it trains on trimtab's own repository. To use yours:
#
#   trimtab train examples/sft_repository.yaml data.train.path=path/to/your/repository
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {path: .., include: "*.py"}
  eval: 0.1
  max_tokens: 512
algorithm: {name: sft, rows_per_step: 4}
optimizer: {lr: 5e-4, schedule: cosine, warmup: 2}
eval: {limit: 16}
run: {steps: 12}
