# A small model learns to solve word problems by calling a calculator. The tool is a plain Python function.
#
#   python examples/calculator/make_rows.py
#   trimtab train examples/calculator/sft.yaml
#   trimtab train examples/calculator/grpo.yaml
model: runs/sft/model
data: {train: train.jsonl, eval: test.jsonl}
env:
  tools: [calculator.py:calculate]
  max_turns: 2
  max_tokens: 384
reward: calculator.py:correct
algorithm: {rows_per_step: 4, group_size: 4}
sampling: {max_new_tokens: 48}
optimizer: {lr: 2e-4}
run: {steps: 8}
