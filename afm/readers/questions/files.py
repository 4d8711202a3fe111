"""Finds a task file's rows, and does what needs the whole file: its limits, its unused columns and its choices."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path

from afm.core.errors import InvalidInput
from afm.core.records import digest_of
from afm.core.tasks import SOLUTION
from afm.readers import bfcl, choices, limits, webarena
from afm.readers.questions.columns import ColumnUse
from afm.readers.questions.options import ReadOptions
from afm.readers.questions.rows import BESIDE_THE_QUESTION, QuestionRow, read_question, source_named
from afm.readers.row import Row, parse_if_container
from afm.readers.row_files import read_rows
from afm.readers.squad import is_squad, squad_rows
from afm.readers.table import NoHeader
from afm.readers.text import reporting_memory_errors

MAX_TASKS = 2_000_000

_BYTES_BESIDE_TEXT = 1000  # Of a task in memory.


def task_files(path: Path, reading: ReadOptions) -> list[Path]:
    if not path.is_dir():
        if reading.include:
            raise InvalidInput(f"`include` names files in a folder, and {path} is not one")
        return [path]
    if not reading.include:
        raise InvalidInput(f"{path} is a folder: name the task files in it with `include`")
    present = sorted(file for file in path.iterdir() if file.is_file() and not file.name.startswith("."))
    found = {name: [file for file in present if fnmatchcase(file.name, name)] for name in reading.include}
    if missing := [name for name, files in found.items() if not files]:
        raise InvalidInput(f"{path} has no file named {missing[0]}")
    return sorted(set(chain(*found.values())))


def read_question_rows(
    path: Path, reading: ReadOptions, *, need_answers: bool = True, verifier: str | None = None
) -> Iterator[QuestionRow]:
    """`verifier` is the one that was chosen for the rows that name none, if one was."""
    entries = _unsettled_rows(path, reading, need_answers, verifier)
    with reporting_memory_errors(path):
        for entry in entries:
            yield from _settled([entry, *entries], reading) if entry.unsettled else [_with_id(entry)]


def _unsettled_rows(
    path: Path, reading: ReadOptions, need_answers: bool, verifier: str | None
) -> Iterator[QuestionRow]:
    entry, columns = None, ColumnUse()
    found: set[tuple[str, str]] = set()
    room = max_bytes = limits.max_task_bytes()
    for number, row in enumerate(_question_rows(path, reading), 1):
        if number > MAX_TASKS:
            raise InvalidInput(f"{path} has more than {MAX_TASKS:,} tasks")
        try:
            entry = read_question(row, reading, need_answers, verifier)
        except InvalidInput as error:
            raise InvalidInput(f"{row.place}: {str(error).removeprefix(f'{row.place}: ')}") from None
        columns.add(entry)
        found.update(("tag", key) for key in entry.keyed_tags)
        found.update((purpose, reading.optional_keys[purpose]) for purpose in entry.keyed_texts)
        # With no need of answers, as in inference, rows are kept whole, and so are those that wait to be settled.
        kept = [entry.fields["question"], *entry.fields["answers"], *entry.keyed_texts.values()]
        kept += [repr(entry.fields[name]) for name in BESIDE_THE_QUESTION if name in entry.fields]
        kept += [] if need_answers and not entry.unsettled else row.values.values()
        if (room := room - _BYTES_BESIDE_TEXT - sum(map(sys.getsizeof, kept))) < 0:
            raise InvalidInput(f"{row.place}: the tasks take over a third of memory, {max_bytes:,} bytes")
        yield entry
    if entry and reading.answer_key and not columns.has_used(reading.answer_key):
        entry.row.required(reading.answer_key)
    named = [*(("tag", key) for key in reading.tag_keys), *reading.optional_keys.items()]
    if entry and (missing := [pair for pair in named if pair not in found]):
        purpose, absent = missing[0]
        keys = ", ".join(key[:40] for key in list(entry.row.values)[:20])
        raise InvalidInput(f"{path}: no row has a value for the {purpose} key {absent!r}; its keys are: {keys}")
    columns.warn_of_unused(path)


def _settled(entries: list[QuestionRow], reading: ReadOptions) -> Iterator[QuestionRow]:
    answered = [entry.unsettled for entry in entries if entry.unsettled]
    is_mmlu = reading.presets_verifier == "choice"
    letters = choices.letters_of(answered, counts_from_0=is_mmlu)
    for entry in entries:
        answers = [next(letters)] if entry.unsettled else entry.fields["answers"]
        yield _with_id(replace(entry, fields=entry.fields | {"answers": answers}, unsettled=None))


def _with_id(entry: QuestionRow) -> QuestionRow:
    """An id made from the content stays the same when rows are added or moved, and whatever keys give its labels."""
    given = entry.fields.pop("id")
    asked = {name: value for name, value in entry.fields.items() if name not in BESIDE_THE_QUESTION}
    if environment := entry.fields.get("environment"):
        asked |= {"environment": environment.model_dump(), "metadata": entry.fields.get("metadata")}
    if remembered := entry.fields.get("remembered"):
        asked["remembered"] = remembered
    entry.fields["id"] = given or digest_of(asked)[:16]
    if entry.keyed_tags:
        entry.fields["tags"] += [tag for tag in entry.tags_from_keys if tag not in entry.fields["tags"]]
    if source := entry.keyed_texts.get("source"):
        entry.fields["source"] = source_named(source)
    if solution := entry.keyed_texts.get("solution"):
        entry.fields["metadata"] = entry.fields.get("metadata", {}) | {SOLUTION: solution}
    return entry


def file_rows(path: Path, reading: ReadOptions) -> Iterator[Row]:
    keys = (*reading.question_keys, "question_content", "messages", "start_url", *choices.QUESTION_KEYS)
    try:
        yield from read_rows(path, keys, reading.encoding, reading.sheets)
    except NoHeader:  # An environment may ask the question. These words come second, since a note can hold them too.
        keys = ("environment", "FAIL_TO_PASS", *("metadata", "seed") * bool(reading.default_environment))
        yield from read_rows(path, keys, reading.encoding, reading.sheets)


def _question_rows(path: Path, reading: ReadOptions) -> Iterator[Row]:
    """A row that only wraps a list of questions gives those."""
    question_keys, rows = reading.question_keys, file_rows(path, reading)
    for row in rows:
        if bfcl.is_bfcl(row) or (reading.presets_verifier == "calls" and not row.has("messages")):
            yield from bfcl.as_task_rows(path, chain([row], rows))
            return
        if webarena.is_webarena(row) and not row.peek(*question_keys):
            yield from webarena.as_task_rows(path, chain([row], rows))
            return
        lists = [value for value in row.values.values() if value and isinstance(value, list)]
        if is_squad(row):
            yield from squad_rows(row)
        elif len(lists) == 1 and isinstance(lists[0][0], dict) and not _asks_itself(row, question_keys):
            wrapped = [Row(f"{row.place}, item {number}", item) for number, item in enumerate(lists[0], 1)]
            are_rows = all(isinstance(item, dict) for item in lists[0])
            yield from wrapped if are_rows and wrapped[0].peek(*question_keys, "messages") else [row]
        else:
            yield row


def _asks_itself(row: Row, question_keys: tuple[str, ...]) -> bool:
    if any(map(row.has, question_keys)):
        return True
    messages = parse_if_container(row.peek("messages"))
    return isinstance(messages, list) and any(isinstance(one, dict) and "role" in one for one in messages)
