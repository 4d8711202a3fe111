"""Saves the reply to an external call in the store, or takes it from there."""

from collections.abc import Awaitable, Callable

from afm.core.errors import RetriesExhausted
from afm.core.records import RecordT, digest_of
from afm.core.upstream import Upstream
from afm.ports.store import RecordReplyRequest, ReplayReplyRequest, Store


async def recorded(
    store: Store,
    project: str,
    terms: Upstream,
    reply_type: type[RecordT],
    call: tuple[object, ...],
    produce: Callable[[], Awaitable[RecordT]],
) -> RecordT:
    """A call's first reply stands, so a run sees while it records just what it will see in replay.

    `call` is part of the stored format: recordings are found by its digest.
    """
    recording = terms.replay or terms.record
    if not recording:
        return await produce()
    lookup = ReplayReplyRequest(project=project, recording=recording, call=digest_of(*call))
    reply = await store.replay_reply(lookup)
    if reply is None:
        if terms.replay:
            raise RetriesExhausted(f"The recording {recording!r} has no reply to this {call[0]} call")
        fresh = await produce()
        reply = await store.record_reply(RecordReplyRequest(**dict(lookup), reply=fresh.model_dump_json()))
    return reply_type.model_validate_json(reply)
