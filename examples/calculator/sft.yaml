# Run this before grpo.yaml. A few transcripts teach the model the format of a tool call.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: transcripts.jsonl}
algorithm: {name: sft, rows_per_step: 3}
optimizer: {lr: 5e-4}
run: {epochs: 1}
