import re

from PIL import Image
from playwright.sync_api import expect

from tests.browser_support import IN_BROWSER, choose, confirm, expect_text, press, type_in
from tests.studio_support import MARKUP, make_run, sample, tool_episode, write_evaluations, write_lines
from trimtab.rewards.code_listing import format_listing

pytestmark = IN_BROWSER


def test_samples_are_filtered_and_show_as_text(visit):
    good = make_run("runs/good")
    (good / "images").mkdir()
    for path in (good / "images/a.png", "outside.png"):
        Image.new("RGB", (30, 20)).save(path)
    call = {"type": "function", "function": {"name": "look", "arguments": {"at": "<i>"}}}
    messages = [
        {"role": "user", "content": [{"type": "image", "path": "images/a.png"}, {"type": "text", "text": MARKUP}]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "look", "content": "a cat"},
    ]
    odd = sample(4, completion=MARKUP, messages=messages, finish_reason="length", rewards={MARKUP: 1, "b": None})
    calls = [
        {"message": 1, "prompt_tokens": 9, "tokens": 2},
        {"message": 2, "prompt_tokens": 14, "tokens": 3, "parent": 0},
    ]
    write_lines(good / "samples.jsonl", [sample(1), sample(2, member=1), odd | {"calls": calls}])

    page, _ = visit()
    page.goto("/samples?run=good")
    expect(page.locator(".sample")).to_have_count(3)
    type_in(page, "Reward from", "0.5")
    expect(page.locator(".completion")).to_have_text(["2/0/1"])
    type_in(page, "Reward from", "")
    choose(page, "Finish reason", "length")
    expect(page.locator(".completion")).to_have_text([MARKUP.replace("\x1b", "\\x1b").replace("\ud800", "\\ud800")])
    page.locator(".sample").click()
    expect_text(page, ".call", 'look(at="<i>")')
    expect_text(page, ".message.tool", "a cat")
    expect_text(page, ".dialog", "Call 2 continues call 1: 14 prompt and 3 completion tokens")
    expect(page.locator(".dialog img")).to_have_js_property("naturalWidth", 30)
    outside = "fetch(path_prefix + '/image?run=good&path=../../outside.png').then((answer) => answer.status)"
    assert page.evaluate(outside) == 404
    assert page.evaluate("window.ran") is None


def test_a_search_marks_its_match_and_long_episodes_show_in_full(visit):
    folder = make_run("runs/tools", recipe="data: {train: [{path: a, name: files}, {path: b, name: code}]}\n")
    turns = [{"role": ("user", "assistant")[n % 2], "content": f"turn {n}"} for n in range(422)]
    turns[0]["content"] = long_text = "a" * 12_000 + "<middle>" + "z" * 12_000
    listing = format_listing([("assert f(1) == 2", None), ("assert f(2) == 3", "NameError: <g>")])
    lines = [
        tool_episode(1, {"path": "answers.txt"}, source="files", reward=0.9996),
        tool_episode(1, {"path": "notes.txt"}, source="files", reward=1008),
        tool_episode(2, {"path": "notes.txt"}, source="files"),
        sample(3, source="code", rewards={"code": 0, "code/passed": 0.5, "code/tests": listing}),
        sample(4, prompt="", messages=turns),
    ]
    write_lines(folder / "samples.jsonl", lines)
    page, _ = visit()
    page.goto("/samples?run=tools")
    expect_text(page, ".muted", "only the first 4 groups of each step")
    expect(page.locator(".sample")).to_have_count(5)

    page.locator(".sample").first.click()
    expect_text(page, ".dialog .cut", "20,008 more characters")
    confirm(page, "Show all 24,008 characters")
    expect(page.locator(".dialog .message .lines").first).to_have_text(long_text)
    confirm(page, "Show 322 more messages")
    expect(page.locator(".dialog .message")).to_have_count(422)
    confirm(page, "Close")

    type_in(page, "Contains", "ANSWERS.txt")
    expect(page.locator(".sample .reward")).to_have_text(["reward 0.9996", "reward 1,008"])
    expect(page.locator(".sample:not(.faint) .match mark")).to_have_text(["answers.txt"])
    expect_text(page, ".prompt", "Find the number.")
    type_in(page, "Reward to", "1,000")
    expect(page).to_have_url(re.compile(r"/samples\?run=tools&max_reward=1%2C000&text=ANSWERS.txt$"))
    page.reload()
    expect(page.locator(".sample")).to_have_count(2)
    page.locator(".sample").first.click()
    expect(page.locator(".dialog .call mark")).to_have_text("answers.txt")
    confirm(page, "Close")

    type_in(page, "Contains", "")
    choose(page, "Source", "code")
    expect(page.locator(".card-head .pill")).to_have_text(["source code"])
    page.locator(".sample", has_text="1 of 2 tests passed").click()
    expect_text(page, ".test-results", re.compile(r"passed\s*assert f\(1\) == 2\s*failed.*NameError: <g>"))


def test_before_and_after_shows_the_rows_that_were_mended_or_broken(visit):
    values = {0: [0, 1, 1, *[0] * 11], 2: [0] * 14, 3: [1, 0, 1, *[1] * 11]}
    write_evaluations(make_run("runs/a", recipe="algorithm: {name: sft}"), values, ["easy"] * 3 + ["hard"] * 11)
    make_run("runs/none")
    page, _ = visit()
    page.goto("/samples?run=a")
    expect_text(page, ".empty", "sft learns from its rows")
    expect(page.locator(".filters")).to_have_count(0)
    page.get_by_role("link", name="Read the held-out answers").click()
    expect_text(page, ".figure", re.compile(r"Held-out reward, step 0\s*0.143"))
    expect_text(page, ".figure", re.compile(r"Mended\s*12\s*of 14 rows"))
    press(page, "Next")
    expect(page.locator(".held-out-row")).to_have_count(3)

    choose(page, "Show", "Broken (1)")
    expect(page.locator(".completion")).to_have_text(["step 0, row 1", "step 3, row 1"])
    expect_text(page, ".held-out-row", re.compile("source easy.*Broken.*Question 1.*Answer 1.*reward 1.*reward 0"))
    choose(page, "Before", "step 2")
    choose(page, "Source", "easy")
    choose(page, "Show", "Mended (2)")
    expect(page).to_have_url(re.compile("before=2&after=3&show=mended&source=easy"))
    page.reload()
    expect(page.locator(".completion")).to_have_text([f"step {n}, row {row}" for row in (0, 2) for n in (2, 3)])

    page.goto("/before-after?run=a&before=7")
    expect_text(page, ".notice.warning", "Before cannot be 7")
    page.goto("/before-after?run=none")
    expect_text(page, ".empty", "No held-out answers")
