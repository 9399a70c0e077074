import json
import re
import shutil
from pathlib import Path

from playwright.sync_api import expect
from safetensors.torch import load_file, save_file

import trimtab
from tests.browser_support import IN_BROWSER, choose, expect_text, field, go, press, type_in
from tests.runs_support import LETTERS, small_recipe

pytestmark = IN_BROWSER


def export(card):
    card.get_by_role("button", name="Export", exact=True).click()


def test_an_export_warns_of_what_it_loses_and_asks_for_each_consent_apart(visit, recipe, tiny):
    weights_file = shutil.copytree(tiny(), Path("base").absolute()) / "model.safetensors"
    in_bfloat16 = {name: tensor.bfloat16().float().clone() for name, tensor in load_file(weights_file).items()}
    save_file(in_bfloat16, weights_file, {"format": "pt"})  # Rounding then takes a small update back.
    trimtab.train(recipe(model=str(weights_file.parent), run={"dir": "runs/small", "steps": 1}, optimizer={"lr": 1e-6}))
    Path("score.py").write_text(f"print('Loading my reward')\n{LETTERS}")
    mine = recipe(tuning={"method": "lora"}, run={"dir": None})
    Path("mine.yaml").write_text(json.dumps(mine))
    page, _ = visit("mine.yaml")
    go(page, "Export")
    weights, job = page.locator(".weights-export"), page.locator(".job-export")

    choose(page, "Format", "GGUF, for llama.cpp")
    choose(page, "Precision", "bf16")
    weights.get_by_label("Destination").fill("small.gguf")
    export(weights)
    expect_text(page, ".weights-export", "Exporting")
    go(page, "Samples")
    go(page, "Export")
    expect_text(page, ".notice.warning", "rounded away. Precision f32 keeps all of it")
    expect(page.locator(".notice.good")).to_have_count(0)
    assert Path("small.gguf").read_bytes().startswith(b"GGUF")
    choose(page, "Format", "GGUF, for llama.cpp")
    weights.get_by_label("Destination").fill("small.gguf")
    export(weights)
    expect_text(page, ".notice.error", 'is an earlier export. Tick "Replace an earlier export"')

    choose(page, "Trainer", "slime")
    page.get_by_role("switch", name="export.megatron").click()
    type_in(page, "export.megatron.context_parallel_size", "[")
    expect(field(page, "export.megatron.context_parallel_size").get_by_role("alert")).to_be_visible()
    export(job)
    expect_text(page, ".q-notification", "A field has an error")
    type_in(page, "export.megatron.context_parallel_size", "")
    expect(job.get_by_role("alert")).to_have_count(0)

    job.get_by_role("checkbox", name="Replace an earlier export").click()
    export(job)
    expect(page.locator(".q-notification")).to_have_count(0)
    refusal = re.compile(r"Nothing was exported. slime cannot express.*becomes full.*tick \"Accept changes", re.DOTALL)
    expect(job.locator(".notice.error")).to_contain_text(refusal)
    expect(job).not_to_contain_text(re.compile("Loading my reward|--force"))
    job.get_by_role("checkbox", name="Accept changes").click()
    export(job)
    expect_text(page, ".job-export .notice.warning", "becomes full")
    expect(job.locator(".notice.good")).to_have_count(0)
    assert "mine" in Path("exports/mine-slime/README.md").read_text().splitlines()[0]


def test_a_chat_outlasts_its_page_and_says_what_it_lacks(visit, tiny):
    shutil.copytree(tiny(), "base")
    trimtab.train(small_recipe(Path("base").absolute(), run={"dir": "runs/a", "steps": 1}, tuning={"method": "full"}))
    shutil.rmtree("base")
    with Path("runs/a/recipe.yaml").open("a") as file:
        file.write("env: {tools: [python]}\n")
    page, _ = visit()
    go(page, "Chat")
    expect_text(page, ".notice.warning", "trained with tools")

    type_in(page, "Overrides", "sampling.max_new_tokens=3 sampling.temperature=0")
    type_in(page, "Message", "Row <b>1</b>")
    send = page.get_by_role("button", name="Send")
    place = send.bounding_box()["x"]
    send.dblclick(delay=100)
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    assert send.bounding_box()["x"] == place  # So a slower second click would miss Stop too.
    expect(page.locator(".asked")).to_have_text(["Row <b>1</b>"])
    type_in(page, "Message", "Not sent yet")
    go(page, "Samples")
    go(page, "Chat")
    expect_text(page, ".answer", "Cut off at 3 tokens")
    expect(page.locator(".asked")).to_have_text(["Row <b>1</b>"])
    expect(page.get_by_label("Message")).to_have_value("Not sent yet")
    expect(page.locator(".thread .notice")).to_have_count(0)
    expect_text(page, ".notice.warning", "Only the trained model answers")
    expect(page.locator(".page")).not_to_contain_text("--compare")

    type_in(page, "Overrides", "sampling.temperature=1")
    press(page, "Send")
    press(page, "Stop")
    expect_text(page, ".thread .notice", "Stopped")
    press(page, "Start a new conversation")
    expect(page.locator(".asked")).to_have_count(0)
