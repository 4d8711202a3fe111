"""Decides which queued jobs may start: strictly by priority and then age, so small ones never starve a large one."""

import math
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

_NAMES_SHOWN = 5


class QueuedJob(NamedTuple):
    name: str
    run: str
    gpus: int
    """Those that count against the quota."""
    priority: int
    created: datetime


class AdmittedJob(NamedTuple):
    """A job that has been admitted, or whose pods are not yet gone."""

    name: str
    run: str
    gpus: int


class QueueReason(NamedTuple):
    reason: str
    message: str


def decide(
    queued: Iterable[QueuedJob], admitted: Sequence[AdmittedJob], quota: int | None
) -> dict[str, QueueReason | None]:
    """By name: why a queued job waits, or None if it may start, whether or not those before it have begun."""
    limit = math.inf if quota is None else quota
    held = {job.name: job.gpus for job in admitted}
    runs = {job.run: job.name for job in admitted}
    first_unmet = ""
    decisions: dict[str, QueueReason | None] = {}
    for one in sorted(queued, key=lambda one: (-one.priority, one.created, one.name)):
        wait = QueueReason("PodsEnding", "Its earlier pods have not all ended") if one.name in held else None
        # A job that is starting again keeps its place, and the GPUs that its last pods have let go.
        others = {name: gpus for name, gpus in held.items() if gpus and name != one.name}
        if one.gpus > limit:
            wait = QueueReason("ExceedsQuota", f"It needs {one.gpus} GPUs, and the quota is {quota}")
        elif (trainer := runs.setdefault(one.run, one.name)) != one.name:
            wait = QueueReason("RunBusy", f"The job {trainer} comes first in the run {one.run}")
        elif one.gpus and first_unmet:
            wait = QueueReason("BehindOthers", f"The job {first_unmet} comes first, and is waiting for GPUs")
        elif one.gpus and one.gpus + sum(others.values()) > limit:
            first_unmet = one.name
            wait = QueueReason(
                "WaitingForGpus", f"It needs {one.gpus} of the quota's {quota} GPUs. {_describe_usage(others)}"
            )
        else:
            held[one.name] = max(one.gpus, held.get(one.name, 0))
        decisions[one.name] = wait
    return decisions


def _describe_usage(held: dict[str, int]) -> str:
    shown = [f"{name} has {gpus}" for name, gpus in sorted(held.items())[:_NAMES_SHOWN]]
    return f"{sum(held.values())} are taken: {', '.join(shown)}{', …' if len(held) > _NAMES_SHOWN else ''}"
