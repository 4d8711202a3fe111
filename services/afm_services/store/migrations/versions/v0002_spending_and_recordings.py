"""What runs have spent outside, and the replies that they recorded."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "spending",
        *(sa.Column(name, sa.String, primary_key=True) for name in ("project", "run")),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("calls", "nanodollars")),
    )
    op.create_table(
        "recorded_replies",
        *(sa.Column(name, sa.String, primary_key=True) for name in ("project", "recording", "call")),
        sa.Column("format_version", sa.Integer, nullable=False),
        sa.Column("reply", sa.Text, nullable=False),
    )
