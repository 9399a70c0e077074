eval: {every: 2}
run: {steps: 4, save_every: 2}
data: {train: rows.jsonl, eval: 0.25}
algorithm: {name: sft, rows_per_step: 4}
optimizer: {lr: 0.003}
resources: {device: cpu}
model: qwen3_next
tuning: {rank: 2}
