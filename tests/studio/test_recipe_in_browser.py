import json
import re
from pathlib import Path

from playwright.sync_api import expect

from tests.browser_support import IN_BROWSER, choose, confirm, expect_text, field, go, press, type_in
from tests.cli.test_commands import status_of
from tests.runs_support import write_rows
from trimtab.recipe.fields import schema_keys, section_of
from trimtab.recipe.schema import Recipe

pytestmark = IN_BROWSER


def test_form_and_yaml_follow_each_other_and_keep_comments(visit):
    text = "# Mine.\nmodel: ./absent  # soon\ndata: {train: rows.jsonl}\nreward: exact\n"
    page, _ = visit()
    press(page, "Open the demo")
    expect_text(page, ".notice", "This is the demo")
    page.wait_for_function("window.did_handshake")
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
    rewards = "reward:\n  - exact\n  - use: math\nalgorithm: {name: dapo}"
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


DELAY = """
const send = WebSocket.prototype.send;
WebSocket.prototype.send = function (data) { setTimeout(() => send.call(this, data), 100); };
"""
EVERY_SECTION = """\
model: a/b
data:
  train: [{path: a.csv, reward: exact}, {path: b.csv, name: b}]
  eval: [{path: c.csv, reward: exact}]
reward: exact
algorithm: {name: ppo, kl_in_reward: {}, resample: {}, critic: {}}
env: {tools: [python], hud: venv, agent: a.py:f}
export: {megatron: {}}
"""


def yaml_on_screen(page):
    return "\n".join(page.locator(".cm-line").all_text_contents())


def save(page, name):
    press(page, "Save")
    type_in(page, "File name", name)
    confirm(page, "Save")
    expect(page.get_by_role("dialog")).to_have_count(0)
    expect_text(page, ".heading", re.compile(f"{name}saved"))


def test_the_file_the_screen_and_the_undo_history_agree(visit):
    Path("a.yaml").write_text("# File A.\nmodel: a/b\ndata: {train: a.csv}\nrun:\n  # Few.\n  steps: 5\n  keep: 3\n")
    page, _ = visit("a.yaml")
    page.add_init_script(DELAY)
    go(page, "Recipe")
    type_in(page, "run.steps", "")
    expect_text(page, ".cm-content", "# steps: 5")
    type_in(page, "run.steps", "12345")
    page.locator(".cm-content").focus()
    page.keyboard.press("Control+End")
    page.keyboard.type("# Typed at once.", delay=10)
    type_in(page, "model", "a/c ")
    save(page, "a.yaml")
    expected = (
        "# File A.\nmodel: a/c\ndata: {train: a.csv}\nrun:\n  # Few.\n  steps: 12345\n  keep: 3\n# Typed at once."
    )
    assert Path("a.yaml").read_text() == yaml_on_screen(page) == expected

    Path("a.yaml").write_text("# File A, from outside.\nmodel: a/b\n")
    expect_text(page, ".cm-content", "from outside")
    type_in(page, "reward", "[exact")
    press(page, "Save")
    expect_text(page, ".q-notification", "not in the recipe yet")
    type_in(page, "reward", "")
    type_in(page, "model", "a/typed")
    expect_text(page, ".cm-content", "a/typed")
    Path("a.yaml").write_text("model: a/third\n")
    expect_text(page, ".notice.warning", "changed on disk")

    press(page, "Open")
    with page.expect_file_chooser() as chooser:
        page.get_by_text("A file…").click()
    chooser.value.set_files({"name": "b.yaml", "mimeType": "text/yaml", "buffer": b"model: b/b\n"})
    confirm(page, "Discard")
    expect_text(page, ".cm-content", "b/b")
    expect(page.get_by_role("dialog")).to_have_count(0)
    page.locator(".cm-content").focus()
    for key in ("#", *["Control+z"] * 4):
        page.keyboard.press(key)
    assert yaml_on_screen(page) == "model: b/b\n"

    light = page.locator(".cm-content").evaluate("e => getComputedStyle(e).color")
    page.emulate_media(color_scheme="dark")
    expect(page.locator(".cm-content")).not_to_have_css("color", light)
    press(page, "Save")
    type_in(page, "File name", "x.json")
    expect_text(page, ".dialog .notice", "no comments")
    with page.expect_download() as download:
        confirm(page, "Download")
    assert download.value.suggested_filename == "x.json"
    assert json.loads(download.value.path().read_text()) == {"model": "b/b"}


