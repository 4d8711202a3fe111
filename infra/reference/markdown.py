"""Formats Markdown tables and code spans."""

import json
from collections.abc import Iterable, Sequence


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [_row(row) for row in rows]
    return "\n".join([_row(headers), "|---" * len(headers) + "|", *lines]) if lines else ""


def code(value: object) -> str:
    """Nothing for a value that only means "not set"."""
    if value in (None, "", [], {}):
        return ""
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _row(cells: Sequence[str]) -> str:
    return "|" + "".join(" ".join(["", *cell.replace("|", r"\|").split(), "|"]) for cell in cells)
