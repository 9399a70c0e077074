import pytest

from benchmarks import generate
from tests.runs_support import write_rows


@pytest.mark.slow
def test_both_sides_generate_the_same_tokens(tiny, capsys):
    data = write_rows("problems.jsonl", [{"question": "Why?" * n, "answer": "1"} for n in (3, 1, 2)])
    generate.main(["speed", "--data", data, "--model", str(tiny()), "--rows", "5", "--new-tokens", "6"])
    ours, *peers = (line.split("|") for line in capsys.readouterr().out.splitlines() if line.startswith("| 5 "))
    assert [(peer[3], peer[7].strip()) for peer in peers] == [(ours[3], "5")] * 2
