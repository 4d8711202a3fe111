"""Parquet files that are written and read a few rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from afm.core.errors import Corrupt

_GROUP_CHARACTERS = 16 * 2**20
_GROUP_ROWS = 10_000
_ROWS_READ_AT_ONCE = 128

Row = dict[str, Any]


@contextmanager
def table_writer(path: Path, schema: pa.Schema) -> Iterator[Callable[[Row, int], None]]:
    """Gives a function that adds a row of about so many characters."""
    rows: list[Row] = []
    characters = 0

    def flush() -> None:
        nonlocal characters
        writer.write_table(pa.Table.from_pylist(rows, schema))
        rows.clear()
        characters = 0

    def add(row: Row, size: int) -> None:
        nonlocal characters
        rows.append(row)
        characters += size
        if characters >= _GROUP_CHARACTERS or len(rows) >= _GROUP_ROWS:
            flush()

    with pq.ParquetWriter(path, schema, compression="zstd", write_page_checksum=True) as writer:
        yield add
        flush()


def table_rows(path: Path, columns: Sequence[str] | None = None) -> Iterator[Row]:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            for batch in file.iter_batches(_ROWS_READ_AT_ONCE, columns=columns):
                yield from batch.to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise Corrupt(f"{path} is damaged ({error}). Delete its folder, and it is fetched again") from None
