"""When a round starts: at a change of the recipe, at a request, and by the schedule. Rounds never overlap."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from afm.core.errors import InvalidInput
from afm.core.records import digest_of
from afm.recipe.cluster import ClusterSpec
from afm_operator.agent_pipeline.status import PipelineContext, PipelineStatus
from afm_operator.core.context import now
from afm_operator.core.resources import GROUP

RERUN_ANNOTATION = f"{GROUP}/rerun"
PREPARE = "prepare"

# A round under way takes these up as they change.
_LIVE = {
    **dict.fromkeys(("schedule", "time_zone", "suspend", "serving"), True),
    **{stage: {"priority"} for stage in ("sft", "rl")},
}


def start_round_if_due(ctx: PipelineContext) -> None:
    cluster, status = ctx.spec.cluster, ctx.status
    due = next_tick(cluster, status.ended or now())  # Refuses a bad schedule at once, not when the round has ended.
    revision = _revision_of(ctx)
    if revision != status.revision:
        _start(ctx, revision, "The recipe is new, or a rerun was asked for")
    elif status.ended and due and due <= now() and not cluster.suspend:
        _start(ctx, revision, "It is due by the schedule")


def next_tick(cluster: ClusterSpec, after: datetime) -> datetime | None:
    try:
        zone = ZoneInfo(cluster.time_zone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidInput(f"spec.cluster.timeZone: {cluster.time_zone} is no IANA time zone") from None
    if cluster.schedule is None:
        return None
    try:
        return next(CronSim(cluster.schedule, after.astimezone(zone))).astimezone(UTC)
    except (CronSimError, StopIteration) as error:
        raise InvalidInput(f"spec.cluster.schedule: {str(error) or 'It never comes'}") from None


def _revision_of(ctx: PipelineContext) -> str:
    """Of what is written, so that an upgrade which changes a default starts no round."""
    recipe = {name: section for name, section in ctx.resource["spec"].items() if name != "cluster"}
    cluster = ctx.spec.cluster.model_dump(mode="json", exclude_unset=True, exclude=_LIVE)  # type: ignore[arg-type]
    sections = {name: section for name, section in cluster.items() if section}
    return digest_of(recipe, sections, ctx.annotations.get(RERUN_ANNOTATION, ""))[:12]


def _start(ctx: PipelineContext, revision: str, cause: str) -> None:
    old = ctx.status
    fresh = PipelineStatus(round=old.round + 1, revision=revision, started=now(), pending=(PREPARE,), phase="Running")
    ctx.set_status(**dict(fresh) | {"conditions": old.conditions, "agent_model": old.agent_model})
    for end in ("Complete", "Failed"):
        ctx.set_condition(end, False, "Unfinished")
    ctx.record_event("RoundStarted", f"Round {fresh.round}. {cause}")
