"""Chooses among a run's checkpoints by how they did on the validation split."""

import math
from collections.abc import Awaitable, Callable, Sequence

from pydantic import Field

from afm.core.records import Record, is_empty
from afm.evaluation.divergence import Divergence
from afm.evaluation.metrics import Metrics


class ValidatedCheckpoint(Record):
    step: int
    checkpoint: str = ""
    """Blank unless it is kept, which it is only while it could be chosen."""
    metrics: Metrics | None = None
    """None where there is no reward."""
    teacher_kl: Divergence | None = Field(default=None, exclude_if=is_empty)

    @property
    def spoilt_by_outages(self) -> bool:
        return any(part.spoilt_by_outages for part in (self.metrics, self.teacher_kl) if part)

    @property
    def logged_metrics(self) -> dict[str, float]:
        values = self.metrics.model_dump(include={"accuracy", "cost_of_pass", "format_rate"}) if self.metrics else {}
        values["teacher_kl"] = self.teacher_kl and self.teacher_kl.per_token
        return {f"validation/{name}": value for name, value in values.items() if value is not None}


async def add_validation(
    validations: list[ValidatedCheckpoint],
    new: ValidatedCheckpoint,
    tolerance: float,
    save: Callable[[], Awaitable[str]],
) -> list[str]:
    """Saves its checkpoint only if that could be chosen. Returns those to keep, with the present choice first."""
    if new in shortlist([*validations, new], tolerance):
        new = new.model_copy(update={"checkpoint": await save()})
    validations.append(new)
    listed = shortlist(validations, tolerance)
    keep_only(validations, listed)
    return [entry.checkpoint for entry in listed]


def keep_only(validations: list[ValidatedCheckpoint], kept: Sequence[ValidatedCheckpoint]) -> None:
    validations[:] = [entry if entry in kept else entry.model_copy(update={"checkpoint": ""}) for entry in validations]


def choose(validations: Sequence[ValidatedCheckpoint], tolerance: float) -> ValidatedCheckpoint:
    """The cheapest of those about as accurate as the best or, with no reward, the nearest to the teacher.

    Among equals it is the latest.
    """
    return shortlist(validations, tolerance)[0]


def shortlist(validations: Sequence[ValidatedCheckpoint], tolerance: float) -> list[ValidatedCheckpoint]:
    """The choice, and the dearer but more accurate ones that a later validation could yet make the choice."""
    trusted = [entry for entry in validations if not entry.spoilt_by_outages] or validations
    best = max(map(_accuracy, trusted))
    accurate = [entry for entry in trusted if _accuracy(entry) >= best - tolerance - 1e-9]
    listed: list[ValidatedCheckpoint] = []
    for entry in sorted(accurate, key=lambda entry: (_cost(entry), -entry.step)):
        if not listed or _accuracy(entry) > _accuracy(listed[-1]):
            listed.append(entry)
    return listed


def _accuracy(entry: ValidatedCheckpoint) -> float:
    return (entry.metrics and entry.metrics.accuracy) or 0


def _cost(entry: ValidatedCheckpoint) -> float:
    if entry.metrics:
        return entry.metrics.cost_of_pass or math.inf
    return math.inf if not entry.teacher_kl or entry.teacher_kl.per_token is None else entry.teacher_kl.per_token
