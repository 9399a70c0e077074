version: 1
model: /tmp/trimtab-stored-runs/qwen3_moe
trust_remote_code: false
data:
  train:
  - path: /tmp/trimtab-stored-runs/rows.jsonl
  eval: 0.25
algorithm:
  name: sft
  rows_per_step: 4
  loss_average: token
tuning:
  method: qlora
  rank: 2
  alpha: 4.0
  dtype: float32
optimizer:
  name: adamw
  lr: 0.003
  schedule: constant
  warmup: 0
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  max_grad_norm: 1.0
eval:
  every: 2
run:
  dir: /tmp/trimtab-stored-runs/runs/qlora
  steps: 4
  seed: 0
  save_every: 2
  keep: 2
  keep_best: false
resources:
  device: cpu
