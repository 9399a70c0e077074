# Teach a small model a code base: here, trimtab's own. Whole files are held out.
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
