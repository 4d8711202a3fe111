"""An index for every query of trajectories, and what retention needs to know."""

import sqlalchemy as sa
from alembic import op

from afm_services.store.records.trajectories import lookups_of

revision = "0004"
down_revision = "0003"

_FILTERS = ("project", "run", "stage", "model", "mode", "verdict")
_LOOKUPS = [
    f"by_{labels}"
    for labels in ("project", "run", "stage", "model", "run_stage", "run_model", "stage_model", "run_stage_model")
]


def upgrade() -> None:
    _index_trajectories()
    _compress_trajectories()

    op.add_column("artifacts", sa.Column("last_stored", sa.DateTime(timezone=True)))
    op.execute("UPDATE artifacts SET last_stored = created")
    with op.batch_alter_table("artifacts") as altered:
        altered.alter_column("last_stored", nullable=False)
    op.create_index("artifacts_by_kind", "artifacts", ["project", "kind", "created", "id"])
    op.create_index("artifact_names_by_artifact", "artifact_names", ["project", "artifact"])
    op.create_table(
        "loose_files",
        *(sa.Column(name, sa.String, primary_key=True) for name in ("project", "artifact", "claim")),
        sa.Column("manifest", sa.Text, nullable=False),
        sa.Column("kept_until", sa.DateTime(timezone=True), nullable=False),
    )


def _index_trajectories() -> None:
    op.add_column("trajectories", sa.Column("characters", sa.Integer))
    for lookup in _LOOKUPS:
        op.add_column("trajectories", sa.Column(lookup, sa.BigInteger))

    db = op.get_bind()
    table = sa.table("trajectories", *map(sa.column, (*_FILTERS, *_LOOKUPS, "body", "characters")))
    for filters in db.execute(sa.select(*table.c[_FILTERS]).distinct()).mappings().all():
        digests = lookups_of(**filters)
        filled = {lookup: digests[lookup] for lookup in _LOOKUPS}
        db.execute(sa.update(table).filter_by(**filters).values(characters=sa.func.length(table.c.body), **filled))

    op.drop_index("trajectories_by_run")
    op.drop_index("trajectories_by_project")
    with op.batch_alter_table("trajectories") as altered:
        for column in ("characters", *_LOOKUPS):
            altered.alter_column(column, nullable=False)
    for lookup in _LOOKUPS:
        op.create_index(f"trajectories_{lookup}", "trajectories", [lookup, "serial"])


def _compress_trajectories() -> None:
    """PostgreSQL's default takes four times as long as lz4 over a rollout, and then gives up."""
    db = op.get_bind()
    has_lz4 = "SELECT 'lz4' = ANY(enumvals) FROM pg_settings WHERE name = 'default_toast_compression'"
    if db.dialect.name == "postgresql" and db.scalar(sa.text(has_lz4)):
        op.execute("ALTER TABLE trajectories ALTER body SET COMPRESSION lz4")
