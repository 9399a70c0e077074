model: base
eval: {every: 2}
run: {steps: 4, save_every: 2}
data: {train: pairs.jsonl, eval: 0.25}
algorithm: {name: dpo, rows_per_step: 4}
tuning: {method: full}
optimizer: {lr: 0.003}
resources: {device: cpu, workers: 2, sharding: true}
