# DPO teaches the model to prefer bare JSON to JSON with an introduction and a code fence.
# pairs.py turns each of the demo's rows into a chosen and a rejected answer.
#
#   trimtab train examples/dpo.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: demo:train
  eval: demo:eval
  map: pairs.py:bare_over_wrapped
chat:
  system: You output JSON.
algorithm: {name: dpo, rows_per_step: 8}
run: {steps: 10}
