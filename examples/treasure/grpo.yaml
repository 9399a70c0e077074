# A small model learns to play a game on an MCP server. The recipe has no `reward`, because the rows are tasks in
# hud's format: each names the server, a tool that sets up the game, and a tool that scores it.
#
#   pip install mcp
#   python examples/treasure/server.py &
#   trimtab train examples/treasure/grpo.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: tasks.jsonl, eval: 0.3}
env: {tool_choice: required, max_turns: 3, max_tokens: 512}
algorithm: {rows_per_step: 2, group_size: 8}
sampling: {max_new_tokens: 16, stop: </tool_call>}
optimizer: {lr: 3e-4}
eval: {samples: 4}
run: {steps: 8}
