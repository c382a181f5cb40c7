import itertools
import threading
from contextlib import suppress

import numpy as np
import pytest

from opweld.measure.timing import Race, alternate, latency


def test_calls_take_turns():
    calls = []
    first, second = alternate([lambda: calls.append("a"), lambda: calls.append("b")], seconds=0)
    turns = [name for name, _ in itertools.groupby(calls)]
    assert len(first) == len(second) >= 4
    assert turns == ["a", "b"] * (1 + len(first))


def test_clients_call_at_the_same_time():
    all_three = threading.Barrier(3)

    def call():
        if threading.current_thread() is not threading.main_thread():
            with suppress(threading.BrokenBarrierError):
                met.append(all_three.wait(0.05))

    met = []
    [bursts] = alternate([call], seconds=0, clients=3)
    assert set(met) == {0, 1, 2}
    assert all(len(burst) >= 3 for burst in bursts)


def test_several_clients_are_judged_by_throughput():
    race = Race([[1, 1, 7]] * 4, [[1, 1, 1]] * 4, clients=2)
    assert race.speedup == race.estimate.value == 3
    assert latency(race.baseline, 2).per_second == pytest.approx(2 / 3)


def test_drift_that_hits_both_models_cancels():
    drift = np.linspace(1, 3, 20)
    race = Race([[4 * d] * 2 for d in drift], [[d] * 2 for d in drift])
    assert (race.estimate.low, race.estimate.high) == pytest.approx((4, 4))


@pytest.mark.parametrize("rounds", [4, 10, 50])
def test_noise_alone_seldom_looks_like_a_difference(rounds):
    noise = np.random.default_rng(0).lognormal(0, 0.3, (200, 2, rounds, 1))
    estimates = [Race(*bursts).estimate for bursts in noise.tolist()]
    assert np.mean([estimate.low < 1 < estimate.high for estimate in estimates]) > 0.85


def test_interruptions_do_not_sway_a_decision():
    interrupted = Race([[1, 1]] * 8, [[1, 5]] * 8)
    assert interrupted.speedup < 0.5
    assert interrupted.estimate.value == 1