def test_each_mistake_stands_by_its_key_and_every_key_has_a_field(visit):
    write_rows("rows.jsonl", [{"prompt": "Hi", "completion": "Hello"}])
    data = "data: {train: rows.jsonl, columns: {prompt: promt}}"
    Path("a.yaml").write_text(
        f"model: a/b\n{data}\nalgorithm: {{name: sft, clip_low: 0.1}}\nrun: {{stesp: 5}}\nbogus:\n"
    )
    page, _ = visit("a.yaml")
    go(page, "Recipe")
    expect(field(page, "data.columns")).to_contain_text('no "promt" column')
    expect(field(page, "algorithm.clip_low")).to_contain_text("sft has no use for it")
    expect(page.locator(".q-expansion-item", has=field(page, "run.seed"))).to_contain_text("Did you mean run.steps?")
    expect(field(page, "algorithm.name")).to_contain_text("default grpo")
    expect(field(page, "reward")).to_contain_text("Built in: exact, contains")
    assert page.locator(".cm-editor").bounding_box()["height"] > 250
    for key in ("data.columns.prompt", "algorithm.clip_low", "run.stesp", "bogus"):
        press(page, f"Remove {key}")
        expect(page.get_by_role("button", name=f"Remove {key}")).to_have_count(0)
    expect(page.get_by_role("button", name="Start")).to_be_enabled()
    assert yaml_on_screen(page) == "model: a/b\ndata: {train: rows.jsonl}\nalgorithm: {name: sft}\n"

    page.locator(".cm-content").fill(EVERY_SECTION)
    type_in(page, "Find a key", ".")  # It opens every section.
    expect(page.get_by_label("export.megatron.param_offload")).to_be_attached()
    expect(page.get_by_label("trust_remote_code", exact=True)).to_be_attached()
    labels = page.locator(".field [aria-label]").evaluate_all("all => all.map(each => each.ariaLabel)")
    keys = {name for name, key in schema_keys(Recipe) if not section_of(key)}
    assert keys - {re.sub(r"\.\d+", "", label) for label in labels} == set()
    expect(page.get_by_label("env.agent.use")).to_have_value("a.py:f")
    type_in(page, "data.train.2.weight", "3")
    expect_text(page, ".cm-content", "{path: b.csv, name: b, weight: 3}")


def test_a_newcomer_uploads_a_spreadsheet_and_gets_the_recipe_of_init(visit, tiny):
    rows = [f"{n};<b>Order {n}</b>;Please help me with order {n};{['Billing', 'Sales'][n % 2]}" for n in range(12)]
    content = "\r\n".join(["Nr;Subject;Body;Team", *rows, "12;Long;" + "word " * 400 + ";Sales"]).encode("utf-8-sig")
    page, _ = visit()
    page.wait_for_function("document.title.startsWith('New recipe') && window.did_handshake")
    with page.expect_file_chooser() as chooser:
        press(page, "Upload")
    chooser.value.set_files({"name": "tickets.csv", "mimeType": "text/csv", "buffer": content})
    expect_text(page, ".first-rows", "<b>Order 0</b>")
    type_in(page, "Model", str(tiny()))
    page.keyboard.press("Enter")
    choose(page, "Add to the prompt", "Subject")
    expect_text(page, ".first-row .stretches", re.compile(r"Billing, Sales.*order 0\s+<b>Order 0</b>", re.DOTALL))
    expect_text(page, ".first-row .learned", "Billing")
    choose(page, "Preset", "Quick")
    choose(page, "Machine", "rtx3070")
    press(page, "Review the recipe")
    expect_text(page, ".dialog .notice.warning", "1 row will be dropped")
    confirm(page, "Create")
    expect_text(page, ".heading", "recipe.yamlsaved")
    expect_text(page, ".plan .notice.warning", "1 row will be dropped")

    options = f"--model {tiny()} --data tickets.csv --prompt Body --prompt Subject --preset quick --machine rtx3070"
    assert status_of("init", "init.yaml", "--yes", *options.split()) == 0
    assert Path("recipe.yaml").read_text() == Path("init.yaml").read_text()
    press(page, "Preview data")
    page.get_by_role("dialog").get_by_role("button", name="2").click()
    expect(page.locator(".q-pagination .bg-primary")).to_have_text(["2"])


def test_a_double_click_opens_one_dialog_and_leaves_it_open(visit):
    page, _ = visit("demo")
    go(page, "Recipe")
    opener = page.get_by_role("button", name="Save", exact=True).element_handle()
    opener.click()
    page.get_by_role("dialog").evaluate("dialog => dialog.dataset.first = 1")
    opener.evaluate("button => button.click()")
    expect(page.locator("[data-first]")).to_have_count(0)
    expect(page.get_by_role("dialog")).to_have_count(1)
    type_in(page, "File name", "once")
    page.locator(".q-dialog__backdrop").dispatch_event("click", {"detail": 2})  # A slower second click lands here.
    confirm(page, "Save")
    expect_text(page, ".heading", "once.yaml")
    expect(page.get_by_role("dialog")).to_have_count(0)

    press(page, "Save")
    page.locator(".q-dialog__backdrop").click(position={"x": 5, "y": 5})
    expect(page.get_by_role("dialog")).to_have_count(0)
