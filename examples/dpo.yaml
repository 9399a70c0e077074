# Prefer bare JSON to JSON wrapped in talk. The pairs are made from the demo's rows.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: demo:train
  eval: demo:eval
  map: pairs.py:bare_over_wrapped
chat:
  system: You output JSON.
algorithm: {name: dpo, rows_per_step: 8}
run: {steps: 10}
