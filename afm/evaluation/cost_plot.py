"""Lays out the plots of accuracy against cost of pass, which the HTML report and the console both draw.

Places are in an SVG box of 400 by 260. Cost has a log scale, because a mode that is seldom right is many times dearer.
"""

import math
from collections.abc import Mapping, Sequence

from afm.core.records import Record
from afm.evaluation.intervals import Interval
from afm.evaluation.metrics import Metrics, MetricsSummary
from afm.evaluation.modes import ModeTable

_LEFT, _RIGHT, _TOP, _BOTTOM = 44.0, 388.0, 12.0, 220.0
_NO_COST_WIDTH = 100.0
_NO_COST_GAP = 16.0
_MOST_TICKS = 6
# An interval that reaches further than this factor beyond every point runs off the plot.
_FURTHEST = 3
_SHAPES = {
    "adaptive": "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
    "forced instant": "M0-5 4.5 3.5H-4.5Z",
    "forced reasoning": "M-3.7-3.7H3.7V3.7H-3.7Z",
    "forced agentic": "M0-5.2 5.2 0 0 5.2-5.2 0Z",
    "oracle": "M-4.5-4.5 4.5 4.5M-4.5 4.5 4.5-4.5",
}


class Mark(Record):
    model: int
    label: str
    text: str
    x: float
    y: float
    x_interval: Interval
    y_interval: Interval
    scale: float
    """Each model's marks have their own size, so that those in one place can all be seen."""


class CostPlot(Record):
    title: str
    marks: tuple[Mark, ...]
    x_ticks: tuple[tuple[float, str], ...]
    y_ticks: tuple[tuple[float, str], ...]


class CostPlots(Record):
    models: tuple[str, ...]
    shapes: dict[str, str]
    """The SVG path of each label that has a mark."""
    overall: CostPlot
    slices: tuple[CostPlot, ...]


def cost_plots(summaries: Mapping[str, MetricsSummary], modes: Mapping[str, ModeTable]) -> CostPlots | None:
    """Both are by the model's name. None if there are no two points to set against each other.

    A run's passes at temperature 0 are left out.
    """
    names = tuple(name for name in summaries if name in modes or not name.endswith("_greedy"))
    whole = [modes[name].labelled() if name in modes else {"adaptive": summaries[name]} for name in names]
    if (overall := _plot("All tasks", names, whole)) is None:
        return None

    def of_slice(name: str, tag: str) -> dict[str, Metrics]:
        if name in modes and tag in modes[name].slices:
            return modes[name].slices[tag].labelled()
        return {"adaptive": summaries[name].slices[tag]} if tag in summaries[name].slices else {}

    tags = sorted({tag for name in names if name in modes for tag in modes[name].slices})
    slices = (_plot(tag, names, [of_slice(name, tag) for name in names]) for tag in tags)
    shapes = {label: path for label, path in _SHAPES.items() if any(mark.label == label for mark in overall.marks)}
    return CostPlots(models=names, shapes=shapes, overall=overall, slices=tuple(filter(None, slices)))


def _plot(title: str, names: Sequence[str], models: Sequence[Mapping[str, Metrics]]) -> CostPlot | None:
    points = [
        (index, label, metrics, metrics.accuracy, metrics.accuracy_interval)
        for index, labelled in enumerate(models)
        for label, metrics in labelled.items()
        if label in _SHAPES and metrics.accuracy is not None and metrics.accuracy_interval
    ]
    if len(points) < 2:
        return None
    priced = [metrics for _, _, metrics, _, _ in points if metrics.cost_of_pass]
    # Marks that have no cost of pass stand in a row of their own, to the right of the axis.
    unpriced = len(points) - len(priced)
    width = min(_NO_COST_GAP * (unpriced + 2), _NO_COST_WIDTH) if priced else _RIGHT - _LEFT
    right, middle = _RIGHT - (width + _NO_COST_GAP) * bool(unpriced), _RIGHT - width / 2
    row = (middle + min(_NO_COST_GAP, width / unpriced) * (place - (unpriced - 1) / 2) for place in range(unpriced))
    cheapest, dearest = _cost_range(priced)
    levels = _accuracy_levels([bound for *_, interval in points for bound in interval])

    def x(cost: float) -> float:
        share = math.log(cost / cheapest) / math.log(dearest / cheapest)
        return round(_LEFT + (right - _LEFT) * min(1, max(0, share)), 1)

    def y(accuracy: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (100 * accuracy - levels[0]) / (levels[-1] - levels[0]), 1)

    marks = []
    for index, label, metrics, accuracy, (low, high) in points:
        cost, bounds = metrics.cost_of_pass, metrics.cost_of_pass_interval
        place = x(cost) if cost else round(next(row), 1)
        price = f"${1000 * cost:.4f} for 1,000 right answers" if cost else "no cost of pass"
        mark = Mark(
            model=index,
            label=label,
            text=f"{names[index]}, {label}: {accuracy:.1%}, {price}",
            x=place,
            y=y(accuracy),
            x_interval=(x(bounds[0]), x(bounds[1])) if bounds else (place, place),
            y_interval=(y(low), y(high)),
            scale=1 + 0.6 * index,
        )
        marks.append(mark)
    x_ticks = [(x(cost), f"${1000 * cost:g}") for cost in _round_costs(cheapest, dearest)] if priced else []
    if unpriced:
        is_free = any(accuracy and not metrics.cost_of_pass for _, _, metrics, accuracy, _ in points)
        x_ticks.append((middle, "no cost" if is_free else "none right"))
    y_ticks = tuple((y(level / 100), f"{level}%") for level in levels)
    return CostPlot(title=title, marks=tuple(marks), x_ticks=tuple(x_ticks), y_ticks=y_ticks)


def _cost_range(priced: Sequence[Metrics]) -> Interval:
    costs = [metrics.cost_of_pass for metrics in priced if metrics.cost_of_pass] or [1.0]
    reached = costs + [bound for metrics in priced for bound in metrics.cost_of_pass_interval or ()]
    low, high = max(min(reached), min(costs) / _FURTHEST), min(max(reached), max(costs) * _FURTHEST)
    margin = max(1.1, (high / low) ** 0.04)
    return low / margin, high * margin


def _round_costs(low: float, high: float) -> list[float]:
    """A few round numbers in the range."""
    powers = [10.0**power for power in range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)]
    found: list[float] = []
    for multiples in ((1,), (1, 3), (1, 2, 5), (1, 1.5, 2, 3, 5, 7), range(1, 10), [n / 10 for n in range(10, 100)]):
        found = [multiple * power for power in powers for multiple in multiples if low <= multiple * power <= high]
        if len(found) >= 3:
            break
    return found[:: math.ceil(len(found) / _MOST_TICKS)]


def _accuracy_levels(bounds: Sequence[float]) -> range:
    """Round percentages that span the bounds."""
    low, high = 100 * min(bounds), 100 * max(bounds)
    gap = next((gap for gap in (1, 2, 5, 10) if gap * _MOST_TICKS >= high - low), 20)
    last = max(gap, math.ceil(high / gap) * gap)
    return range(min(last - gap, math.floor(low / gap) * gap), last + 1, gap)
