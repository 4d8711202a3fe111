"""Reads Parquet a batch at a time, as the values that JSON would give."""

import math
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from afm.errors import InvalidInput
from afm.readers.row import Numeral, Row
from afm.runtime.extras import require_extra

_BATCH_ROWS = 64


def parquet_rows(path: Path) -> Iterator[Row]:
    require_extra("services")
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(_BATCH_ROWS)
            for number, values in enumerate((values for batch in batches for values in batch.to_pylist()), 1):
                yield Row(f"{path}, row {number}", _plain(values))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or f"not a whole Parquet file: {error}"
        raise InvalidInput(f"{path}: {cause}") from None


def _plain(value: Any) -> Any:
    match value:
        case dict():
            return {key: _plain(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_plain, value))
        case str() | bool() | None:
            return value
        case float():  # A column of whole numbers with a gap in it is stored as floats.
            return Numeral(int(value) if value.is_integer() else value) if math.isfinite(value) else None
        case int() | Decimal():
            return Numeral(value)
        case bytes():
            return f"({len(value):,} bytes)"
    return str(value)
