"""A data set's artifact: trajectories.parquet, the student's agent settings, and the card, README.md."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pyarrow as pa

from afm.client.artifacts import ArtifactClient
from afm.core.errors import Conflict, NotFound
from afm.core.habits import Habits
from afm.core.trajectory import StopReason, Trajectory, Verdict
from afm.ports.store import Artifact, Kind
from afm_trainers.data.parquet import table_rows, table_writer

FORMAT_VERSION = "2"  # 1 was JSON lines.
CARD_FILE = "README.md"

_ROWS_FILE = "trajectories.parquet"
_TEXTS = ("id", "task_id", "question", "answer", "mode", "dialect", "model")
_LISTS = {"segments": ("author", "text"), "tool_calls": ("name", "arguments_json", "error")}
_SCHEMA = pa.schema(
    [(name, pa.string()) for name in _TEXTS]
    + [(name, pa.list_(pa.struct([(field, pa.string()) for field in fields]))) for name, fields in _LISTS.items()]
)
_TRUE_OF_EVERY_ROW = {"stop_reason": StopReason.ANSWERED, "verdict": Verdict.CORRECT, "score": 1, "well_formed": True}


@dataclass(frozen=True)
class DataSet:
    artifact: Artifact
    folder: Path

    @classmethod
    async def fetch(cls, artifacts: ArtifactClient, reference: str) -> "DataSet":
        """By id, by NAME:VERSION, or the latest of a NAME."""
        artifact = await artifacts.describe(Kind.DATASET, reference)
        if artifact.manifest.labels.get("format") != FORMAT_VERSION:
            raise Conflict(f"The data set {reference} has a format that this release does not read")
        return cls(artifact, await artifacts.fetch(Kind.DATASET, artifact.id))

    @property
    def habits(self) -> Habits:
        return Habits.load(self.folder)

    @property
    def card(self) -> str:
        return (self.folder / CARD_FILE).read_text(encoding="utf-8")

    def trajectories(self) -> Iterator[Trajectory]:
        """One that is to be trained on twice comes twice."""
        return (Trajectory.model_validate(row | _TRUE_OF_EVERY_ROW) for row in table_rows(self.folder / _ROWS_FILE))


@contextmanager
def trajectory_writer(folder: Path) -> Iterator[Callable[[Trajectory], None]]:
    with table_writer(folder / _ROWS_FILE, _SCHEMA) as add:
        yield lambda trajectory: add(trajectory.model_dump(mode="json"), len(trajectory.text))


async def publish_dataset(
    artifacts: ArtifactClient, folder: Path, name: str, habits: Habits, card: str, rows: int, parents: Iterable[str]
) -> tuple[str, str]:
    """Stores the rows that were written to the folder. Returns the id, and NAME:VERSION: equal contents share one."""
    habits.save(folder)
    (folder / CARD_FILE).write_text(card, encoding="utf-8")
    labels, parents = {"format": FORMAT_VERSION, "dialect": habits.dialect, "rows": str(rows)}, list(parents)
    artifact = await artifacts.put(folder, Kind.DATASET, name=name, parents=parents, labels=labels)
    for version in (f"{name}:{number}" for number in count(1)):
        try:
            if (await artifacts.describe(Kind.DATASET, version)).id == artifact:
                break
        except NotFound:
            await artifacts.put(folder, Kind.DATASET, name=version, parents=parents, labels=labels)
            break
    return artifact, version
