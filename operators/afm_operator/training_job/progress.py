"""Copies a job's latest step from the store into its status."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from afm.core.errors import Outage
from afm.ports.metrics import ListMetricsRequest, StepMetrics
from afm_operator.core.context import now
from afm_operator.training_job.resource import JobTurn

_SHOWN = ("loss", "validation/loss", "reward", "accuracy", "format_rate", "validation/accuracy")
_REST = timedelta(seconds=5)
_PATIENCE_SECONDS = 5


async def note_progress(turn: JobTurn, *, last: bool = False) -> None:
    """Each change of status wakes another turn, so a fresh step is left alone. A store's outage holds nothing up."""
    if not last and turn.status.step_at and now() - turn.status.step_at < _REST:
        return
    spec = turn.spec
    wanted = ListMetricsRequest(project=spec.recipe.project, run=spec.run or turn.name, stage=spec.stage)
    with suppress(Outage, TimeoutError):
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while True:
                request = wanted.model_copy(update={"cursor": turn.status.metrics_cursor})
                if not (page := await turn.services.metrics.list_metrics(request)).steps:
                    return
                turn.set(metrics_cursor=page.cursor)
                # Older steps are an earlier job's, in a run of the same name.
                if steps := [step for step in page.steps if step.time >= turn.created]:
                    _note(turn, steps)


def _note(turn: JobTurn, steps: list[StepMetrics]) -> None:
    latest = {name: step.values[name] for step in steps for name in _SHOWN if name in step.values}
    turn.set(
        step=steps[-1].step,
        total_steps=steps[-1].total_steps,
        step_at=steps[-1].time.replace(microsecond=0),
        metrics=turn.status.metrics | {name: float(f"{value:.4g}") for name, value in latest.items()},
    )
