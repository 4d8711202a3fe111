"""Each training step's metrics."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "step_metrics",
        sa.Column("serial", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        *(sa.Column(name, sa.String, nullable=False) for name in ("project", "run", "stage")),
        *(sa.Column(name, sa.Integer, nullable=False) for name in ("step", "format_version")),
        sa.Column("body", sa.Text, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("step_metrics_by_run", "step_metrics", ["project", "run", "serial"])
    op.create_index("step_metrics_by_step", "step_metrics", ["project", "run", "stage", "step"])
