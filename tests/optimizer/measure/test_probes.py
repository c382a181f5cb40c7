import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from opweld.backend import Hints, Sample
from opweld.measure.leeway import swapped_ties
from opweld.measure.probes import probes

DTYPES = st.sampled_from(["float16", "float32", "float64", "int8", "int64", "uint8", "bool"])
MARKS = st.lists(arrays(float, array_shapes(min_dims=0, max_dims=1, max_side=3)), max_size=2)
HINTS = st.builds(Hints, MARKS, MARKS, st.none() | st.integers(1, 10**6), st.booleans())


def variants(array, hints):
    return list(probes([Sample("s", {"x": array}, "requests")], {"x": hints}))


@given(arrays(DTYPES, array_shapes(min_dims=0, max_side=3)), HINTS)
def test_any_input_gives_repeatable_probes_of_its_type(array, hints):
    before = array.tobytes()
    for first, second in zip(variants(array, hints), variants(array, hints), strict=True):
        assert first.feeds["x"].tobytes() == second.feeds["x"].tobytes()
        assert {f["x"].dtype for f in [first.feeds, *first.probe.nearby()]} == {array.dtype}
    assert array.tobytes() == before


def test_each_column_meets_its_own_threshold_and_both_neighbours():
    marks = np.float32([59, 0.1])
    found = variants(np.ones((4, 2), np.float32), Hints(thresholds=[marks]))
    rows = np.concatenate([s.feeds["x"] for s in found if "thresholds" in s.probe.description])
    for wanted in (np.nextafter(marks, np.float32(0)), marks, np.nextafter(marks, np.float32(99))):
        assert (rows == wanted).any(0).all()


def test_a_size_is_never_made_huge():
    for dtype in ("int64", "float32"):
        found = variants(np.ones(4, dtype), Hints([np.array(1e9)], is_key=True, is_size=True))
        assert max(sample.feeds["x"].max(initial=0) for sample in found) < 2000


@given(st.permutations(range(5)))
def test_only_tied_entries_may_change_places(order):
    scores, ids = np.array([[9.0, 5.0, 5.0, 2.0, 1.0]]), np.arange(5)[np.newaxis]
    got = ids[:, order]
    is_equal = (swapped_ties(ids, got, scores, 1e-4, 1e-5) | (ids == got)).all()
    assert is_equal == (order in ([0, 1, 2, 3, 4], [0, 2, 1, 3, 4]))


def test_a_last_entry_that_is_always_wrong_is_no_tie():
    scores = np.arange(20.0).reshape(10, 2)
    ids = np.zeros((10, 2), int)
    once, always = ids.copy(), ids + np.array([0, 1])
    once[3, 1] = 1
    assert swapped_ties(ids, once, scores, 1e-4, 1e-5)[3, 1]
    assert not swapped_ties(ids, always, scores, 1e-4, 1e-5).any()
