"""Reads the questions of a file in any layout, each with whatever else its row says."""

import logging
import re
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from string import ascii_uppercase
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from afm.core.errors import InvalidInput
from afm.core.messages import Message, question_in
from afm.core.records import (
    MAX_ANSWER_CHARACTERS,
    MAX_TEXT_CHARACTERS,
    Label,
    Spec,
    digest_of,
    is_empty,
    validated,
)
from afm.core.rubric import read_rubric
from afm.core.tasks import Task
from afm.ports.reward import VERIFIERS_WITH_ANSWERS, is_installed, unless_replaced
from afm.readers import bfcl, choices, conversations, limits
from afm.readers.calls import ANY_CALL, call_answers, is_list_of_calls
from afm.readers.layouts import ID_KEYS, LEVEL_KEYS, QUESTION_KEYS, Fields, answer_keys_of, layout_of, preset_named
from afm.readers.row import Row, parse_if_container, texts_of
from afm.readers.row_files import read_rows
from afm.readers.squad import is_squad, squad_rows
from afm.readers.text import reporting_memory_errors

MAX_TASKS = 2_000_000

_BYTES_BESIDE_TEXT = 1000  # Of a task in memory.
_BESIDE_THE_QUESTION = ("messages", "tools", "verifier", "metadata")
_OPTIONAL_COLUMNS = (*_BESIDE_THE_QUESTION, "rubric")
_UNREAD_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content)["']\s*:.*["']role["']|\s*\[\s*\{\s*["']role["']""")

logger = logging.getLogger(__name__)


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
    include: tuple[Annotated[Label, Field(min_length=1)], ...] = Field(default=(), max_length=100, exclude_if=is_empty)
    """Where `file` is a folder, the names of the task files in it to read together. A name may hold `*` and `?`."""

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
    """What its layout calls for."""
    lists_answers: bool
    has_attachment: bool
    """A file or an image, which no model is shown."""
    unsettled: choices.AnsweredRow | None = None
    """A multiple-choice answer, until the rest of the file shows which letter it is."""
    needs_no_answer: bool = False
    unused_column: str = ""
    """Why a column with the name of a task's field is not used, if one is not."""

    @property
    def can_be_scored(self) -> bool:
        return bool(self.fields["answers"]) or self.needs_no_answer

    def task(self) -> Task:
        return validated(Task, self.fields, self.row.place)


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
    entry, has_answers = None, False
    warned: set[str] = set()
    room = max_bytes = limits.max_task_bytes()
    for number, row in enumerate(_question_rows(path, reading), 1):
        if number > MAX_TASKS:
            raise InvalidInput(f"{path} has more than {MAX_TASKS:,} tasks")
        try:
            entry = _read_with_usable_columns(row, reading, need_answers, verifier)
        except InvalidInput as error:
            raise InvalidInput(f"{row.place}: {str(error).removeprefix(f'{row.place}: ')}") from None
        if (columns := entry.unused_column.partition(" not used")[0]) and columns not in warned:
            warned.add(columns)
            logger.warning("%s: %s", row.place, entry.unused_column)
        has_answers = has_answers or bool(entry.fields["answers"] or entry.unsettled)
        # With no need of answers, as in inference, rows are kept whole, and so are those that wait to be settled.
        kept = [entry.fields["question"], *entry.fields["answers"]]
        kept += [repr(entry.fields[name]) for name in _BESIDE_THE_QUESTION if name in entry.fields]
        kept += [] if need_answers and not entry.unsettled else row.values.values()
        if (room := room - _BYTES_BESIDE_TEXT - sum(map(sys.getsizeof, kept))) < 0:
            raise InvalidInput(f"{row.place}: the tasks take over a third of memory, {max_bytes:,} bytes")
        yield entry
    if entry and reading.answer_key and not has_answers:
        entry.row.required(reading.answer_key)


def _settled(entries: list[QuestionRow], reading: ReadOptions) -> Iterator[QuestionRow]:
    answered = [entry.unsettled for entry in entries if entry.unsettled]
    is_mmlu = _presets_verifier(reading) == "choice"
    letters = choices.letters_of(answered, counts_from_0=is_mmlu)
    for entry in entries:
        answers = [next(letters)] if entry.unsettled else entry.fields["answers"]
        yield _with_id(replace(entry, fields=entry.fields | {"answers": answers}, unsettled=None))


def _with_id(entry: QuestionRow) -> QuestionRow:
    """An id made from the content stays the same when rows are added or moved."""
    given = entry.fields.pop("id")
    asked = {name: value for name, value in entry.fields.items() if name not in _BESIDE_THE_QUESTION}
    entry.fields["id"] = given or digest_of(asked)[:16]
    return entry


def file_rows(path: Path, reading: ReadOptions) -> Iterator[Row]:
    keys = (*reading.question_keys, "question_content", "messages", *choices.QUESTION_KEYS)
    return read_rows(path, keys, reading.encoding)


def _question_rows(path: Path, reading: ReadOptions) -> Iterator[Row]:
    """A row that only wraps a list of questions gives those."""
    question_keys, rows = reading.question_keys, file_rows(path, reading)
    for row in rows:
        if bfcl.is_bfcl(row) or (_presets_verifier(reading) == "calls" and not row.has("messages")):
            yield from bfcl.as_task_rows(path, chain([row], rows))
            return
        lists = [value for value in row.values.values() if value and isinstance(value, list)]
        if is_squad(row):
            yield from squad_rows(row)
        elif len(lists) == 1 and isinstance(lists[0][0], dict) and not _asks_itself(row, question_keys):
            wrapped = [Row(f"{row.place}, item {number}", item) for number, item in enumerate(lists[0], 1)]
            are_rows = all(isinstance(item, dict) for item in lists[0])
            yield from wrapped if are_rows and wrapped[0].first_of(*question_keys, "messages") else [row]
        else:
            yield row


def _asks_itself(row: Row, question_keys: tuple[str, ...]) -> bool:
    if any(map(row.has, question_keys)):
        return True
    messages = parse_if_container(row.first_of("messages"))
    return isinstance(messages, list) and any(isinstance(one, dict) and "role" in one for one in messages)


def _presets_verifier(reading: ReadOptions) -> str | None:
    return preset_named(reading.preset).verifier if reading.preset else None


def _read_with_usable_columns(row: Row, reading: ReadOptions, need_answers: bool, verifier: str | None) -> QuestionRow:
    """A row that is a whole task without its optional columns is never refused for them: they may be mere notes."""

    def read(*without: str) -> QuestionRow:
        entry = _read_question(row.without(*without), reading, need_answers, verifier)
        if beside := {name: entry.fields[name] for name in _BESIDE_THE_QUESTION if name in entry.fields}:
            validated(Task, {"id": "-", "question": "-", **beside})
        if (named := beside.get("verifier", verifier)) and named != verifier and not is_installed(named):
            raise InvalidInput(f"There is no verifier {named!r} on this machine")
        return replace(entry, row=row) if without else entry

    try:
        return read()
    except InvalidInput as error:
        problem = str(error)
    try:
        plain = read(*_OPTIONAL_COLUMNS)
    except InvalidInput:  # They are part of the task. Only the reward service can say that a verifier is unknown.
        return _read_question(row, reading, need_answers, verifier)
    present = [name for name in _OPTIONAL_COLUMNS if row.has(name)]
    for name in present:
        with suppress(InvalidInput):
            return replace(read(name), unused_column=f"`{name}` is not used. {problem}")
    return replace(plain, unused_column=f"`{'`, `'.join(present)}` are not used. {problem}")


def _read_question(row: Row, reading: ReadOptions, need_answers: bool, chosen_verifier: str | None) -> QuestionRow:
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
    asked = row.required(reading.question_key) if reading.question_key else own.get("question")
    question, messages, has_other_parts = _conversation_of(row, asked or (options and _stem_of(row)))
    beside = _fields_beside_the_question(
        row,
        chosen_verifier,
        lacks_answer=need_answers and not (own.get("answers") or options) and row.first_of(*answer_keys) in (None, ""),
    )
    named = beside.get("verifier") or chosen_verifier
    needs_no_answer = bool(named) and named not in VERIFIERS_WITH_ANSWERS
    if "answers" in own and not reading.answer_key:
        answers = own["answers"]
    elif options and options.marked:
        answers = list(options.marked)
    else:
        keys = (*keys_beside_options, *choices.ANSWER_KEYS) if options and not reading.answer_key else answer_keys
        answers = row.required(*keys) if need_answers and not needs_no_answer else row.first_of(*keys)
    source = own.get("source", row.first_of("source"))
    if isinstance(answers, dict) and "text" in answers:  # SQuAD as Hugging Face exports it.
        source = source or row.first_of("title")
    level = row.first_of(*LEVEL_KEYS)
    tags = [*texts_of(own.get("tags") or row.first_of("tags") or []), *_level_tags(level)]
    verifier = _presets_verifier(reading) or own.get("verifier", layout.verifier)
    is_about_tools = "tools" in beside or (row.has("tools", "messages") and answers == [])
    verifier = "calls" if is_about_tools and (answers == ANY_CALL or _expects_calls(answers)) else verifier
    if answers is None or (needs_no_answer and answers == ""):
        texts = []
    elif unless_replaced(named) == "calls" or (verifier == "calls" and (needs_no_answer or not named)):
        texts = call_answers(answers)
    else:
        texts = texts_of(_unwrapped(answers))
    _check_lengths(question, texts)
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
    if kept := conversations.with_question(messages, question):
        beside["messages"] = kept
    return QuestionRow(
        row,
        fields | beside,
        level,
        verifier,
        lists_answers=isinstance(answers, list) and not options,
        has_attachment=has_other_parts or bool(own.get("attachment")),
        unsettled=unsettled,
        # An empty list of answers marks a question as unanswerable, unless its own row says how to score it.
        needs_no_answer=needs_no_answer and (answers != [] or "verifier" in beside),
        unused_column=_unused_column(row, messages),
    )


def _conversation_of(row: Row, asked: Any) -> tuple[Any, tuple[Message, ...], bool]:
    """The question, the messages that end in it, and whether it has a part that is not text."""
    listed = row.first_of("messages")
    if listed and not (asked or row.first_of(*QUESTION_KEYS)):
        messages = conversations.messages_in(listed)
        return question_in(messages), messages, False
    asked = asked or _question_of(row)
    question, has_other_parts = _text_of(asked)
    if has_other_parts or not isinstance(question, str):
        return question, (), has_other_parts
    return question, conversations.messages_around(question, listed or asked), False


def _fields_beside_the_question(row: Row, chosen_verifier: str | None, *, lacks_answer: bool) -> Fields:
    verifier, metadata = conversations.verifier_of(row), conversations.metadata_of(row)
    rubric = row.first_of("rubric") or metadata.get("rubric")
    if rubric and (verifier == "judge" or (lacks_answer and not verifier and chosen_verifier in (None, "judge"))):
        verifier = "rubric"
    if unless_replaced(verifier or chosen_verifier) == "rubric":
        metadata["rubric"] = conversations.plain_json(rubric)
        read_rubric(metadata["rubric"])
    has_tools = conversations.lists_tools(row) or (
        row.first_of("tools") and not row.first_of(*QUESTION_KEYS) and row.has("messages")
    )
    fields = {"tools": conversations.tools_of(row) if has_tools else (), "verifier": verifier, "metadata": metadata}
    return {name: value for name, value in fields.items() if value}


def _expects_calls(answers: Any) -> bool:
    answers = parse_if_container(answers)
    return is_list_of_calls(answers) or (isinstance(answers, list) and all(map(is_list_of_calls, answers)))


def _unused_column(row: Row, messages: tuple[Message, ...]) -> str:
    listed = parse_if_container(row.first_of("messages"))
    if listed and not messages and not (isinstance(listed, list) and len(listed) == 1):
        return "`messages` is not used, because it does not end in the row's question"
    if parse_if_container(row.first_of("tools")) and not conversations.lists_tools(row):
        return "`tools` is not used, because it is not a list of functions with their names and parameters"
    return ""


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
