import json
import re
from pathlib import Path

from playwright.sync_api import expect

from tests.browser_support import IN_BROWSER, choose, confirm, expect_text, go, press, type_in
from tests.runs_support import LETTERS, lines, summary, write_rows
from tests.studio_support import MARKUP, make_run, write_lines

pytestmark = IN_BROWSER

RECIPE = """\
# Write letters.
model: {model}  # tiny
data: {{train: rows.jsonl, eval: 0.2}}
reward: {{use: "score.py:slowly", isolate: false}}
algorithm: {{rows_per_step: 2, group_size: 4}}
sampling: {{max_new_tokens: 8}}
optimizer: {{lr: 0.01}}
resources: {{device: cpu, memory_limit: 10MiB}}
"""
SLOWLY = "import time\ndef slowly(completion):\n    time.sleep(0.05)\n    return letters(completion)\n"


def test_edit_plan_start_watch_stop_resume_export_and_chat(visit, tiny, no_run_left):
    write_rows("rows.jsonl", [{"prompt": f"Row {n}"} for n in range(10)])
    Path("score.py").write_text(LETTERS + SLOWLY)
    Path("mine.yaml").write_text(RECIPE.format(model=tiny()))
    page, studio = visit("mine.yaml")
    expect_text(page, ".empty", "No runs yet")

    go(page, "Recipe")
    expect_text(page, ".plan", "It does not fit")
    page.locator(".suggestion", has_text="resources.memory_limit").get_by_role("button").click()
    expect_text(page, ".plan", "It fits")
    press(page, "Preview data")
    expect_text(page, ".dialog", "8 rows to train on, 2 held out")
    expect_text(page, ".stretches", "Row ")
    confirm(page, "Close")
    press(page, "Presets")
    page.get_by_text("Quick").click()
    expect_text(page, ".preset-outcome", "Quick, sized for this machine")
    expect_text(page, ".cm-content", "limit: 32")
    for key, value in {"sampling.max_new_tokens": "8", "run.steps": "5000"}.items():
        type_in(page, key, value)
        expect_text(page, ".cm-content", f"{key.split('.')[1]}: {value}")
    page.get_by_text("resources", exact=True).first.click()
    type_in(page, "resources.memory_limit", "")
    expect_text(page, ".cm-content", "resources: {device: cpu}")

    press(page, "Start")
    type_in(page, "Name", "first")
    expect_text(page, ".dialog", "runs/first")
    confirm(page, "Start")
    expect_text(page, ".pill", "running")
    expect_text(page, ".figure", "mean of the last")
    assert "torch" not in " ".join(mapping.path for mapping in studio.memory_maps())

    studio.terminate()
    studio.wait()
    page, _ = visit("mine.yaml")
    expect_text(page, ".run", "running")
    page.get_by_role("link", name="first").click()
    expect_text(page, ".chart", "Held-out reward")
    press(page, "Stop")
    expect_text(page, ".pill", "interrupted")
    done = summary("runs/first")["steps"]
    assert done > 0

    press(page, "Resume")
    type_in(page, "Total steps", str(done + 2))
    confirm(page, "Continue")
    expect_text(page, ".pill", "finished")
    expect_text(page, ".figure", f"{done + 2} / {done + 2}")
    expect_text(page, ".phases", "measured")
    assert [line["step"] for line in lines("metrics", "runs/first")] == list(range(1, done + 3))

    go(page, "Samples")
    expect_text(page, ".card-title", f"Step {done + 2}, group 2")
    go(page, "Export")
    choose(page, "Format", "Adapter")
    page.locator(".weights-export").get_by_role("button", name="Export").click()
    expect_text(page, ".weights-export", f"Exported step {done + 2}")
    assert Path("exports/first-adapter/adapter_model.safetensors").is_file()
    choose(page, "Format", "GGUF, for llama.cpp")
    choose(page, "Precision", "q8_0")
    page.locator(".weights-export").get_by_role("button", name="Export").click()
    expect_text(page, ".weights-export", "a GGUF file in q8_0")

    page.goto("/run?run=first")
    page.wait_for_function("window.did_handshake")
    press(page, "Copy recipe")
    press(page, "Review")
    expect_text(page, ".dialog", "score.py:slowly")
    confirm(page, "Trust it")
    expect_text(page, ".plan", "It fits")
    go(page, "Export")
    choose(page, "Trainer", "TRL")
    page.locator(".job-export").get_by_role("button", name="Export").click()
    expect_text(page, ".job-export .notice", "")
    assert Path("exports/first-trl/launch.sh").is_file(), page.locator(".job-export").inner_text()

    go(page, "Chat")
    type_in(page, "Message", "Row 1")
    page.keyboard.press("Enter")
    expect(page.locator(".answer")).to_have_count(2)
    expect(page.locator(".pending")).to_have_count(0)
    expect(page.locator(".thread .notice")).to_have_count(0)
    assert all(page.locator(".answer .lines").all_text_contents())


def test_others_runs_show_as_text_and_damage_stays_with_its_run(visit):
    make_run("runs/good", recipe="optimizer: {lr: 0.1}\nreward: score.py:f\n", warnings=[MARKUP])
    half = make_run("runs/half <b>&#", recipe="optimizer: {lr: 0.2}\nreward: score.py:f\n")
    write_lines(half / "metrics.jsonl", [{"step": 1, "reward": 1, MARKUP: 2}], '{"step": 2, "rew')
    (half / "plan.json").write_text(json.dumps({"phases": {"learn": {}}}))
    make_run("runs/newer", format=99)
    (make_run("runs/broken") / "summary.json").write_text("{")

    page, _ = visit()
    for name, words in {"good": "3 / 3", "newer": "newer trimtab", "broken": "summary.json is damaged"}.items():
        expect(page.locator(".run", has=page.get_by_role("link", name=name))).to_contain_text(words)
    assert "token" not in page.url
    for name in ("good", "half <b>&#"):
        page.get_by_role("checkbox", name=f"Select {name}").click()
    press(page, "Compare")
    expect_text(page, ".table", re.compile(r"Where the recipes differ\s*optimizer.lr\s*0.1\s*0.2$"))
    page.get_by_role("link", name="half").click()
    expect_text(page, ".notice", "half-written line")
    expect_text(page, ".notice", "plan.json is damaged")
    for name in ("run", "samples", "export", "chat"):
        page.goto(f"/{name}?run=newer")
        expect_text(page, ".notice", "newer trimtab")

    page.goto("/run?run=good")
    expect_text(page, ".notice", "<b>bold</b> {{ 6*7 }} `${1}`")
    assert page.evaluate("window.ran") is None


def test_a_start_that_is_refused_says_why(visit, no_run_left):
    Path("mine.yaml").write_text("model: org/small\ndata: {train: absent.jsonl}\nreward: exact\n")
    page, _ = visit("mine.yaml")
    go(page, "Recipe")
    press(page, "Start")
    expect_text(page, ".dialog", "runs/mine")
    confirm(page, "Start")
    expect_text(page, ".pill", "failed")
    expect_text(page, ".notice", "absent.jsonl")
    page.wait_for_function("window.did_handshake")
    press(page, "Remove from the list")
    expect_text(page, ".empty", "No runs yet")
