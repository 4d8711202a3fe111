"""Intervals that hold however often they are looked at while traffic comes in: Robbins's confidence sequences.

An ordinary interval that is checked every few seconds will sooner or later exclude the truth.
"""

import math
from collections.abc import Callable

Interval = tuple[float, float]

_SURPRISE = math.log(1 / 0.05)
_TIGHTEST_AT = 50  # The weight of the normal mixture's prior, in observations. It suits hundreds of them.
_FEWEST_FOR_A_VARIANCE = 30


def share_interval(hits: int, trials: int) -> Interval:
    """Exact: the chances under which the count is no great surprise."""
    if not trials:
        return 0.0, 1.0
    return _extent(lambda chance: _surprise(hits, trials, chance) < _SURPRISE, hits / trials)


def rank_interval(quantile: float, trials: int) -> Interval:
    """Bounds the share of a sample that lies under the true quantile. An end at 0 or 1 bounds nothing."""
    return _extent(lambda share: _surprise(share * trials, trials, quantile) < _SURPRISE, quantile)


def mean_interval(total: float, squares: float, count: int) -> Interval:
    """Of values that are never negative."""
    if count < _FEWEST_FOR_A_VARIANCE:
        return 0.0, math.inf
    mean = total / count
    variance = max(0.0, squares - total * mean) / (count - 1)
    spread = (1 + _TIGHTEST_AT / count) * (math.log(1 + count / _TIGHTEST_AT) + 2 * _SURPRISE)
    half_width = math.sqrt(spread * variance / count)
    return max(0.0, mean - half_width), mean + half_width


def _surprise(hits: float, trials: int, chance: float) -> float:
    """The log of how much better Jeffreys's mixture of all chances explains the count than this one does."""
    misses = trials - hits
    mixture = math.lgamma(hits + 0.5) + math.lgamma(misses + 0.5) - math.lgamma(trials + 1) - math.log(math.pi)
    return mixture - hits * math.log(chance) - misses * math.log1p(-chance)


def _extent(holds: Callable[[float], bool], middle: float) -> Interval:
    """Of the stretch of (0, 1) around `middle` where something holds."""

    def edge(outside: float) -> float:
        inside = middle
        for _ in range(40):
            between = (inside + outside) / 2
            if not 0 < between < 1:
                break
            inside, outside = (between, outside) if holds(between) else (inside, between)
        return outside

    return edge(0.0), edge(1.0)
