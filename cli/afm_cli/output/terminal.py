"""Prints results to stdout and everything else to stderr. Markup and control codes in the text have no effect."""

import logging
import sys
from collections.abc import Iterable, Sequence

from afm.telemetry import logs
from afm.text.control_codes import printable

logger = logging.getLogger(__name__)


def show(text: str, end: str = "\n") -> None:
    print(printable(text), end=end, flush=True)


def show_json(value: object) -> None:
    from pydantic_core import to_json

    print(to_json(value, ensure_ascii=True, by_alias=False).decode())


def print_stderr(text: str, level: int = logging.INFO) -> None:
    if logs.is_logging_json():
        logger.log(level, "%s", text)
    else:
        print(printable(text), file=sys.stderr, flush=True)


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(
        *(Column(Text(printable(header)), overflow="fold") for header in headers), box=box.SIMPLE_HEAD, show_edge=False
    )
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)
