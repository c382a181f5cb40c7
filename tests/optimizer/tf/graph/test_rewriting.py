import numpy as np
import pytest
import tensorflow as tf

from opweld.passes import PassContext
from opweld.tf.graph.graph import Graph
from opweld.tf.graph.nodes import ancestors
from opweld.tf.graph.patterns import Var, op
from opweld.tf.graph.rewriting import Replacement, need, nodes, require, rewrite, rule

X = Var("x")


@rule("double negations removed", -op.Neg(X))
def double_negation(found):
    need(found[X].dtype.is_floating, "the operand is no float")
    return found[X]


def negated_twice(*dtypes):
    graph = Graph()
    for number, dtype in enumerate(dtypes):
        inner = graph.add("Neg", graph.add_argument("x", dtype, (None,)))
        graph.add_result(f"y{number}", graph.add("Neg", inner[0], named=f"outer{number}")[0])
    return graph


def test_the_driver_replaces_counts_prunes_and_records_misses():
    graph, context = negated_twice(tf.float32, tf.int32), PassContext()
    assert rewrite(graph, context, double_negation) == 1
    assert graph.results[0] == graph.arguments[0][0] and "outer0" not in graph.nodes
    assert context.rewrites == {"double negations removed": 1} and context.sites == ["outer0"]
    assert [(m.node, m.reason) for m in context.misses] == [("outer1", "the operand is no float")]


def test_a_site_that_is_ruled_out_stays():
    graph = negated_twice(tf.float32, tf.float32)
    rewrite(graph, PassContext(allows=lambda site: site != "outer0"), double_negation)
    assert [result.op for result in graph.results] == ["Neg", "_Argument"]


def test_a_required_pattern_says_where_and_how_it_failed():
    graph, context = negated_twice(tf.float32), PassContext()
    rewrite(graph, context, rule("none", nodes("Neg"))(lambda n: require(-op.Exp(X), n[0])[X]))
    assert context.misses[1].reason == "at opweld/Neg, expected Exp, found Neg"


def test_a_place_found_early_reads_what_replaced_its_input():
    graph = negated_twice(tf.float32)
    operands = {node: node.inputs[0] for node in graph.find("Neg")}
    as_product = rule("products", nodes("Neg"))(lambda n: graph.add("Mul", operands[n], -1.0)[0])
    assert rewrite(graph, PassContext(), as_product) == 2
    assert not graph.find("Neg") and len(graph.find("Mul")) == 2


@pytest.mark.parametrize("guards_the_input", [False, True])
def test_an_heir_takes_an_effects_place_in_the_order(guards_the_input):
    graph = Graph()
    x, ok = graph.add_argument("x", tf.float32, ()), graph.add_argument("ok", tf.bool, ())
    first, check, last = (graph.add("Assert", ok, [np.int32(n)]) for n in range(3))
    given = graph.add("Identity", x)
    old = graph.add("Neg", given[0])
    graph.connect(check, controls=[first])
    graph.connect(given if guards_the_input else old, controls=[check])
    graph.connect(last, controls=[check])
    graph.add_result("y", old[0])
    graph.add_target("last", [last])

    def fuse(node):
        return Replacement({node[0]: graph.add("Abs", given[0])[0]}, absorbs=[check])

    rewrite(graph, PassContext(), rule("fused", nodes("Neg"))(fuse))
    [heir] = graph.find("Abs")
    assert graph.find("Assert") == [first, last]
    assert first in ancestors([heir]) and last.controls == [heir]


def test_a_new_node_takes_the_name_of_the_one_that_it_replaces():
    graph = negated_twice(tf.float32)
    rewrite(graph, PassContext(), rule("", -op.Neg(X))(lambda f: graph.add("Abs", f[X])[0]))
    assert graph.nodes["outer0"].op == "Abs"
