"""Intervals for results on tasks that may come in clusters, such as the questions on one article."""

import math
from collections.abc import Sequence
from functools import lru_cache
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

CONFIDENCE = 0.95
RESAMPLES = 10_000
_DRAWS_AT_ONCE = 2_000_000

Interval = tuple[float, float]
Table = NDArray[np.float64]


def totals_by_cluster(clusters: Sequence[str], rows: Sequence[Sequence[float]]) -> Table:
    """Adds up the rows of each cluster."""
    names, index = np.unique(clusters, return_inverse=True)
    totals = np.zeros((len(names), len(rows[0])))
    np.add.at(totals, index, rows)
    return totals


def accuracy_interval(clusters: Sequence[str], correct: Sequence[float], distinct: int | None = None) -> Interval:
    """Wilson's interval, on the effective sample size of the clustered tasks.

    Unlike a bootstrap, it keeps a width when every answer is right or every answer is wrong. Where tasks
    were sampled several times, `distinct` is their number.
    """
    hits, sizes = totals_by_cluster(clusters, [(hit, 1) for hit in correct]).T
    tasks, accuracy = len(correct), sum(correct) / len(correct)
    variance = float(((hits - accuracy * sizes) ** 2).sum()) / tasks**2 * len(sizes) / max(len(sizes) - 1, 1)
    effective_size = min(tasks, accuracy * (1 - accuracy) / variance) if variance > 1e-18 else distinct or tasks
    z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    if len(sizes) < tasks:  # Korn and Graubard's allowance for a variance that rests on few clusters.
        effective_size *= (z / t_quantile((1 + CONFIDENCE) / 2, len(sizes) - 1)) ** 2
    centre = (accuracy + z**2 / (2 * effective_size)) / (1 + z**2 / effective_size)
    half_width = (
        z
        * math.sqrt(accuracy * (1 - accuracy) / effective_size + z**2 / (4 * effective_size**2))
        / (1 + z**2 / effective_size)
    )
    return min(accuracy, max(0.0, centre - half_width)), max(accuracy, min(1.0, centre + half_width))


def cost_of_pass_interval(
    clusters: Sequence[str], correct: Sequence[float], costs: Sequence[float], accuracy: Interval
) -> Interval | None:
    """Joins the intervals of mean cost and of accuracy on a log scale, by Zou and Donner's method (MOVER).

    So it stays wide where few answers are right, or all are. None with one cluster, no cost or no right answer.
    """
    totals = totals_by_cluster(clusters, [(cost, hit, 1) for cost, hit in zip(costs, correct, strict=True)])
    cost, passes, tasks = totals.sum(axis=0)
    if len(totals) < 2 or not (cost and passes and accuracy[0]):
        return None
    of_cost, of_passes = (totals[:, :2] / [cost, passes] - totals[:, 2:] / tasks).T
    cost_spread, passes_spread = np.linalg.norm(of_cost), np.linalg.norm(of_passes)
    correlation = of_cost @ of_passes / (cost_spread * passes_spread) if min(cost_spread, passes_spread) > 1e-9 else 0
    freedom = len(totals) - 1
    by_cost = t_quantile((1 + CONFIDENCE) / 2, freedom) * cost_spread * math.sqrt(len(totals) / freedom)

    def factor(accuracy_bound: float) -> float:
        by_accuracy = abs(math.log(accuracy_bound * tasks / passes))
        return math.exp(math.sqrt(max(0, by_cost**2 + by_accuracy**2 - 2 * correlation * by_cost * by_accuracy)))

    return float(cost / passes / factor(accuracy[1])), float(cost / passes * factor(accuracy[0]))


def resampled_totals(totals: Table) -> Table:
    """Column sums of each bootstrap resample of the clusters. The seed is fixed: equal results, equal decision."""
    random = np.random.default_rng(0)
    clusters = len(totals)
    at_once = max(1, _DRAWS_AT_ONCE // clusters)
    sums = []
    for done in range(0, RESAMPLES, at_once):
        drawn = random.integers(clusters, size=(min(at_once, RESAMPLES - done), clusters))
        sums.append(np.stack([column[drawn].sum(axis=1) for column in totals.T], axis=1))
    return np.concatenate(sums)


def percentile_interval(estimates: Table, clusters: int, confidence: float = CONFIDENCE) -> Interval:
    """Hesterberg's expanded percentiles, which undo the narrowness of a bootstrap over few clusters."""
    half_width = t_quantile((1 + confidence) / 2, clusters - 1) * math.sqrt(clusters / max(clusters - 1, 1))
    tail = NormalDist().cdf(-half_width)
    low, high = np.quantile(estimates, [tail, 1 - tail], method="inverted_cdf")
    return float(low), float(high)


@lru_cache
def t_quantile(probability: float, freedom: int) -> float:
    """Student's, for a probability above a half. The angle arctan(t / √ν) has a density of cos^(ν - 1)."""
    freedom = max(freedom, 1)
    edges = np.linspace(0, min(math.pi / 2, 20 / math.sqrt(freedom)), 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(2 * probability - 1, mass / mass[-1], edges[1:]))
