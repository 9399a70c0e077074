model: base
eval: {every: 2}
run: {steps: 4, save_every: 2}
data: {train: rows.jsonl, eval: 0.25}
reward: score.py:letters
sampling: {max_new_tokens: 6}
tuning: {rank: 2}
optimizer: {lr: 0.003, schedule: cosine}
resources: {device: cpu}
algorithm: {name: ppo, rows_per_step: 2, group_size: 4}
