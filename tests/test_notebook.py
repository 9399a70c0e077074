"""What a notebook shows of a run, and the example notebook in a real kernel."""

import json
import logging
import os
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

import trimtab
from tests.test_result import RELEASE, edit_summary
from trimtab.commands.charts import curve_of, line_chart
from trimtab.commands.notebook import NotebookView
from trimtab.core.progress import StepView

EXAMPLE = Path(__file__).parents[1] / "examples" / "classifier.ipynb"
MARKUP = '<img src=x onerror="alert(1)">'


def parsed(html):
    return ElementTree.fromstring(html)


def text_of(html):
    return "".join(parsed(html).itertext())


def curves(html):
    lines = (line.get("points").split() for line in parsed(html).iter("polyline"))
    return [[tuple(map(float, point.split(","))) for point in line] for line in lines]


class Output:
    """Stands for IPython's `DisplayHandle`."""

    def display(self, bundle, raw):
        self.html = bundle["text/html"]

    update = display


@pytest.mark.parametrize(
    "values", [[0.5], [0, 0], [1e-12, 2e-12], [-3e9, 4e9], [1e6, 1e6 + 1e-9], [1, None, float("nan"), "x", 10**400, 2]]
)
def test_a_chart_stays_inside_its_frame(values):
    points = curve_of([{"step": step, "y": value} for step, value in enumerate(values, 1)], "y")
    (curve,) = curves(line_chart("Loss", points, len(values), "red"))
    assert len(curve) == min(2, len(values)) and all(0 < x < 320 and 0 < y < 170 for x, y in curve)


def test_a_point_is_drawn_at_the_ticks_of_its_step_and_value_and_a_long_curve_stays_small():
    html = line_chart("Loss", curve_of([{"step": 0, "y": 3.0}, {"step": 20, "y": 2.2}], "y"), 20, "red")
    ticks = {text.text: (float(text.get("x")), float(text.get("y"))) for text in parsed(html).iter("text")}
    assert curves(html) == [[(ticks["0"][0], ticks["3"][1]), (ticks["20"][0], ticks["2.2"][1])]]
    assert len(line_chart("Loss", curve_of(({"step": n, "y": n % 7} for n in range(50_000)), "y"), 1, "red")) < 8000


def test_a_result_shows_both_curves_and_the_folders_text_as_text():
    run = shutil.copytree(RELEASE / "runs" / "grpo", "a & 'b'")
    edit_summary(run, warnings=[f"w{MARKUP} $1 and $2"], eval_metric=f"m{MARKUP}", error=f"e{MARKUP}")
    html = trimtab.load(run)._repr_html_()
    assert [len(curve) for curve in curves(html)] == [2, 1] and "<img" not in html
    for words in ("a & 'b'", "Training reward", f"w{MARKUP} $1 and $2", f"m{MARKUP}", f"e{MARKUP}"):
        assert words in text_of(html)


def test_the_live_view_keeps_the_whole_curve_and_shows_a_models_text_as_text(monkeypatch):
    monkeypatch.setattr("trimtab.commands.notebook._SECONDS_BETWEEN_UPDATES", 0)
    output = Output()
    view = NotebookView(output)
    view.add_message(logging.makeLogRecord({"msg": f"w{MARKUP}", "levelno": logging.WARNING}))
    for step in (2, 3, 4, 5, 4):  # A retry goes back a step.
        view.set_position(step, 9, "reward", [step - 1, step])
        view.show_step(StepView(2.0, ["cut off 5%"], f"c{MARKUP}\x1b", 0.5))
    assert [len(curve) for curve in curves(output.html)] == [4] and "<img" not in output.html
    for words in ("Step 4 of 9", "about 10 s left", "reward 4.000, cut off 5%", rf"c{MARKUP}\x1b", f"w{MARKUP}"):
        assert words in text_of(output.html)
    view.add_message(logging.makeLogRecord({"msg": "Stopped.", "levelno": logging.INFO}))
    view.close(shows_log=True)
    assert "Stopped." in "".join(parsed(output.html).find("details[@open]").itertext())
    assert "left" not in text_of(output.html) and f"w{MARKUP}" in text_of(output.html)


def test_the_example_is_stored_without_outputs():
    cells = [cell for cell in json.loads(EXAMPLE.read_bytes())["cells"] if cell["cell_type"] == "code"]
    assert cells and not any(cell["outputs"] or cell["execution_count"] for cell in cells)


@pytest.mark.slow
def test_the_example_goes_from_a_dataframe_to_predictions(monkeypatch):
    pytest.importorskip("pandas")
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PYTHONPATH", str(Path(trimtab.__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(Path("ipython").absolute()))
    updates = []

    class Client(nbclient.NotebookClient):
        def process_message(self, message, cell, index):
            if message["msg_type"] == "update_display_data" and "trimtab.train" in cell.source:
                updates.append(message["content"]["data"]["text/html"])
            return super().process_message(message, cell, index)

    notebook = nbformat.read(EXAMPLE, as_version=4)
    checks = "print((new.Team == new.Predicted).mean(), evaluation['score'], result.eval_before, result.eval_after)"
    notebook.cells.append(nbformat.v4.new_code_cell(checks))
    Client(notebook, timeout=900).execute()

    outputs = {cell.source: cell.outputs for cell in notebook.cells if cell.cell_type == "code"}
    (live,) = next(shown for source, shown in outputs.items() if "trimtab.train" in source)
    assert "Step 20 of 20" in live.data["text/html"] and len(set(re.findall(r"Step (\d+) of", "".join(updates)))) > 2
    assert len(curves(outputs["result"][0].data["text/html"])) == 2
    assert not [output.text for shown in outputs.values() for output in shown if output.get("name") == "stderr"]
    predicted, evaluated, before, after = map(float, outputs[checks][0].text.split())
    assert predicted == pytest.approx(evaluated) and predicted > 0.6 and before < 0.5 and after > 0.8
    assert Path("runs/tickets-adapter/adapter_config.json").is_file()
