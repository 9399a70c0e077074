"""The list of runs, a run's page, Compare and a sweep's table, in a real browser."""

import json
import re
import shutil
from pathlib import Path

from playwright.sync_api import expect

from tests.browser_support import IN_BROWSER, confirm, expect_text, go, press, type_in
from tests.runs_support import summary
from tests.scored_runs_support import held_out, make_sweep, scored_run
from tests.studio_support import MARKUP, make_run, sample, write_lines

pytestmark = IN_BROWSER

RELEASE = Path(__file__).parents[1] / "runs/released/fb1cf46"
LONG = "qwen3-8b-instruct-on-the-support-tickets-of-last-year-with-a-learning-rate-of-"


def row(page, name):
    return page.locator(".run", has=page.get_by_role("link", name=name, exact=True))


def open_page(page, address):
    page.goto(address)
    page.wait_for_function("window.did_handshake")


def test_scores_sources_warnings_and_a_sweep_are_where_a_user_looks(visit):
    before = held_out(0.715, sources={"math": 0, "code": 0})
    after = held_out(0.308, 0.06, sources={"math": -0.2, "code": 0.2})
    folder = scored_run("runs/job", {0: before, 2: after}, status="running", steps=3, warnings=["Entropy fell."])
    (folder / ".owner").write_text("process 7 on old-container")
    by_source = {"source/math/loss": 0.25, "source/code/loss": 0.5}
    write_lines(folder / "metrics.jsonl", [{"step": n, "loss": 10.7901 + n / 1e4} | by_source for n in (1, 2, 3)])
    write_lines(folder / "eval_samples.jsonl", [sample(0), sample(2)])
    plan = json.loads((RELEASE / "runs/grpo/plan.json").read_bytes()) | {"fast_path": True}
    plan["turned_off"] = [{"path": "cpu_kernels", "reason": "they differ by 1.9", "model": "policy"}]
    (folder / "plan.json").write_text(json.dumps(plan))
    make_run("runs/job/lr-0.01")
    make_run(f"runs/{LONG}1")
    make_sweep("runs/rates", {"0.1": [0.3, 0.31], "0.2": [0.8, 0.81], "9": [MARKUP[:-1]]})

    page, _ = visit()
    expect(row(page, "job")).to_contain_text(re.compile(r"killed.*0.715 → 0.308.*loss at step 2 \(lower is", re.S))
    assert page.get_by_role("link", name=LONG).evaluate("link => link.scrollWidth <= link.clientWidth")
    page.get_by_role("link", name="job/lr-0.01").click()
    expect_text(page, ".figure", "3 / 3")

    open_page(page, "/run?run=job")
    expect_text(page, ".notice.warning", "It has no checkpoint, so Resume starts it over.")
    expect_text(page, ".notice.warning", "At step 3: Entropy fell.")
    expect_text(page, ".notice.warning", "The self-check turned off the compiled CPU kernels")
    expect_text(page, ".scores", re.compile(r"By source, at step 2.*math\s*0.108 .*-0.607 .*better", re.S))
    expect_text(page, ".chart", "Held-out loss on code")
    expect_text(page, ".chart", re.compile(r"Training loss on math.*0.25 at step 3", re.S))
    ticks = page.locator(".chart").first.locator("svg text", has_text="10.79")
    expect(ticks.nth(2)).to_be_visible()
    assert len(set(ticks.all_text_contents())) == ticks.count()
    expect(page.get_by_role("link", name="Before and after")).to_have_attribute("href", re.compile("/before-after"))

    open_page(page, "/compare?run=job&run=rates/lr=0.1,seed=0")
    expect_text(page, ".table", re.compile(r"loss \(lower is better\).*0.715 → 0.308 at step 2.*Score on math", re.S))
    expect(page.locator(".charts.large .chart", has_text="Held-out")).to_have_count(2)

    open_page(page, "/")
    expect(page.locator(".in-sweep")).to_have_count(4)
    page.get_by_role("link", name="Table").click()
    expect_text(page, ".cells", re.compile(r"0.2\s*2\s*0.100\s*0.805.*best\s*0.1\s*2.*worse.*1 failed", re.S))
    expect_text(page, ".notice.error", "<b>bold</b>")
    assert page.evaluate("window.ran") is None
    page.get_by_role("link", name="Compare curves").click()
    expect_text(page, ".table", "lr=0.2,seed=1")


def test_eight_compared_runs_stay_live_while_a_ninth_is_open(visit):
    for number in range(9):
        make_run(f"runs/r{number}")
    page, _ = visit()
    page.wait_for_function("window.did_handshake")
    for number in range(9):
        page.get_by_role("checkbox", name=f"Select r{number}").click()
    expect_text(page, ".notice", "Compare shows at most 8 runs. Untick 1.")
    Path("runs/r8").rename("r8")
    expect(row(page, "r8")).to_have_count(0)
    expect(page.locator(".notice")).to_have_count(0)
    press(page, "Compare")
    expect(page.locator(".chart svg").first).to_be_visible()

    Path("r8").rename("runs/r8")
    open_page(other := page.context.new_page(), "/run?run=r8")
    expect_text(other, ".chart", "0.3 at step 3")
    for step in (40, 700):
        with Path("runs/r0/metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step, "reward": 0.5}) + "\n")
        expect(page.locator(".chart").first.locator("svg text", has_text=re.compile(f"^{step}$"))).to_be_visible()
    shutil.rmtree("runs/r8")
    expect_text(other, ".notice", "moved or deleted")


def test_a_moved_run_resumes_and_a_changed_recipe_leaves_it_as_it_is(visit, no_run_left):
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)
    stored = Path("runs/sft/recipe.yaml")
    stored.write_text(stored.read_text().replace("/tmp/trimtab-stored-runs", str(Path("gone").absolute())))
    Path("sft.yaml").write_text(re.sub(r"lr: [\d.]+", "lr: 0.5", Path("sft.yaml").read_text()))
    page, _ = visit("sft.yaml")
    page.get_by_role("link", name="grpo").click()
    expect_text(page, ".notice", "It can resume from its checkpoint of step 2.")
    expect_text(page, ".phases", "measured")
    open_page(page, "/run?run=sft")
    press(page, "Extend")
    type_in(page, "Total steps", "1")
    page.keyboard.press("Enter")
    expect_text(page, ".dialog .notice", "3 or more")
    type_in(page, "Total steps", "0,003")
    expect(page.locator(".dialog .notice")).to_have_count(0)
    page.keyboard.press("Enter")
    expect_text(page, ".scores", "Change from step 0 to step 3")
    expect_text(page, ".pill", "finished")
    expect_text(page, ".notice.good", "Self-check")
    finished = summary("runs/sft")

    go(page, "Recipe")
    press(page, "Start")
    type_in(page, "Name", "sft/model")
    expect_text(page, ".dialog .notice", "Choose another name")
    type_in(page, "Name", "sft")
    expect_text(page, ".dialog .notice", "This run exists")
    confirm(page, "Start")
    expect_text(page, ".notice.error", re.compile("this run is unchanged.*optimizer.lr was.*under a new name", re.S))
    go(page, "Runs")
    expect(row(page, "sft")).to_contain_text(re.compile("finished.*3 / 3.*at step 3", re.S))
    assert summary("runs/sft") == finished
