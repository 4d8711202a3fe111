"""Reads the questions of a file in any layout, each with whatever else its row says."""

import re
import sys
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any, Self

from pydantic import model_validator

from afm.core.errors import InvalidInput
from afm.core.records import MAX_ANSWER_CHARACTERS, MAX_TEXT_CHARACTERS, Label, Spec, digest_of, validated
from afm.core.tasks import Task
from afm.readers import choices, limits
from afm.readers.layouts import ID_KEYS, LEVEL_KEYS, QUESTION_KEYS, Fields, answer_keys_of, layout_of, preset_named
from afm.readers.row import Row, parse_if_container, texts_of
from afm.readers.row_files import read_rows
from afm.readers.squad import is_squad, squad_rows
from afm.readers.text import reporting_memory_errors

MAX_TASKS = 2_000_000

_BYTES_BESIDE_TEXT = 1000  # Of a task in memory.
_UNREAD_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content)["']\s*:.*["']role["']|\s*\[\s*\{\s*["']role["']""")


class ReadOptions(Spec):
    """Options that say how to read a task file."""

    preset: Label | None = None
    """The name of a known benchmark, such as `gaia` or `gsm8k`. It selects that benchmark's field names and
    verifier."""
    question_key: Label | None = None
    """The field of each row that holds the question, if it is not found automatically. Write `a.b` for a nested
    field."""
    answer_key: Label | None = None
    """The field of each row that holds the correct answers, if it is not found automatically."""
    encoding: Label | None = None
    """The text encoding of the task file, such as `cp1252`. It is needed only if the file is not Unicode."""

    @model_validator(mode="after")
    def _names_are_known(self) -> Self:
        try:
            "text".encode(self.encoding or "utf-8")
            if self.preset:
                preset_named(self.preset)
        except (InvalidInput, LookupError) as error:
            raise ValueError(str(error)) from None
        return self

    @property
    def question_keys(self) -> tuple[str, ...]:
        return (self.question_key,) if self.question_key else QUESTION_KEYS


@dataclass(frozen=True)
class QuestionRow:
    row: Row
    fields: Fields
    """Those of a task. There may be no answers."""
    level: Any
    verifier: str
    lists_answers: bool
    has_attachment: bool
    """A file or an image, which no model is shown."""
    unsettled: choices.AnsweredRow | None = None
    """A multiple-choice answer, until the rest of the file shows which letter it is."""

    def task(self) -> Task:
        return validated(Task, self.fields, self.row.place)


def read_question_rows(path: Path, reading: ReadOptions, *, need_answers: bool = True) -> Iterator[QuestionRow]:
    entries = _unsettled_rows(path, reading, need_answers)
    with reporting_memory_errors(path):
        for entry in entries:
            yield from _settled([entry, *entries], reading) if entry.unsettled else [_with_id(entry)]


def _unsettled_rows(path: Path, reading: ReadOptions, need_answers: bool) -> Iterator[QuestionRow]:
    entry, has_answers = None, False
    room = max_bytes = limits.max_task_bytes()
    for number, row in enumerate(_question_rows(path, reading), 1):
        if number > MAX_TASKS:
            raise InvalidInput(f"{path} has more than {MAX_TASKS:,} tasks")
        try:
            entry = _read_question(row, reading, need_answers)
        except InvalidInput as error:
            raise InvalidInput(f"{row.place}: {str(error).removeprefix(f'{row.place}: ')}") from None
        has_answers = has_answers or bool(entry.fields["answers"] or entry.unsettled)
        # With no need of answers, as in inference, rows are kept whole, and so are those that wait to be settled.
        kept = [entry.fields["question"], *entry.fields["answers"]]
        kept += [] if need_answers and not entry.unsettled else row.values.values()
        if (room := room - _BYTES_BESIDE_TEXT - sum(map(sys.getsizeof, kept))) < 0:
            raise InvalidInput(f"{row.place}: the tasks take over a third of memory, {max_bytes:,} bytes")
        yield entry
    if entry and reading.answer_key and not has_answers:
        entry.row.required(reading.answer_key)


def _settled(entries: list[QuestionRow], reading: ReadOptions) -> Iterator[QuestionRow]:
    answered = [entry.unsettled for entry in entries if entry.unsettled]
    is_mmlu = bool(reading.preset and preset_named(reading.preset).verifier == "choice")
    letters = choices.letters_of(answered, counts_from_0=is_mmlu)
    for entry in entries:
        answers = [next(letters)] if entry.unsettled else entry.fields["answers"]
        yield _with_id(replace(entry, fields=entry.fields | {"answers": answers}, unsettled=None))


def _with_id(entry: QuestionRow) -> QuestionRow:
    """An id made from the content stays the same when rows are added or moved."""
    entry.fields["id"] = entry.fields.pop("id") or digest_of(entry.fields)[:16]
    return entry


def file_rows(path: Path, reading: ReadOptions) -> Iterator[Row]:
    return read_rows(path, (*reading.question_keys, "question_content", *choices.QUESTION_KEYS), reading.encoding)


def _question_rows(path: Path, reading: ReadOptions) -> Iterator[Row]:
    """A row that only wraps a list of questions gives those."""
    question_keys = reading.question_keys
    for row in file_rows(path, reading):
        lists = [value for value in row.values.values() if value and isinstance(value, list)]
        if is_squad(row):
            yield from squad_rows(row)
        elif len(lists) == 1 and isinstance(lists[0][0], dict) and not any(map(row.has, question_keys)):
            wrapped = [Row(f"{row.place}, item {number}", item) for number, item in enumerate(lists[0], 1)]
            holds_questions = all(isinstance(item, dict) for item in lists[0]) and wrapped[0].first_of(*question_keys)
            yield from wrapped if holds_questions else [row]
        else:
            yield row


def _read_question(row: Row, reading: ReadOptions, need_answers: bool) -> QuestionRow:
    layout = layout_of(row, reading.preset)
    try:
        own = layout.fields(row)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InvalidInput(f"{row.place}: does not have the benchmark's layout: {error}") from None
    answer_keys = (reading.answer_key,) if reading.answer_key else answer_keys_of(row)
    # Beside options, `a` is the first of them.
    keys_beside_options = tuple(key for key in answer_keys if key != "a" or reading.answer_key)
    open_answer = row.first_of(*(key for key in keys_beside_options if key not in choices.ANSWER_KEYS))
    options = choices.options_of(row, open_answer) if layout.reads_options else None
    if reading.question_key:
        question = row.required(reading.question_key)
    else:
        question = own.get("question") or (options and _stem_of(row)) or _question_of(row)
    question, has_other_parts = _text_of(question)
    if "answers" in own and not reading.answer_key:
        answers = own["answers"]
    elif options and options.marked:
        answers = list(options.marked)
    else:
        keys = (*keys_beside_options, *choices.ANSWER_KEYS) if options and not reading.answer_key else answer_keys
        answers = row.required(*keys) if need_answers else row.first_of(*keys)
    source = own.get("source", row.first_of("source"))
    if isinstance(answers, dict) and "text" in answers:  # SQuAD as Hugging Face exports it.
        source = source or row.first_of("title")
    level = row.first_of(*LEVEL_KEYS)
    tags = [*texts_of(own.get("tags") or row.first_of("tags") or []), *_level_tags(level)]
    texts = [] if answers is None else texts_of(_unwrapped(answers))
    _check_lengths(question, texts)
    verifier = preset_named(reading.preset).verifier if reading.preset else own.get("verifier", layout.verifier)
    question, texts, unsettled = _stripped(question), list(map(_stripped, texts)), None
    if options and question:
        passage = choices.passage_of(row)
        question = question if passage in question else f"{passage}\n\n{question}"
        if not (options.are_in(question) and all(text in list(ascii_uppercase) for text in texts)):
            question = options.shown_under(question)
        unsettled = choices.AnsweredRow(row, options, texts) if any(texts) else None
        verifier = "choice"
    elif layout.reads_options and not options:
        choices.refuse_unread_options(row, question)
        if verifier == "choice":
            raise InvalidInput("has no choices")
    fields = {
        "question": question,
        "answers": texts,
        "tags": list(map(_label, tags)),
        "source": _label(source) if isinstance(source, str) else "",
        "needs": texts_of(row.first_of("needs") or []),
        "id": _stripped(own.get("id") or row.first_of(*ID_KEYS)),
    }
    has_attachment = has_other_parts or bool(own.get("attachment"))
    return QuestionRow(
        row, fields, level, verifier, isinstance(answers, list) and not options, has_attachment, unsettled
    )


def _check_lengths(question: Any, answers: list[Any]) -> None:
    """Before either is copied."""
    if not isinstance(question, str):
        raise InvalidInput("question: Must be text, or a list of chat messages with one of the user's")
    if len(question) > 2 * MAX_TEXT_CHARACTERS:
        raise InvalidInput(f"question: over {MAX_TEXT_CHARACTERS:,} characters")
    if sum(len(answer) for answer in answers if isinstance(answer, str)) > MAX_ANSWER_CHARACTERS:
        raise InvalidInput(f"answers: over {MAX_ANSWER_CHARACTERS:,} characters")


def _stem_of(row: Row) -> Any:
    return row.first_of("question.stem") or (not row.first_of(*QUESTION_KEYS) and row.first_of(*choices.QUESTION_KEYS))


def _question_of(row: Row) -> Any:
    """In Alpaca's layout, `input` is what the instruction is about."""
    question, subject = row.required(*QUESTION_KEYS), row.first_of("input")
    is_alpaca = isinstance(question, str) and question is row.first_of("instruction") and isinstance(subject, str)
    return f"{question.strip()}\n\n{subject.strip()}" if is_alpaca else question


def _unwrapped(answers: Any) -> list[Any]:
    """The texts in SQuAD's and TriviaQA's objects. Any other object, such as a task's tests, stays whole."""
    found = []
    for answer in answers if isinstance(answers, list) else [answers]:
        if isinstance(answer, dict) and "text" in answer:
            found += texts_of(answer["text"])
        elif isinstance(answer, dict) and "value" in answer and ("aliases" in answer or len(answer) == 1):
            found += [answer["value"], *texts_of(answer.get("aliases") or [])]
        else:
            found.append(answer)
    return found


def _text_of(question: Any) -> tuple[Any, bool]:
    """Of a list of chat messages, the user's last. Also whether it has a part that is not text, such as an image."""
    items = parse_if_container(question)
    items = [items] if isinstance(items, dict) and "role" in items else items
    if isinstance(items, str) and _UNREAD_MESSAGES.match(items[:100_000]) and items.rstrip().endswith("}]"):
        raise InvalidInput("question: its chat messages are kept in a text that is not valid JSON")
    if not (items and isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        return question, False
    said = [item for item in items if item.get("role", item.get("from")) in ("user", "human")]
    content = said[-1].get("content", said[-1].get("value")) if said else items
    if isinstance(content, str):
        parts = parse_if_container(content)
        return _joined(parts) if _are_parts(parts) else (content, False)
    return _joined(content) if _are_parts(content) else (question, False)


def _are_parts(value: Any) -> bool:
    if not (isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)):
        return False
    return any(map(_is_text_part, value))


def _is_text_part(part: dict[str, Any]) -> bool:
    return part["type"] in ("text", "input_text") and isinstance(part.get("text"), str)


def _joined(parts: list[dict[str, Any]]) -> tuple[str, bool]:
    texts = [part["text"] for part in parts if _is_text_part(part)]
    return "\n".join(texts), len(texts) < len(parts)


def _level_tags(level: Any) -> list[str]:
    if not (isinstance(level, str) and level):
        return []
    return ["level " + re.sub(r"^level\s*|(?<=\d)\.0+$", "", level.strip().lower())]


def _stripped(value: Any) -> Any:
    return value.strip() if isinstance(value, str) else value


def _label(value: Any) -> Any:
    return unicodedata.normalize("NFKC", value).strip() if isinstance(value, str) else value
