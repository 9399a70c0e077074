import re
from pathlib import Path

from playwright.sync_api import expect

from tests.browser_support import IN_BROWSER, choose, confirm, expect_text, field, go, press, type_in

pytestmark = IN_BROWSER


def test_form_and_yaml_follow_each_other_and_keep_comments(visit):
    text = "# Mine.\nmodel: ./absent  # soon\ndata: {train: rows.jsonl}\nreward: exact\n"
    page, _ = visit()
    go(page, "Recipe")
    press(page, "Open")
    with page.expect_file_chooser() as chooser:
        page.get_by_text("A file…").click()
    chooser.value.set_files({"name": "mine.yaml", "mimeType": "text/yaml", "buffer": text.encode()})
    expect(page.get_by_label("model", exact=True)).to_have_value("./absent")
    expect(field(page, "data.train")).to_contain_text("rows.jsonl does not exist")

    type_in(page, "optimizer.lr", "-1")
    expect(field(page, "optimizer.lr")).to_contain_text("must be greater than 0")
    expect(page.get_by_role("button", name="Start")).to_be_disabled()
    type_in(page, "optimizer.lr", "")
    expect(page.locator(".cm-content")).not_to_contain_text("optimizer")

    type_in(page, "Find a key", "gamma")
    expect(field(page, "model")).to_be_hidden()
    expect(field(page, "algorithm.critic.gamma")).to_be_hidden()
    page.locator(".cm-content").click()
    page.keyboard.press("Control+End")
    page.keyboard.insert_text("algorithm: {name: ppo, critic: {gamma: 0.5}}\n")
    expect(page.get_by_label("algorithm.critic.gamma")).to_have_value("0.5")
    expect(field(page, "algorithm.critic.gamma")).to_be_visible()
    type_in(page, "Find a key", "")
    choose(page, "algorithm.name", "dapo")
    press(page, "Remove algorithm.critic")
    page.locator(".fold-head", has_text=re.compile("^reward")).click()
    press(page, "Add to reward")
    type_in(page, "reward.2.use", "math")
    expect_text(page, ".cm-content", "use: math")

    press(page, "Save")
    expect_text(page, ".dialog", "File name")
    confirm(page, "Save")
    expect_text(page, ".heading .pill", re.compile("^saved"))
    rewards = "reward:\n  - exact\n  - {use: math}\nalgorithm: {name: dapo}"
    assert Path("mine.yaml").read_text() == text.replace("reward: exact", rewards)

    page.get_by_label("Machine", exact=True).fill("3xh100")
    page.keyboard.press("Enter")
    type_in(page, "Find a key", "sharding")
    expect(field(page, "resources.sharding")).to_be_visible()
    go(page, "Export")
    page.get_by_role("switch", name="export.megatron").click()
    type_in(page, "export.megatron.context_parallel_size", "0")
    expect(field(page, "export.megatron.context_parallel_size")).to_contain_text("greater than or equal to 1")
    go(page, "Machine")
    expect_text(page, ".figure", "Memory in use")
    expect_text(page, ".facts", "torch")
