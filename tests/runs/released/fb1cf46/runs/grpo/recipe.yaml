version: 1
model: /tmp/trimtab-stored-runs/base
trust_remote_code: false
data:
  train:
  - path: /tmp/trimtab-stored-runs/rows.jsonl
  eval: 0.25
algorithm:
  name: grpo
  rows_per_step: 2
  group_size: 4
  updates_per_step: 1
  passes: 1
  clip_low: 0.2
  clip_high: 0.2
  advantage: standardized
  ratio: token
  importance_cap: 2.0
  loss_average: token
  kl_coef: 0.05
  kl_estimator: k3
  entropy_coef: 0.0
  mask_truncated: false
  staleness: 1
reward:
- use: /tmp/trimtab-stored-runs/score.py:letters
  weight: 1.0
  isolate: true
  on_error: skip
sampling:
  max_new_tokens: 6
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  min_p: 0.0
  engine: builtin
tuning:
  method: lora
  rank: 2
  alpha: 4.0
  dtype: float32
optimizer:
  name: adamw
  lr: 0.003
  schedule: cosine
  warmup: 0
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  max_grad_norm: 1.0
eval:
  every: 2
  samples: 1
run:
  dir: /tmp/trimtab-stored-runs/runs/grpo
  steps: 4
  seed: 0
  save_every: 2
  keep: 2
  keep_best: false
resources:
  device: cpu
