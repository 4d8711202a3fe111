"""A table of text that both the terminal and the page can show, and how its numbers are written."""

from collections.abc import Sequence
from dataclasses import dataclass

from afm.evaluation.comparison import HUGE_RATIO, Change
from afm.evaluation.gate import format_points
from afm.evaluation.intervals import Interval
from afm.evaluation.metrics import Metrics
from afm.evaluation.pass_at_k import Rate


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    """Sentences that go under it."""


def with_interval(value: float | None, interval: Interval | None) -> str:
    return (
        "-" if value is None or interval is None else f"{value:.1%} ({100 * interval[0]:.1f}-{100 * interval[1]:.1f})"
    )


def format_accuracy(metrics: Metrics) -> str:
    return with_interval(metrics.accuracy, metrics.accuracy_interval)


def format_rate(rate: Rate | None) -> str:
    return with_interval(rate.value, rate.interval) if rate else "-"


def thousand_times(cost: float | None, interval: Interval | None = None) -> str:
    bounds = f" ({1000 * interval[0]:.4f}-{1000 * interval[1]:.4f})" if interval else ""
    return f"${1000 * cost:.4f}{bounds}" if cost else "-"


def format_cost_change(change: Change) -> str:
    if change.cost_change is None:
        return "-"
    if not change.cost_change_interval:
        return f"{change.cost_change:+.1%}"
    low, high = change.cost_change_interval
    return f"{change.cost_change:+.1%} ({low:+.1%} {'or more' if high >= HUGE_RATIO - 1 else f'to {high:+.1%}'})"


def format_change(change: Change) -> str:
    cost = "" if change.cost_change is None else f", cost of pass {format_cost_change(change)}"
    return f"accuracy {format_points(change.accuracy.value, change.accuracy.interval)}{cost}"
