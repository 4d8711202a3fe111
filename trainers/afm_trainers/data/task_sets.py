"""Task sets: artifacts that hold records as JSON lines."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from afm.client.artifacts import ArtifactClient
from afm.core.errors import Conflict
from afm.core.records import Record, RecordT
from afm.ports.store import Kind

FORMAT_VERSION = "1"


async def put_task_set(
    artifacts: ArtifactClient, kind: Kind, parts: Mapping[str, Iterable[Record]], parents: Iterable[str] = ()
) -> str:
    with artifacts.scratch.folder() as folder:
        for part, records in parts.items():
            await asyncio.to_thread(_write, records, folder / f"{part}.jsonl")
        return await artifacts.put(folder, kind, parents=parents, labels={"format": FORMAT_VERSION})


async def get_task_set(
    artifacts: ArtifactClient, kind: Kind, artifact_id: str, part: str, record_type: type[RecordT]
) -> list[RecordT]:
    return list(await task_set_records(artifacts, kind, artifact_id, part, record_type))


async def task_set_records(
    artifacts: ArtifactClient, kind: Kind, artifact_id: str, part: str, record_type: type[RecordT]
) -> Iterator[RecordT]:
    if (await artifacts.describe(kind, artifact_id)).manifest.labels.get("format") != FORMAT_VERSION:
        raise Conflict(f"The {kind} artifact {artifact_id} has a format that this release does not read")
    return _read(record_type, await artifacts.fetch(kind, artifact_id) / f"{part}.jsonl")


def _read(record_type: type[RecordT], path: Path) -> Iterator[RecordT]:
    with path.open("rb") as file:
        yield from map(record_type.model_validate_json, file)


def _write(records: Iterable[Record], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{record.model_dump_json()}\n" for record in records)
