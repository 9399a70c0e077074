"""A reward whose source is unchanged can still be another reward, through what it reads as it loads."""

import subprocess
import sys
from pathlib import Path

REWARD = """
import json, os
WEIGHTS = json.load(open("weights.json"))
API_KEY = os.environ.get("JUDGE_API_KEY")
def score(completion):
    return WEIGHTS["length"] * len(completion) + float(os.getenv("BONUS", 0))
"""
PRINT_IT = """
from trimtab.recipe.fingerprints import code_fingerprint
from trimtab.recipe.user_code import load_function
load_function("reward.py:score", "reward")
print(code_fingerprint("reward.py:score", "reward"))
"""


def fingerprint_in_a_new_process():
    return subprocess.run([sys.executable, "-c", PRINT_IT], capture_output=True, check=True).stdout


def test_variables_and_loaded_constants_count_and_a_new_key_does_not(monkeypatch):
    Path("reward.py").write_text(REWARD)
    Path("weights.json").write_text('{"length": 1}')
    first = fingerprint_in_a_new_process()
    monkeypatch.setenv("JUDGE_API_KEY", "another")
    assert fingerprint_in_a_new_process() == first
    monkeypatch.setenv("BONUS", "0.5")
    second = fingerprint_in_a_new_process()
    Path("weights.json").write_text('{"length": 2}')
    assert len({first, second, fingerprint_in_a_new_process()}) == 3
