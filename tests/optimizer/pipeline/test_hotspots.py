from opweld.backend import NodeTime, OpProfile
from opweld.pipeline.hotspots import hotspots
from opweld.report.schema import MissGroup, PassReport


def op(name, microseconds, node="node", runs=1):
    return OpProfile(name, runs, microseconds, [NodeTime(node, runs, microseconds)])


def test_each_kind_of_work_over_a_tenth_is_explained_once():
    small = [op("ParseExampleV2", 50), op("OpweldDense", 41), op("TopKV2", 9)]
    large = [op("OpweldDense", 88), op("Tanh", 6, runs=9), op("MatMul", 6, runs=9)]
    found = hotspots({1: small, 128: large}, [])
    assert [(spot.work, spot.ops, spot.batch, spot.share) for spot in found] == [
        ("Fused layers", ["OpweldDense"], 128, 0.88),
        ("Parsing", ["ParseExampleV2"], 1, 0.5),
        ("A loop", ["Tanh", "MatMul"], 128, 0.12),
    ]


def test_a_miss_is_quoted_only_for_the_nodes_that_it_is_about():
    misses = [MissGroup(reason=f"{node} is odd", count=1, nodes=[node]) for node in ("hot", "cold")]
    report = PassReport(name="dense", status="no_match", misses=misses)
    [spot] = hotspots({1: [op("MatMul", 5, "hot")]}, [report])
    assert ("hot is odd" in spot.reason, "cold" in spot.reason) == (True, False)


def test_a_target_that_rules_a_pass_out_is_named():
    reason = "does not apply to the portable target"
    report = PassReport(name="dense", status="not_applicable", reason=reason)
    layers, ranking = hotspots({1: [op("_FusedMatMul", 5), op("TopKV2", 4)]}, [report])
    assert "With --target native" in layers.reason
    assert "target" not in ranking.reason
