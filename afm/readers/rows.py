"""Reads a JSON or JSONL file as rows that know their place in it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from afm.errors import InvalidInput

MAX_JSON_CHARACTERS = 512 * 2**20
MAX_LINE_CHARACTERS = 32 * 2**20


class Numeral(str):
    """A number as it was typed, so that the answer 1.50 is not read as 1.5."""


_DECODER = json.JSONDecoder(parse_int=Numeral, parse_float=Numeral)


def plain_value(value: Any) -> Any:
    """An id as JSON gave it: a whole number stays one."""
    return int(value) if isinstance(value, Numeral) and value.isdigit() and len(value) < 20 else value


def texts_of(value: Any) -> list[Any]:
    """One value or a list, as a list. An object, such as a task's tests, becomes its JSON text."""
    items = value if isinstance(value, list) else [value]
    try:
        return [_as_json(item) if isinstance(item, bool | dict) else item for item in items]
    except RecursionError:
        return items  # Which no record takes for text.


def _as_json(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{json.dumps(key)}:{_as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_as_json, value)) + "]"
    return str(value) if isinstance(value, Numeral) else json.dumps(value)


@dataclass(frozen=True)
class Row:
    place: str
    values: dict[str, Any]

    def first_of(self, *keys: str) -> Any:
        return next((self.values[key] for key in keys if self.values.get(key) is not None), None)

    def required(self, *keys: str) -> Any:
        value = self.first_of(*keys)
        if value is None:
            found = ", ".join(list(self.values)[:20]) or "none"
            raise InvalidInput(f"{self.place}: needs a value for {' or '.join(keys)}; its keys are: {found}")
        return value


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except OSError as error:
        raise InvalidInput(f"{path}: {error.strerror}") from None


def read_rows(path: Path) -> Iterator[Row]:
    """JSONL is streamed. A file whose first line is not a whole object is one JSON document."""
    with open_text(path) as file:
        lines = _numbered_lines(path, file)
        first_number, first_line = next(lines, (0, ""))
        if not first_line:
            raise InvalidInput(f"{path} is empty")
        if first_line.lstrip().startswith("{") and first_line.rstrip().endswith("}"):
            yield _row(f"{path}, line {first_number}", _parse(first_line, path, first_number))
            for number, line in lines:
                if len(line) > MAX_LINE_CHARACTERS:
                    raise InvalidInput(f"{path}, line {number}: over {MAX_LINE_CHARACTERS:,} characters")
                yield _row(f"{path}, line {number}", _parse(line, path, number))
            return
        text = first_line + file.read(MAX_JSON_CHARACTERS + 1 - len(first_line))
    document = _parse(text, path, first_number)
    if isinstance(document, list):
        yield from (_row(f"{path}, item {number}", item) for number, item in enumerate(document, 1))
    else:
        yield _row(str(path), document)


def _numbered_lines(path: Path, file: TextIO) -> Iterator[tuple[int, str]]:
    # The first line may be a whole document, so it gets a document's limit.
    limit, number = MAX_JSON_CHARACTERS, 0
    while line := file.readline(limit + 1):
        number += 1
        if line.strip():
            limit = MAX_LINE_CHARACTERS
            yield number, line


def _parse(text: str, path: Path, first_line: int) -> Any:
    if len(text) > MAX_JSON_CHARACTERS:
        raise InvalidInput(f"{path} is over {MAX_JSON_CHARACTERS:,} characters: save it as JSONL")
    try:
        return _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        found = repr(text[error.pos : error.pos + 30].partition("\n")[0]) if text[error.pos :].strip() else "the end"
        place = f"{path}, line {first_line + error.lineno - 1}"
        raise InvalidInput(f"{place}: not valid JSON or JSONL: {error.msg.removesuffix(' at')} at {found}") from None
    except RecursionError:
        raise InvalidInput(f"{path}, line {first_line}: nested too deeply") from None


def _row(place: str, value: Any) -> Row:
    if not isinstance(value, dict):
        raise InvalidInput(f"{place}: expected a JSON object")
    return Row(place, value)
