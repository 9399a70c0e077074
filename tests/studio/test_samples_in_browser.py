from PIL import Image
from playwright.sync_api import expect

from tests.browser_support import IN_BROWSER, choose, expect_text, type_in
from tests.studio_support import MARKUP, make_run, sample, write_lines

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
    expect_text(page, ".call", 'look({"at": "<i>"})')
    expect_text(page, ".message.tool", "a cat")
    expect_text(page, ".dialog", "Call 2 continues call 1: 14 prompt and 3 completion tokens")
    expect(page.locator(".dialog img")).to_have_js_property("naturalWidth", 30)
    outside = "fetch(path_prefix + '/image?run=good&path=../../outside.png').then((answer) => answer.status)"
    assert page.evaluate(outside) == 404
    assert page.evaluate("window.ran") is None
