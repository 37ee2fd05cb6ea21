import csv
import json
import re
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from inflight.bench.reports import plots
from inflight.bench.reports.metrics import Run
from inflight.cli.main import app

SWEEP = "--step-time 0.01 --max-batch-size 2 --output-tokens 2-9 --requests 12 --request-rate 5,200 --target-ttft-ms 60"
SMALLEST_TEXT = """Math.min(...[...document.querySelectorAll("svg text")].map(
  text => parseFloat(getComputedStyle(text).fontSize) * Math.hypot(text.getScreenCTM().a, text.getScreenCTM().b)))"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    result = CliRunner().invoke(
        app, ["simulate", *SWEEP.split(), "--policy", "fcfs,static-batch", "--out", str(folder)]
    )
    assert f"The report is {folder}/report.html" in result.stderr, result.exception
    return folder


def test_each_plot_is_a_file_with_its_data_and_the_main_one_has_a_line_for_each_policy(folder):
    svgs = list((folder / "report-figures").glob("*.svg"))
    assert len(svgs) == (folder / "report.html").read_text().count("<svg")
    assert all(ElementTree.parse(it).getroot().tag.endswith("}svg") and it.with_suffix(".csv").exists() for it in svgs)
    _, *points = csv.reader((folder / "report-figures/within-targets.csv").read_text().splitlines())
    runs = json.loads((folder / "summary.json").read_text())["runs"]
    expected = {(run["series"], run["request_rate"]): 100 * run["within_targets"] for run in runs}
    assert {(line, float(rate)): float(share) for line, rate, share in points} == pytest.approx(expected, abs=1e-3)


def test_on_a_phone_a_report_opens_with_its_verdict_and_is_legible(folder, page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((folder / "report.html").as_uri())
    verdict = page.locator("h1 + ul").inner_text()
    assert "200 a second: fcfs has the most goodput" in verdict and "a TTFT of 60 ms" in verdict
    assert "cost model, 0.01 s a step" in verdict
    assert page.evaluate("document.documentElement.scrollWidth") <= 390 and page.evaluate(SMALLEST_TEXT) >= 10
    settings = page.locator("section pre").all_text_contents()
    assert [re.search(r"policy: (.*)", each)[1] for each in settings] == ["fcfs", "static-batch"]


def test_no_two_policies_share_a_color():
    runs = [Run(label=f"{at} {rate}", series=f"policy {at}", rate=rate) for at in range(12) for rate in (1, 2)]
    (plot,) = plots.overview(runs)
    assert len(set(re.findall(r"stroke: (#\w+); stroke-width: 1.5", plot.svg))) == 12
