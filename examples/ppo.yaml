# The demo's task, with a critic in place of a group's baseline. The critic shares the policy's frozen weights.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: demo:train
  eval: demo:eval
chat:
  system: You output JSON.
reward: json
algorithm: {name: ppo, rows_per_step: 4, group_size: 4}
sampling: {max_new_tokens: 24}
optimizer: {lr: 3e-4}
run: {steps: 12}
