from xml.etree import ElementTree

from benchmarks.speed import chart, tables
from benchmarks.speed.cases import ONNX, XLA, Result
from opweld.measure.benchmark import environment

RESULTS = {
    "a|<b>": Result(
        stock_us=[900, 2000],
        runs={XLA: [[0.5], [0.6]], ONNX: [[30]], "native": [[11, 20, 12], [6, 5, 7]]},
        two_clients={"native": 5},
        failures={ONNX: "output y differs"},
    ),
    "crashed": Result(failures={"measure": "the step ended with exit code -11"}),
}


def test_losses_and_failures_stay_in_the_table():
    section = tables.section(RESULTS, environment({}), "chart.svg")
    assert (
        "| a\\|&lt;b&gt; | 900 µs / 2 ms | 0.50x / 0.60x | fails | **12.0x** / **6.00x** | fails"
        " | 11.0-20.0x / 5.00-7.00x |"
    ) in section
    assert "| crashed | fails | fails |" in section
    assert "| ONNX Runtime | output y differs |" in section


def test_only_the_measured_section_is_rewritten():
    page = f"method\n{tables.START}\nold\n{tables.END}\nnotes\n"
    assert tables.replace_section(page, "new") == page.replace("old", "new")


def test_the_chart_has_a_dot_for_each_figure_that_counts():
    svg = ElementTree.fromstring(chart.draw(RESULTS))
    assert len(svg.findall("{*}g/{*}circle")) == 4
