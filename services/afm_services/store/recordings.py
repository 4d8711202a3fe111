"""Replies from outside the platform, kept so that a run can be played again without it."""

import sqlalchemy as sa

from afm.ports.store import RecordReplyRequest, ReplayReplyRequest
from afm_services.store.schema import recorded_replies

FORMAT_VERSION = 1


def replay(db: sa.Connection, request: ReplayReplyRequest) -> str | None:
    place = request.model_dump(include={"project", "recording", "call"})
    return db.execute(sa.select(recorded_replies.c.reply).filter_by(**place)).scalar()


def record(db: sa.Connection, request: RecordReplyRequest) -> str:
    if (first := replay(db, request)) is not None:
        return first
    db.execute(sa.insert(recorded_replies).values(**request.model_dump(), format_version=FORMAT_VERSION))
    return request.reply
