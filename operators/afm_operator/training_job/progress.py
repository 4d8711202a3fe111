"""Copies a job's latest step from the store into its status."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from afm.core.errors import Outage
from afm.ports.metrics import ListMetricsRequest, StepMetrics
from afm_operator.core.context import now
from afm_operator.training_job.resource import JobContext

_SHOWN = ("loss", "validation/loss", "reward", "accuracy", "format_rate", "validation/accuracy")
_MIN_INTERVAL = timedelta(seconds=5)
_STORE_TIMEOUT_SECONDS = 5


async def update_progress(ctx: JobContext, *, last: bool = False) -> None:
    """Each change of status causes a reconcile, so updates are spaced out. An outage of the store is ignored."""
    if not last and ctx.status.step_at and now() - ctx.status.step_at < _MIN_INTERVAL:
        return
    spec = ctx.spec
    wanted = ListMetricsRequest(project=spec.recipe.project, run=spec.run or ctx.name, stage=spec.stage)
    with suppress(Outage, TimeoutError):
        async with asyncio.timeout(_STORE_TIMEOUT_SECONDS):
            while True:
                request = wanted.model_copy(update={"cursor": ctx.status.metrics_cursor})
                if not (page := await ctx.services.metrics.list_metrics(request)).steps:
                    return
                ctx.set_status(metrics_cursor=page.cursor)
                # Older steps are an earlier job's, in a run of the same name.
                if steps := [step for step in page.steps if step.time >= ctx.created]:
                    _show_steps(ctx, steps)


def _show_steps(ctx: JobContext, steps: list[StepMetrics]) -> None:
    latest = {name: step.values[name] for step in steps for name in _SHOWN if name in step.values}
    ctx.set_status(
        step=steps[-1].step,
        total_steps=steps[-1].total_steps,
        step_at=steps[-1].time.replace(microsecond=0),
        metrics=ctx.status.metrics | {name: float(f"{value:.4g}") for name, value in latest.items()},
    )
