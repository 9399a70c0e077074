# The demo's rows by SFT, on a base in 4 bits and with Adam's moments in 8. It needs: pip install bitsandbytes
#
# 4 bits cost a model this small too much for RL to start from: it gets none of the demo's rows right.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: demo:train
  eval: demo:eval
chat:
  system: You output JSON.
algorithm: {name: sft, rows_per_step: 8}
tuning: {method: qlora}
optimizer: {name: adamw_8bit, lr: 5e-4}
run: {steps: 12}
