# The demo's task, trained with PPO. A learned critic provides the baseline, where GRPO uses the group's mean reward.
# The critic has its own LoRA adapter, and shares the frozen base weights with the policy.
#
#   trimtab train examples/ppo.yaml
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
