"""An index of trajectories by their task."""

import json

import sqlalchemy as sa
from alembic import op

from afm_services.store.records.trajectories import task_lookup

revision = "0009"
down_revision = "0008"

_BATCH = 200


def upgrade() -> None:
    op.add_column("trajectories", sa.Column("by_task", sa.BigInteger))
    db = op.get_bind()
    table = sa.table("trajectories", *map(sa.column, ("serial", "project", "body", "by_task")))
    batch = sa.select(table.c.serial, table.c.project, table.c.body).order_by(table.c.serial).limit(_BATCH)
    fill = sa.update(table).where(table.c.serial == sa.bindparam("row")).values(by_task=sa.bindparam("lookup"))
    last = 0
    while rows := db.execute(batch.where(table.c.serial > last)).all():
        tasks = ((row, json.loads(row.body).get("task_id", "")) for row in rows)
        db.execute(fill, [{"row": row.serial, "lookup": task_lookup(row.project, task)} for row, task in tasks])
        last = rows[-1].serial
    op.create_index("trajectories_by_task", "trajectories", ["by_task", "serial"])
