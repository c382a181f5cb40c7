"""Times calls in alternating bursts, so that drift and noise hit all of them alike."""

import gc
import math
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from opweld.report.schema import Latency

# Seconds for each call of each burst.
Bursts = list[list[float]]

_BURST_SECONDS = 0.004
_LONGEST_BURST = 8
_CROWDED_BURST_SECONDS = 0.03
# Beyond this, refilling the caches is too small a part of a call to be worth an untimed one.
_SLOW_CALL_SECONDS = 0.02


def alternate(
    calls: Sequence[Callable[[], object]], seconds: float, fewest_rounds: int = 4, clients: int = 1
) -> list[Bursts]:
    """The bursts of each call. All have the same number of them."""
    # Either of the first two calls may compile.
    costs = [min(_time(call), _time(call)) for call in calls]
    bursts: list[Bursts] = [[] for _ in calls]
    deadline = time.perf_counter() + seconds
    pool = ThreadPoolExecutor(clients)
    burst = _burst if clients == 1 else partial(_crowded_burst, pool, clients)
    gc.disable()
    try:
        while len(bursts[0]) < fewest_rounds or time.perf_counter() < deadline:
            for call, cost, times in zip(calls, costs, bursts, strict=True):
                times.append(burst(call, cost))
    finally:
        gc.enable()
        pool.shutdown()
    return bursts


def _burst(call: Callable[[], object], cost: float) -> list[float]:
    if cost > _SLOW_CALL_SECONDS:
        return [_time(call)]
    call()
    length = min(max(round(_BURST_SECONDS / cost), 2), _LONGEST_BURST)
    return [_time(call) for _ in range(length)]


def _crowded_burst(
    pool: ThreadPoolExecutor, clients: int, call: Callable[[], object], cost: float
) -> list[float]:
    """Each client sends its next request as soon as it has an answer."""
    ready = threading.Barrier(clients)
    ends: list[float] = []

    def client(number: int) -> list[float]:
        ready.wait()
        ends.append(time.perf_counter() + max(_CROWDED_BURST_SECONDS, 2 * cost))
        times = [_time(call)]
        while time.perf_counter() < ends[0]:
            times.append(_time(call))
        return times

    return [seconds for times in pool.map(client, range(clients)) for seconds in times]


def _time(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return max(time.perf_counter() - start, 1e-9)


def latency(bursts: Bursts, clients: int = 1) -> Latency:
    calls = np.concatenate(bursts) * 1e6
    p50, p99 = np.percentile(calls, [50, 99])
    # Little's law, since each client always has one request in flight.
    rate = float(clients * 1e6 / calls.mean())
    return Latency(p50_us=float(p50), p99_us=float(p99), calls=len(calls), per_second=rate)


@dataclass(frozen=True)
class Ratio:
    """A speed-up. `margin` is the half-width of its logarithm's 95% confidence interval."""

    value: float
    margin: float = 0.0

    @property
    def low(self) -> float:
        return self.value * math.exp(-self.margin)

    @property
    def high(self) -> float:
        return self.value * math.exp(self.margin)

    def __mul__(self, other: "Ratio") -> "Ratio":
        return Ratio(self.value * other.value, math.hypot(self.margin, other.margin))

    @classmethod
    def mean(cls, ratios: Sequence["Ratio"]) -> Self:
        value = statistics.geometric_mean(ratio.value for ratio in ratios)
        return cls(value, math.hypot(*(ratio.margin for ratio in ratios)) / len(ratios))


@dataclass(frozen=True)
class Race:
    """Two models on one request."""

    baseline: Bursts
    contender: Bursts
    # With several, most calls wait for a core and a few do not, so means count: the throughput.
    clients: int = 1

    @property
    def quartiles(self) -> tuple[float, float]:
        """Of the speed-up within each round."""
        low, high = np.percentile(self._round_ratios(self._typical), [25, 75])
        return float(low), float(high)

    @property
    def speedup(self) -> float:
        before, after = ([t for burst in b for t in burst] for b in (self.baseline, self.contender))
        return self._typical(before) / self._typical(after)

    @property
    def estimate(self) -> Ratio:
        """What to decide by. Other work only adds time, so each burst's fastest call counts."""
        ratios = self._round_ratios(min if self.clients == 1 else self._typical)
        low, middle, high = np.percentile(ratios, [25, 50, 75])
        # The interval of a median, as a box plot's notch draws it, widened for few rounds.
        margin = 1.57 * math.log(high / low) / math.sqrt(max(len(ratios) - 3, 1))
        return Ratio(float(middle), margin)

    def _typical(self, times: list[float]) -> float:
        return statistics.median(times) if self.clients == 1 else statistics.fmean(times)

    def _round_ratios(self, summary: Callable[[list[float]], float]) -> list[float]:
        rounds = zip(self.baseline, self.contender, strict=True)
        return [summary(first) / summary(second) for first, second in rounds]
