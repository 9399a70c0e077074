# The demo's task on a base in 4 bits, with Adam's moments in 8. It needs: pip install bitsandbytes
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: demo:train
  eval: demo:eval
chat:
  system: You output JSON.
reward: json
algorithm: {rows_per_step: 2, group_size: 8}
sampling: {max_new_tokens: 24}
tuning: {method: qlora}
optimizer: {name: adamw_8bit, lr: 3e-4}
run: {steps: 15}
