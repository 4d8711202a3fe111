"""Attempts side by side: the settings that differ, their curves, and each one's paired difference from the first."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from afm.core.records import Record
from afm.evaluation.comparison import Comparison, compare
from afm.evaluation.curves import Curve, curves_of
from afm.evaluation.metrics import MetricsSummary, TaskResult, summarise
from afm.ports.metrics import StepMetrics
from afm.ports.runs import Attempt
from afm.recipe.manifest import PLAIN_NAMES


@dataclass(frozen=True)
class AttemptResults:
    attempt: Attempt
    """With its recipe."""
    steps: Sequence[StepMetrics] = ()
    checkpoint: str = ""
    """The last one that it evaluated: base, sft or rl."""
    results: Sequence[TaskResult] = ()
    tasks: Mapping[str, str] = field(default_factory=dict)
    """For each result's task id, a text that is equal where the tasks are. Task sets can use the same ids."""
    note: str = ""
    """Why it has no results."""


class ComparedAttempt(Record):
    address: str
    attempt: Attempt
    """Without its recipe."""
    settings: dict[str, Any]
    """Its values of the settings that differ, by the paths that --set takes. None where it has no such setting."""
    curves: tuple[Curve, ...]
    checkpoint: str
    evaluation: MetricsSummary | None
    difference: Comparison | None
    """Its last checkpoint against the first attempt's, on the tasks that both had scored."""
    note: str
    """Why it has no evaluation, or no difference."""


class RunComparison(Record):
    version: Literal[1] = 1
    attempts: tuple[ComparedAttempt, ...]


def compare_attempts(sides: Sequence[AttemptResults]) -> RunComparison:
    """Each interval is at 95% by itself: it is not widened for the number of attempts."""
    settings = [settings_of(side.attempt) for side in sides]
    paths = dict.fromkeys(path for own in settings for path in own)
    differing = [path for path in paths if any(own.get(path) != settings[0].get(path) for own in settings)]
    compared = []
    for side, own in zip(sides, settings, strict=True):
        difference, note = (None, side.note) if side is sides[0] or not side.results else _paired(side, sides[0])
        one = ComparedAttempt(
            address=side.attempt.address,
            attempt=side.attempt.model_copy(update={"recipe_json": ""}),
            settings={path: own.get(path) for path in differing},
            curves=curves_of(side.steps),
            checkpoint=side.checkpoint,
            evaluation=summarise(side.results) if side.results else None,
            difference=difference,
            note=note,
        )
        compared.append(one)
    return RunComparison(attempts=tuple(compared))


def settings_of(attempt: Attempt) -> dict[str, Any]:
    """Every setting of its recipe, by the path that --set takes. A list is one setting."""

    def leaves(section: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in section.items():
            path = prefix + PLAIN_NAMES.get(name, name)
            yield from leaves(value, f"{path}.") if isinstance(value, dict) else [(path, value)]

    return dict(leaves(json.loads(attempt.recipe_json)["spec"], ""))


def split_of(attempt: Attempt) -> str:
    """The held-out split on which it is evaluated."""
    return str(settings_of(attempt).get("evaluate.split", "test"))


def _paired(side: AttemptResults, first: AttemptResults) -> tuple[Comparison | None, str]:
    if not first.results:
        return None, f"It cannot be paired with {first.attempt.address}, which has no evaluation"
    if (split := split_of(side.attempt)) != split_of(first.attempt):
        return None, f"It was evaluated on {split} tasks, and {first.attempt.address} was not"
    shared = {task for task, _ in side.tasks.items() & first.tasks.items()}
    ours, theirs = ([result for result in one.results if result.task_id in shared] for one in (side, first))
    if found := compare(ours, theirs):
        return found, ""
    return None, f"It shares no scored {split} task with {first.attempt.address}"
