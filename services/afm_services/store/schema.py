"""The tables. A change here needs a migration; a test holds the two together."""

from sqlalchemy import BigInteger, Column, DateTime, Index, Integer, MetaData, String, Table, Text, UniqueConstraint

metadata = MetaData()

_Serial = BigInteger().with_variant(Integer, "sqlite")

trajectories = Table(
    "trajectories",
    metadata,
    Column("serial", _Serial, primary_key=True),
    Column("project", String, nullable=False),
    Column("id", String, nullable=False),
    Column("run", String, nullable=False),
    Column("stage", String, nullable=False),
    Column("model", String, nullable=False),
    Column("mode", String),
    Column("verdict", String, nullable=False),
    Column("format_version", Integer, nullable=False),
    Column("body", Text, nullable=False),
    Column("created", DateTime(timezone=True), nullable=False),
    UniqueConstraint("project", "id", name="trajectories_id"),
    Index("trajectories_by_run", "project", "run", "serial"),
    Index("trajectories_by_project", "project", "serial"),
)

artifacts = Table(
    "artifacts",
    metadata,
    Column("project", String, primary_key=True),
    Column("id", String, primary_key=True),
    Column("kind", String, nullable=False),
    Column("manifest", Text, nullable=False),
    Column("created", DateTime(timezone=True), nullable=False),
)

artifact_names = Table(
    "artifact_names",
    metadata,
    Column("project", String, primary_key=True),
    Column("kind", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("artifact", String, nullable=False),
)

versions = Table(
    "versions",
    metadata,
    Column("project", String, primary_key=True),
    Column("model", String, primary_key=True),
    Column("version", Integer, primary_key=True, autoincrement=False),
    Column("checkpoint", String, nullable=False),
    Column("run", String, nullable=False),
    Column("stage", String, nullable=False),
    Column("created", DateTime(timezone=True), nullable=False),
    UniqueConstraint("project", "model", "checkpoint", name="versions_checkpoint"),
)

aliases = Table(
    "aliases",
    metadata,
    Column("project", String, primary_key=True),
    Column("model", String, primary_key=True),
    Column("alias", String, primary_key=True),
    Column("version", Integer, nullable=False),
)

alias_moves = Table(
    "alias_moves",
    metadata,
    Column("serial", _Serial, primary_key=True),
    Column("project", String, nullable=False),
    Column("model", String, nullable=False),
    Column("alias", String, nullable=False),
    Column("from_version", Integer, nullable=False),
    Column("to_version", Integer, nullable=False),
    Column("kind", String, nullable=False),
    Column("evidence", String, nullable=False),
    Column("reason", Text, nullable=False),
    Column("created", DateTime(timezone=True), nullable=False),
    Index("alias_moves_by_model", "project", "model", "serial"),
)

spending = Table(
    "spending",
    metadata,
    Column("project", String, primary_key=True),
    Column("run", String, primary_key=True),
    Column("calls", BigInteger, nullable=False),
    Column("nanodollars", BigInteger, nullable=False),
)

recorded_replies = Table(
    "recorded_replies",
    metadata,
    Column("project", String, primary_key=True),
    Column("recording", String, primary_key=True),
    Column("call", String, primary_key=True),
    Column("format_version", Integer, nullable=False),
    Column("reply", Text, nullable=False),
)
