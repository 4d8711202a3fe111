"""Streams the objects of a JSON or JSONL file, so that a broken one costs only itself.

After a broken object, reading goes on at the next line that is indented no deeper than the object's first.
"""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from afm.core.errors import InvalidInput
from afm.readers import limits
from afm.readers.row import BadRow, Numeral
from afm.readers.text import open_text

MAX_VALUE_CHARACTERS = 64 * 2**20

_CHUNK = 2**16
_LOOKAHEAD = 1024
_LONGEST_TOKEN = 16  # Of those that are an error when cut, such as -Infinity.
# pandas writes NaN for a value that is missing.
_DECODER = json.JSONDecoder(parse_int=Numeral, parse_float=Numeral, parse_constant=lambda name: None)
_BETWEEN_VALUES = re.compile(r"[\s,\]\ufeff]*")
_LIST_OF_CONTAINERS = re.compile(r"\[\s*(?=[\[{])")
# Stands for bytes that are not text. Unicode keeps this code point for a program's own use.
_UNDECODED = "\ufdd0"


def _mark_undecoded(error: Any) -> tuple[str | bytes, int]:
    """Half a surrogate pair passes."""
    try:
        return codecs.lookup_error("surrogatepass")(error)
    except UnicodeDecodeError as undecoded:
        return _UNDECODED, undecoded.end


codecs.register_error(__name__, _mark_undecoded)


def json_values(path: Path, encoding: str | None, is_part: Callable[[Any], bool]) -> Iterator[tuple[str, Any] | BadRow]:
    """Each value with its place. A list gives its items, unless the first of them `is_part` of a whole."""
    with open_text(path, encoding, errors=__name__) as file:
        scanner = _Scanner(file)
        open_lists = item = 0
        while True:
            open_lists = max(0, open_lists - scanner.skip_separators())
            place = f"{path}, line {scanner.line}" + (f", item {item + 1}" if open_lists else "")
            if scanner.is_done:
                break
            if scanner.enter_list(is_part):
                open_lists += 1
                continue
            item += 1
            try:
                yield place, scanner.take_value()
            except InvalidInput as error:
                yield BadRow(place, str(error))
                if not scanner.skip_value():
                    return
                if not scanner.indent:  # What was skipped may have closed the list.
                    open_lists = 0
        if open_lists:
            yield BadRow(place, "the file ends before its list does")


class _Scanner:
    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at = file, "", 0
        self.line, self.indent = 1, 0

    @property
    def is_done(self) -> bool:
        return self._at == len(self._text)

    def skip_separators(self) -> int:
        """How many lists they close."""
        closed = 0
        while True:
            if len(self._text) - self._at < _LOOKAHEAD:
                self._read_more()
            if not (skipped := next(_BETWEEN_VALUES.finditer(self._text, self._at))[0]):
                return closed
            closed += skipped.count("]")
            if "\n" in skipped:
                self.indent = len(skipped.rpartition("\n")[2])
            self._move_to(self._at + len(skipped))

    def enter_list(self, is_part: Callable[[Any], bool]) -> bool:
        if not (opening := _LIST_OF_CONTAINERS.match(self._text, self._at)):
            return False
        try:
            if self._text[opening.end()] == "{" and is_part(self._decode(len(opening[0]))[0]):
                return False
        except InvalidInput:
            pass  # It is reported as the list's first item.
        self._move_to(self._at + 1)
        return True

    def take_value(self) -> Any:
        if self._text[self._at] not in "[{":
            found = self._text[self._at : self._at + 30].partition("\n")[0]
            raise InvalidInput(f"expected a JSON object at {found!r}")
        value, end = self._decode()
        if self._text.find(_UNDECODED, self._at, end) >= 0:
            raise InvalidInput(f"not {self._file.encoding} text: save the file as UTF-8, or name its encoding")
        self._move_to(end)
        return value

    def skip_value(self) -> bool:
        """Whether anything follows it."""
        next_start = re.compile(rf"\n[ \t]{{0,{min(self.indent, _LOOKAHEAD - 2)}}}[^\s\]}}]")
        while not (found := next_start.search(self._text, self._at)):
            self._move_to(max(self._at, len(self._text) - _LOOKAHEAD))
            if not self._read_more():
                return False
        self._move_to(found.start())
        return True

    def _decode(self, offset: int = 0) -> tuple[Any, int]:
        """Looks at a window that grows, so that the time is linear in the value's length, whatever is held."""
        size = _CHUNK
        while True:
            while len(self._text) - self._at < size and self._read_more():
                pass
            window = self._text[self._at : self._at + size]
            if cut := limits.value_limit_offset(window, limits.MAX_ROW_VALUES):
                window, size = window[:cut], cut
            try:
                value, end = _DECODER.raw_decode(window, offset)
                return value, self._at + end
            except RecursionError:
                raise InvalidInput("nested too deeply") from None
            except json.JSONDecodeError as error:
                is_at_the_edge = error.msg.startswith("Unterminated") or size - error.pos < _LONGEST_TOKEN
                if len(window) < size or not is_at_the_edge:
                    found = window[error.pos : error.pos + 30].partition("\n")[0]
                    where = repr(found) if found else "the end of the line"
                    where += f" on line {self.line + error.lineno - 1}" if error.lineno > 1 else ""
                    raise InvalidInput(f"not valid JSON: {error.msg.removesuffix(' at')} at {where}") from None
            if cut:
                raise InvalidInput(f"over {limits.MAX_ROW_VALUES:,} values")
            if size == MAX_VALUE_CHARACTERS:
                raise InvalidInput(f"over {MAX_VALUE_CHARACTERS:,} characters")
            size = min(4 * size, MAX_VALUE_CHARACTERS)

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long value is copied only a few times."""
        held = len(self._text) - self._at
        more = self._file.read(max(_CHUNK, min(held, MAX_VALUE_CHARACTERS - held)))
        if more:
            self._text, self._at = self._text[self._at :] + more.replace("\0", r"\u0000"), 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._at, position)
        self._at = position
