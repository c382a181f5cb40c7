import json
from html.parser import HTMLParser
from pathlib import Path

import pytest

from opweld import Report
from opweld.report.page import render_page
from opweld.report.schema import PassReport
from opweld.report.text import pass_outcome

STORED = Path(__file__).with_name("report_v1.json").read_text("utf-8")
MARKUP = "</title></svg></pre><script>alert('{{ 1 }}')</script>"


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(render_page(report))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_a_stored_report_opens_whole():
    report = Report.model_validate_json(STORED)
    assert report.model_dump(exclude_unset=True) == json.loads(STORED)
    assert report.speedup == pytest.approx(12)


def test_the_page_shows_the_figures_and_both_charts():
    page = Page(Report.model_validate_json(STORED))
    assert page.tags.count("svg") == 2
    for expected in ("12.0x", "1.2 ms", "140 µs", "26 columns fused", "7 places nearly", "2.4e-07"):
        assert expected in page.text


def test_names_stay_text():
    page = Page(Report.model_validate_json(STORED.replace("TEXT", MARKUP)))
    assert page.tags == Page(Report.model_validate_json(STORED)).tags
    assert MARKUP in page.text


def test_the_first_screen_says_how_to_serve():
    text = Page(Report.model_validate_json(STORED)).text
    assert text.index("Outputs are") < text.index("To serve it") < text.index("Latency")


def test_a_speedup_within_the_noise_is_about_the_same():
    report = Report.model_validate_json(STORED)
    timing = report.benchmark.timings[0]
    timing.speedup, timing.speedup_low, timing.speedup_high = 1.07, 0.98, 1.15
    assert f"about the same at {timing.label}" in Page(report).text


@pytest.mark.parametrize(
    ("many", "one"),
    [
        ("dense regions fused", "dense region fused"),
        ("groups of siblings batched", "group of siblings batched"),
        ("identities removed", "identity removed"),
        ("maxima over steps fused", "maximum over steps fused"),
        ("transposes and reversals absorbed", "transpose or reversal absorbed"),
        ("Unpack and Pack pairs cancelled", "Unpack and Pack pair cancelled"),
        ("branches inlined", "branch inlined"),
        ("cross layers fused", "cross layer fused"),
    ],
)
def test_one_rewrite_is_singular(many, one):
    entries = [PassReport(name="", status="applied", rewrites={many: n}) for n in (1, 2)]
    assert list(map(pass_outcome, entries)) == [f"1 {one}", f"2 {many}"]
