# SFT on the demo's rows in little memory: the base model is quantized to 4 bits (QLoRA), and Adam's state to 8 bits.
#
#   pip install bitsandbytes
#   trimtab train examples/qlora.yaml
#
# This example uses SFT because a model this small gets none of the demo's rows right once it is quantized.
# RL would have no success to reinforce.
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
