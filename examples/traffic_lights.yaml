# A vision-language model learns to name the color that a traffic light shows.
# Every row has the same prompt, so a model that ignores the image scores at most 1/3.
#
#   python examples/traffic_lights.py
#   trimtab train examples/traffic_lights.yaml
model: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  train: runs/traffic_lights_data/train.jsonl
  eval: runs/traffic_lights_data/eval.jsonl
chat:
  max_pixels: 262144  # One tile of 512 × 512. Without this limit, SmolVLM turns each image into 17 tiles.
reward: traffic_lights.py:names_the_lamp
algorithm: {rows_per_step: 4, group_size: 8}
sampling: {max_new_tokens: 3}
optimizer: {lr: 1e-4}
eval: {samples: 4}
run: {steps: 6}
