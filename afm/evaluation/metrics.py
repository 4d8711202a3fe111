"""What a model achieved on a set of tasks. Unscored episodes are counted, and left out of everything else."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Literal

from pydantic import Field

from afm.core.cost import Prices, Usage, usage_of
from afm.core.records import Record, is_empty
from afm.core.tasks import Task
from afm.core.trajectory import Mode, StopReason, Trajectory, Verdict
from afm.evaluation.intervals import Interval, accuracy_interval, cost_of_pass_interval

MAX_UNSCORED_SHARE = 0.02


class TaskResult(Record):
    task_id: str
    cluster: str
    tags: tuple[str, ...] = ()
    verdict: Verdict
    mode: Mode | None = None
    stop_reason: StopReason
    well_formed: bool
    usage: Usage
    part_scores: dict[str, float] = Field(default_factory=dict, exclude_if=is_empty)

    @classmethod
    def of(cls, task: Task, trajectory: Trajectory, prices: Prices) -> "TaskResult":
        return cls(
            task_id=task.id,
            cluster=task.cluster,
            tags=task.tags,
            verdict=trajectory.verdict,
            mode=trajectory.mode,
            stop_reason=trajectory.stop_reason,
            well_formed=trajectory.well_formed,
            usage=usage_of(trajectory, prices),
            part_scores=trajectory.part_scores,
        )

    @property
    def scored(self) -> bool:
        return self.verdict is not Verdict.UNSCORED

    @property
    def correct(self) -> bool:
        return self.verdict is Verdict.CORRECT


class Metrics(Record):
    """A metric is None where it has no value: with nothing scored, or a cost of pass with nothing passed."""

    tasks: int
    unscored: int
    stop_reasons: dict[StopReason, int]
    mode_share: dict[Mode, float]
    # Worked out from the counts, so that metrics which were stored without it have it too.
    timed_out_share: float = Field(
        default_factory=lambda known: known["stop_reasons"].get(StopReason.TIME_LIMIT, 0) / max(known["tasks"], 1)
    )
    accuracy: float | None = None
    accuracy_interval: Interval | None = None
    cost_of_pass: float | None = None
    cost_of_pass_interval: Interval | None = None
    full_cost_of_pass: float | None = None
    format_rate: float | None = None
    mean_input_tokens: float | None = None
    mean_output_tokens: float | None = None
    mean_tool_calls: float | None = None
    part_scores: dict[str, float] = Field(default_factory=dict, exclude_if=is_empty)
    """The mean of each, over the episodes that have it."""

    @property
    def spoilt_by_outages(self) -> bool:
        return self.unscored > MAX_UNSCORED_SHARE * self.tasks


class MetricsSummary(Metrics):
    slices: dict[str, Metrics]


class Evaluation(Record):
    version: Literal[1] = 1
    checkpoint: str
    results: tuple[TaskResult, ...]


def measure(results: Sequence[TaskResult]) -> Metrics:
    scored = [result for result in results if result.scored]
    counts = Metrics(
        tasks=len(results),
        unscored=len(results) - len(scored),
        stop_reasons=Counter(result.stop_reason for result in results),
        mode_share={mode: sum(result.mode is mode for result in scored) / max(len(scored), 1) for mode in Mode},
    )
    if not scored:
        return counts
    correct = [result.correct for result in scored]
    passes = sum(correct)
    clusters, costs = [result.cluster for result in scored], [result.usage.cost for result in scored]
    interval = accuracy_interval(clusters, correct, distinct_tasks(scored))
    values = {
        "accuracy": passes / len(scored),
        "accuracy_interval": interval,
        "cost_of_pass": sum(costs) / passes if passes else None,
        "cost_of_pass_interval": cost_of_pass_interval(clusters, correct, costs, interval),
        "full_cost_of_pass": sum(result.usage.full_cost for result in scored) / passes if passes else None,
        "format_rate": fmean(result.well_formed for result in scored),
        "mean_input_tokens": fmean(result.usage.input_tokens for result in scored),
        "mean_output_tokens": fmean(result.usage.output_tokens for result in scored),
        "mean_tool_calls": fmean(result.usage.tool_calls for result in scored),
        "part_scores": _mean_part_scores(scored),
    }
    return counts.model_copy(update=values)


def _mean_part_scores(results: Iterable[TaskResult]) -> dict[str, float]:
    by_name: dict[str, list[float]] = defaultdict(list)
    for result in results:
        for name, value in result.part_scores.items():
            by_name[name].append(value)
    return {name: fmean(values) for name, values in sorted(by_name.items())}


def distinct_tasks(results: Iterable[TaskResult]) -> int:
    return len({result.task_id for result in results})


def summarise(results: Sequence[TaskResult]) -> MetricsSummary:
    return MetricsSummary(
        **dict(measure(results)), slices={tag: measure(part) for tag, part in slices_of(results).items()}
    )


def slices_of(results: Sequence[TaskResult]) -> dict[str, list[TaskResult]]:
    slices: dict[str, list[TaskResult]] = defaultdict(list)
    for result in results:
        for tag in set(result.tags):
            slices[tag].append(result)
    return dict(sorted(slices.items()))
