"""The `data.map` function of dpo.yaml, which turns one of the demo's rows into a preference pair."""

import json


def bare_over_wrapped(row: dict) -> dict:
    answer = row["answer"] if isinstance(row["answer"], str) else json.dumps(row["answer"])
    return {"prompt": row["prompt"], "chosen": answer, "rejected": f"Here is the JSON:\n\n```json\n{answer}\n```"}
