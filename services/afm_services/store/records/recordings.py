"""Replies to external calls, kept so that a run can be replayed without its providers."""

import sqlalchemy as sa

from afm.ports.store import RecordReplyRequest, ReplayReplyRequest
from afm_services.store.database.connection import insert
from afm_services.store.database.schema import recorded_replies

FORMAT_VERSION = 1


def replay(db: sa.Connection, request: ReplayReplyRequest) -> str | None:
    place = request.model_dump(include={"project", "recording", "call"})
    return db.execute(sa.select(recorded_replies.c.reply).filter_by(**place)).scalar()


def record(db: sa.Connection, request: RecordReplyRequest) -> str:
    row = {**request.model_dump(), "format_version": FORMAT_VERSION}
    db.execute(insert(db, recorded_replies).values(row).on_conflict_do_nothing())
    return replay(db, request) or request.reply
