"""Turns a row of the demo into a pair for DPO."""

import json


def bare_over_wrapped(row: dict) -> dict:
    answer = row["answer"] if isinstance(row["answer"], str) else json.dumps(row["answer"])
    return {"prompt": row["prompt"], "chosen": answer, "rejected": f"Here is the JSON:\n\n```json\n{answer}\n```"}
