"""Trajectories, artifacts and the registry."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _keys(*names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, sa.String, primary_key=True) for name in names]


def _required(column_type: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, column_type, nullable=False) for name in names]


def _serial() -> sa.Column[Any]:
    return sa.Column("serial", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True)


def _created() -> sa.Column[Any]:
    return sa.Column("created", sa.DateTime(timezone=True), nullable=False)


def upgrade() -> None:
    op.create_table(
        "trajectories",
        _serial(),
        *_required(sa.String, "project", "id", "run", "stage", "model", "verdict"),
        sa.Column("mode", sa.String),
        *_required(sa.Integer, "format_version"),
        *_required(sa.Text, "body"),
        _created(),
        sa.UniqueConstraint("project", "id", name="trajectories_id"),
    )
    op.create_index("trajectories_by_run", "trajectories", ["project", "run", "serial"])
    op.create_index("trajectories_by_project", "trajectories", ["project", "serial"])
    op.create_table(
        "artifacts", *_keys("project", "id"), *_required(sa.String, "kind"), *_required(sa.Text, "manifest"), _created()
    )
    op.create_table("artifact_names", *_keys("project", "kind", "name"), *_required(sa.String, "artifact"))
    op.create_table(
        "versions",
        *_keys("project", "model"),
        sa.Column("version", sa.Integer, primary_key=True, autoincrement=False),
        *_required(sa.String, "checkpoint", "run", "stage"),
        _created(),
        sa.UniqueConstraint("project", "model", "checkpoint", name="versions_checkpoint"),
    )
    op.create_table("aliases", *_keys("project", "model", "alias"), *_required(sa.Integer, "version"))
    op.create_table(
        "alias_moves",
        _serial(),
        *_required(sa.String, "project", "model", "alias", "kind", "evidence"),
        *_required(sa.Integer, "from_version", "to_version"),
        *_required(sa.Text, "reason"),
        _created(),
    )
    op.create_index("alias_moves_by_model", "alias_moves", ["project", "model", "serial"])
