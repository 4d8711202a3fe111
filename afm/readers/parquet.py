"""Reads Parquet a batch at a time, as the values that JSON would give."""

import math
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

from afm.core.errors import InvalidInput
from afm.core.extras import require_extra
from afm.readers import limits
from afm.readers.row import Numeral, Row

_BATCH_ROWS = 64
_BUFFER_BYTES = 2**20
_PAGE_VALUES = 1024  # Arrow's writer ends a page only after so many, however long they are.


def parquet_rows(path: Path, encoding: str | None = None) -> Iterator[Row]:
    require_extra("services")
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            table, number = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False), 0
            for group in range(table.num_row_groups):
                size = _batch_rows(table.metadata.row_group(group), f"{path}, from row {number + 1}")
                for batch in table.iter_batches(size, row_groups=[group], use_threads=False):
                    if batch.nbytes > limits.MAX_PARQUET_ROW_BYTES * batch.num_rows:
                        raise InvalidInput(f"{path}, row {number + 1}: over {limits.MAX_PARQUET_ROW_BYTES:,} bytes")
                    for values in batch.to_pylist():
                        number += 1
                        yield Row(f"{path}, row {number}", _columns(values, encoding or "utf-8"))
    except MemoryError:
        raise
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or f"not a whole Parquet file: {error}"
        raise InvalidInput(f"{path}: {cause}") from None


def _batch_rows(group: Any, place: str) -> int:
    """From the footer, before anything is unpacked. Any row may repeat a value as large as its whole group."""
    columns, rows = [group.column(index) for index in range(group.num_columns)], max(1, group.num_rows)
    size, values = sum(one.total_uncompressed_size for one in columns), sum(one.num_values for one in columns)
    if size > limits.MAX_PARQUET_ROW_BYTES * rows:
        raise InvalidInput(f"{place}: a row is over {limits.MAX_PARQUET_ROW_BYTES:,} bytes")
    if values > limits.MAX_ROW_VALUES * rows:
        raise InvalidInput(f"{place}: a row has over {limits.MAX_ROW_VALUES:,} values")
    pages = sum(one.total_uncompressed_size / max(1, one.num_values / _PAGE_VALUES) for one in columns)
    if pages > limits.MAX_PARQUET_PAGE_BYTES:
        advice = "write the file with fewer rows in a row group"
        raise InvalidInput(f"{place}: over {limits.MAX_PARQUET_PAGE_BYTES:,} bytes are packed together; {advice}")
    fitting = min(limits.MAX_PARQUET_ROW_BYTES // max(1, size), limits.MAX_ROW_VALUES // max(1, values))
    return int(max(1, min(_BATCH_ROWS, fitting)))


def _columns(values: dict[str, Any], encoding: str) -> dict[str, Any]:
    """`metadata` holds more of a row's own keys, and there, as in a column, an empty one still says what a row is."""
    return {
        key: _columns(value, encoding) if key == "metadata" and isinstance(value, dict) else _plain(value, encoding)
        for key, value in values.items()
    }


def _plain(value: Any, encoding: str) -> Any:
    match value:
        case dict():  # Parquet pads each object with nulls, for the keys that only other rows have.
            return {key: _plain(item, encoding) for key, item in value.items() if item is not None}
        case [tuple(), *_]:  # A map.
            return _plain({str(_plain(key, encoding)): item for key, item in value}, encoding)
        case list():
            return [_plain(item, encoding) for item in value]
        case str() | bool() | None:
            return value
        case float():  # A column of whole numbers with a gap in it is stored as floats.
            return Numeral(int(value) if value.is_integer() else value) if math.isfinite(value) else None
        case int() | Decimal():
            return Numeral(value)
        case bytes():  # Some writers store text so. An image stays as it is, and is refused where text is needed.
            with suppress(UnicodeError):
                return value.decode(encoding)
            return value
    return str(value)
