"""Reading a run folder that is being written, or is damaged."""

import json
import os
from pathlib import Path

import pytest

from tests.studio_support import make_run, sample, write_lines
from trimtab.runs.lock import lock_folder
from trimtab.studio.run_reader import sample_search, tail
from trimtab.studio.run_reader.overview import read_overview
from trimtab.studio.run_reader.sample_search import SampleFilter, search_samples
from trimtab.studio.run_reader.tail import EvalsTail, MetricsTail

FILE = Path("lines.jsonl")


def read_tail(kind=MetricsTail):
    (reader := kind(FILE)).refresh()
    return reader


def test_a_half_written_line_is_taken_once_it_is_whole():
    write_lines(FILE, [{"step": 1, "loss": 3}], '{"step": 2, "lo')
    metrics = read_tail()
    assert (metrics.latest("loss", 9), metrics.has_half_line, metrics.damaged_lines) == ([3], True, 0)
    with FILE.open("a") as file:
        file.write('ss": 2}\n\0\0\n[1]\n{"step": 3, "loss": null}\n{"step": 4, "loss": "x"}\n')
    metrics.refresh()
    assert (metrics.latest("loss", 9), metrics.has_half_line, metrics.damaged_lines) == ([3, 2], False, 2)


def test_steps_that_a_resumed_run_wrote_anew_replace_the_old():
    write_lines(FILE, [{"step": 1, "loss": 1}, {"step": 2, "loss": 2}])
    metrics = read_tail()
    write_lines(FILE, [{"step": 1, "loss": 1}, {"step": 2, "loss": 7}, {"step": 3, "loss": 8}])
    metrics.refresh()
    assert metrics.latest("loss", 9) == [1, 7, 8]


@pytest.mark.parametrize(
    "odd",
    [
        b'{"step": 50, "loss": null, "kl": NaN}',
        b'{"step": 50, "loss": -Infinity, "kl": 1e999}',
        b'{"step": 50, "loss": "x", "kl": [[1]]}',
        b'{"step": 50, "new": 4}',
        b'{"step": 50, "\\ud800": 4}',
        b'{"step": 50, "\xff": 4}',
        b'{"step": 50, "loss": 1, "loss": 2}',
        b'{"step": 50.0, "loss": 1}',
        b'{"step": 50, "lo',
        b'{"step": 50} {"step": 51}',
        b'{"step": 50} null',
        b'{"loss": 1}',
        b"null",
        b"",
    ],
)
def test_lines_read_in_blocks_give_what_they_give_one_by_one(odd, monkeypatch):
    lines = [json.dumps({"step": n, "loss": n / 7, "kl": n if n > 80 else None}).encode() for n in range(1, 200)]
    FILE.write_bytes(b"\n".join([*lines[:49], odd, *lines[50:], b""]))
    plain = read_tail()
    parsed, parse = [], tail.parse_line
    monkeypatch.setattr(tail, "parse_line", lambda line: parsed.append(line) or parse(line))
    monkeypatch.setattr(tail, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(tail, "_MIN_LINES_FOR_ARROW", 2)
    fast = read_tail()
    assert (sorted(fast.names()), fast.damaged_lines) == (sorted(plain.names()), plain.damaged_lines)
    assert all(fast.curve(name, 999) == plain.curve(name, 999) for name in plain.names())
    assert len(parsed) < 60 or b"ud800" in odd  # Arrow cannot spell that name.


def test_a_thinned_curve_keeps_a_spike():
    write_lines(FILE, [{"step": n, "loss": 101 if n == 437 else 1} for n in range(1, 1001)])
    curve = read_tail().curve("loss", 10)
    assert curve.steps == list(range(100, 1001, 100))
    assert (curve.means[4], curve.lows[4], curve.highs[4]) == (pytest.approx(2), 1, 101)


def test_only_scores_that_can_be_compared_are_shown():
    lines = [(0, "old", [0, 1]), (5, "new", [0.25, 0.75]), (0, "new", None)]
    write_lines(FILE, [{"step": step, "score": 0.5, "interval": ends, "settings": key} for step, key, ends in lines])
    assert [(x["step"], x["low"], x["high"]) for x in read_tail(EvalsTail).lines()] == [(0, 0.5, 0.5), (5, 0.25, 0.75)]


@pytest.mark.parametrize(
    ("conditions", "is_expected"),
    [
        (SampleFilter(), lambda step, group: True),
        (SampleFilter(first_step=7, last_step=12), lambda step, group: 7 <= step <= 12),
        (SampleFilter(last_step=0), lambda step, group: False),
        (SampleFilter(min_reward=2, max_reward=2), lambda step, group: step % 3 == 2),
        (SampleFilter(rewards_differ=True), lambda step, group: step % 3 > 0),
        (SampleFilter(finish_reason="length"), lambda step, group: step == 4),
        (SampleFilter(text="13/1/"), lambda step, group: (step, group) == (13, 1)),
    ],
)
def test_pages_of_a_search_hold_each_matching_group_once_and_whole(conditions, is_expected, monkeypatch):
    monkeypatch.setattr(sample_search, "_BLOCK_BYTES", 100)
    monkeypatch.setattr(sample_search, "_MAX_BYTES_PER_CALL", 1500)
    groups = [(step, group) for step in range(1, 21) for group in (0, 1)]
    lines = [
        sample(s, g, m, reward=m * (s % 3), finish_reason="length" if (s, m) == (4, 1) else "stop")
        for s, g in groups
        for m in (0, 1)
    ]
    write_lines(FILE, [*lines[:31], "damaged", *lines[31:]], '{"step": 21')
    found, offset = [], None
    while offset != 0:
        page = search_samples(FILE, conditions, 3, offset)
        found, offset = found + page.groups, page.next_offset
    assert [[line.completion for line in group] for group in found] == [
        [f"{s}/{g}/0", f"{s}/{g}/1"] for s, g in reversed(groups) if is_expected(s, g)
    ]


def test_a_run_is_running_only_while_a_process_holds_its_folder():
    folder = make_run("run", status="running")
    summary = folder / "summary.json"
    with lock_folder(folder):
        note = (folder / ".owner").read_text()
        os.utime(summary, (1, 1))
        assert read_overview(folder).state == "starting"
        summary.touch()
        assert (read_overview(folder).state, read_overview(folder).holder.process.pid) == ("running", os.getpid())
        summary.write_text(summary.read_text().replace("running", "interrupted"))
        assert read_overview(folder).state == "exiting"
        summary.write_text(summary.read_text().replace("interrupted", "running"))
    (folder / ".owner").write_text(note)  # As after a kill, when the number has passed to another program.
    assert (read_overview(folder).state, read_overview(folder).holder) == ("killed", None)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"format": 1, "sta', "damaged"),
        ("[]", "damaged"),
        (json.dumps({"format": 1, "steps": "many"}), "damaged at steps"),
        (json.dumps({"format": 1, "steps": 10**400}), "damaged at steps"),
        (json.dumps({"format": 99, "steps": {}}), "newer trimtab"),
    ],
)
def test_a_summary_that_cannot_be_used_becomes_a_message(content, words):
    (make_run("run") / "summary.json").write_text(content)
    result = read_overview(Path("run"))
    assert result.state == "unreadable"
    assert words in result.problem
