# Teach a small model to turn "In Lima we met Ana, who is 34." into {"name": "Ana", "age": 34}.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: demo:train
  eval: demo:eval
chat:
  system: You output JSON.
reward: json
algorithm: {rows_per_step: 2, group_size: 8}
sampling: {max_new_tokens: 24}
optimizer: {lr: 3e-4}
run: {steps: 15, save_every: 5}
