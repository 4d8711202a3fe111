"""The ledger's tables. Times are seconds since 1970 by the database's clock, which every replica shares."""

from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, String, Table, Text

from afm_services.store.database.schema import metadata

FORMAT_VERSION = 1


def _key(*more: str) -> list[Column[str]]:
    return [Column(name, String, primary_key=True) for name in ("project", "job", *more)]


jobs = Table(
    "jobs",
    metadata,
    *_key(),
    Column("round", Integer, nullable=False),
    Column("concurrency", Integer, nullable=False),
    Column("spoilt_in_a_row", Integer, nullable=False),
    Column("nanodollars", BigInteger, nullable=False),
    Column("max_nanodollars", BigInteger),
    Column("lease_seconds", Double, nullable=False),
    Column("watched", Double, nullable=False),
    Column("stopped", Boolean, nullable=False),
    Column("failure", Text),
    Column("work", String, nullable=False),
    Column("plan", LargeBinary, nullable=False),
)

# A "shift", in the stored names, is one worker's session on one job.
workers = Table(
    "job_shifts",
    metadata,
    *_key("shift"),
    Column("capacity", Integer, nullable=False),
    Column("renewed", Double, nullable=False),
)

# The command feeds this as the work goes, so it stays short however long the job is.
queue = Table(
    "job_queue",
    metadata,
    *_key("id"),
    Column("position", BigInteger, nullable=False),
    Column("shift", String),
    Column("deaths", Integer, nullable=False),
    Column("body", LargeBinary, nullable=False),
)

results = Table(
    "job_results",
    metadata,
    *_key("id"),
    Column("round", Integer, nullable=False),
    Column("spoilt", Boolean, nullable=False),
    Column("format_version", Integer, nullable=False),
    Column("body", LargeBinary, nullable=False),
)
