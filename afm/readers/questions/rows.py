"""Reads one row as a question with its answers, tags, tools and verifier."""

import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from string import ascii_uppercase
from typing import Any

from afm.core.errors import InvalidInput
from afm.core.memory import RECALL
from afm.core.records import MAX_ANSWER_CHARACTERS, digest_of, validated
from afm.core.rubric import read_rubric
from afm.core.tasks import Task, TaskEnvironment
from afm.core.workspace import WORKSPACE
from afm.ports.reward import VERIFIERS_WITH_ANSWERS, is_installed, unless_replaced
from afm.readers import choices, conversations
from afm.readers.calls import call_answers, expects_calls
from afm.readers.environments import environment_of
from afm.readers.layouts import ID_KEYS, LEVEL_KEYS, QUESTION_KEYS, Fields, answer_keys_of, layout_of
from afm.readers.questions.asked import Asked, asked_in, stem_of
from afm.readers.questions.options import ReadOptions
from afm.readers.row import Row, normalised_key, parse_if_container, texts_of
from afm.readers.workspaces.swe_bench import is_swe_bench, swe_bench_fields

BESIDE_THE_QUESTION = ("messages", "tools", "verifier", "metadata", "remembered")

_OPTIONAL_COLUMNS = ("messages", "tools", "verifier", "metadata", "rubric")
_LONGEST_SOURCE = 100
_SAYS_NOTHING_ALONE = re.compile(r"[-+\d.,%]+|yes|no|true|false|[xyn]", re.IGNORECASE)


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
    unusable: dict[str, str] = field(default_factory=dict)
    """What to say of each column that has the name of a task's field, and is not used as one."""
    keyed_tags: dict[str, list[str]] = field(default_factory=dict)
    """For each tag key under which the row has a value."""
    keyed_texts: dict[str, str] = field(default_factory=dict)
    """The row's context, source and solution, where an option names their key and the row has a value under it."""

    @property
    def tags_from_keys(self) -> list[str]:
        return list(dict.fromkeys(chain(*self.keyed_tags.values())))

    @property
    def can_be_scored(self) -> bool:
        return bool(self.fields["answers"]) or self.needs_no_answer

    def task(self) -> Task:
        return validated(Task, self.fields, self.row.place)


def read_question(row: Row, reading: ReadOptions, need_answers: bool, verifier: str | None) -> QuestionRow:
    # With a key of the user's choice, or a question of its own, such a row is a plain question.
    is_repository = is_swe_bench(row) and not (
        reading.question_key or reading.answer_key or row.peek(*QUESTION_KEYS, "messages")
    )
    try:
        environment = environment_of(row, reading.default_environment or WORKSPACE * is_repository)
    except InvalidInput as error:
        entry = _read_beside_a_note(row, reading, need_answers, verifier, str(error))
    else:
        if environment and is_repository:
            tags = [*map(_label, texts_of(row.first_of("tags") or [])), environment.name]
            fields = swe_bench_fields(row) | {"environment": environment, "tags": tags}
            entry = QuestionRow(row, fields, None, "exact", False, False, needs_no_answer=True)
        elif environment:
            entry = _read_in_environment(row, reading, verifier, environment)
        else:
            entry = _read_with_usable_columns(row, reading, need_answers, verifier)
    entry.keyed_tags.update({key: found for key in reading.tag_keys if (found := _tags_under(key, entry.row))})
    entry.keyed_texts.update(
        {purpose: text for purpose, key in reading.optional_keys.items() if (text := _text_under(key, entry.row))}
    )
    if (context := entry.keyed_texts.get("context")) and (entry.fields["question"] or "environment" in entry.fields):
        _put_before_the_question(context, entry.fields)
    return entry


def _put_before_the_question(context: str, fields: Fields) -> None:
    """A line break that only this file's questions had would tell a model which file a question is from."""
    if not fields["question"].startswith(context):  # As that of a multiple-choice row may already.
        gap = "\n\n" if "\n" in context else " "
        fields["question"] = f"{context}{gap}{fields['question']}".strip()
        if "messages" in fields:
            fields["messages"] = conversations.with_question(fields["messages"], fields["question"])


def source_named(value: str) -> str:
    """A long value, such as a passage, is named by its start and its digest."""
    label = " ".join(_label(value).split())
    return label if len(label) <= _LONGEST_SOURCE else f"{label[: _LONGEST_SOURCE - 17]}…{digest_of(label)[:16]}"


def _read_beside_a_note(
    row: Row, reading: ReadOptions, need_answers: bool, verifier: str | None, problem: str
) -> QuestionRow:
    """A column `environment` that names none may be a note, such as `staging`, if the row is a task without it."""
    if not reading.default_environment:
        with suppress(InvalidInput):
            entry = _read_with_usable_columns(row, reading, need_answers, verifier)
            is_a_tag = "environment" in map(normalised_key, reading.tag_keys)
            return (
                entry
                if is_a_tag
                else replace(entry, unusable=entry.unusable | {"environment": f"is not used. {problem}"})
            )
    raise InvalidInput(f"environment: {problem}")


def _read_in_environment(
    row: Row, reading: ReadOptions, verifier: str | None, environment: TaskEnvironment
) -> QuestionRow:
    """It needs no answer, and no question. Its environment's name is one of its tags."""
    entry = _read_question(row, reading, False, verifier, needs_question=False)
    tags = list(dict.fromkeys([*entry.fields["tags"], environment.name]))
    answers = [answer for answer in entry.fields["answers"] if answer != ""]
    fields = entry.fields | {"environment": environment, "tags": tags, "answers": answers}
    return replace(entry, fields=fields, needs_no_answer=True)


def _read_with_usable_columns(row: Row, reading: ReadOptions, need_answers: bool, verifier: str | None) -> QuestionRow:
    """A row that is a whole task without its optional columns is never refused for them: they may be mere notes."""

    def read(*without: str) -> QuestionRow:
        entry = _read_question(row.without(*without), reading, need_answers, verifier)
        if beside := {name: entry.fields[name] for name in BESIDE_THE_QUESTION if name in entry.fields}:
            validated(Task, {"id": "-", "question": "-", **beside})
        if (named := beside.get("verifier", verifier)) and named != verifier and not is_installed(named):
            raise InvalidInput(f"There is no verifier {named!r} on this machine")
        return replace(entry, row=replace(row, used_keys=entry.row.used_keys)) if without else entry

    try:
        return read()
    except InvalidInput as error:
        reason = f"is not used. {str(error).removeprefix(f'{row.place}: ')}"
    try:
        plain = read(*_OPTIONAL_COLUMNS)
    except InvalidInput:  # They are part of the task. Only the reward service can say that a verifier is unknown.
        return _read_question(row, reading, need_answers, verifier)
    present = [name for name in _OPTIONAL_COLUMNS if row.has(name)]
    for name in present:
        with suppress(InvalidInput):
            return replace(read(name), unusable={name: reason})
    return replace(plain, unusable=dict.fromkeys(present, reason))


def _read_question(
    row: Row, reading: ReadOptions, need_answers: bool, chosen_verifier: str | None, *, needs_question: bool = True
) -> QuestionRow:
    layout = layout_of(row, reading.preset)
    try:
        own = layout.fields(row)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InvalidInput(f"{row.place}: does not have the benchmark's layout: {error}") from None
    answer_keys = (reading.answer_key,) if reading.answer_key else answer_keys_of(row)
    # Beside options, `a` is the first of them.
    keys_beside_options = tuple(key for key in answer_keys if key != "a" or reading.answer_key)
    open_answer = row.peek(*(key for key in keys_beside_options if key not in choices.ANSWER_KEYS))
    options = choices.options_of(row, open_answer) if layout.reads_options else None
    given = row.required(reading.question_key) if reading.question_key else own.get("question")
    is_asked = needs_question or given or row.peek(*QUESTION_KEYS, "messages")
    asked = asked_in(row, given or (options and stem_of(row))) if is_asked else Asked("")
    beside = _fields_beside_the_question(
        row,
        chosen_verifier,
        lacks_answer=need_answers and not (own.get("answers") or options) and row.peek(*answer_keys) in (None, ""),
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
    source = own["source"] if "source" in own else _source_of(row)
    if isinstance(answers, dict) and "text" in answers:  # SQuAD as Hugging Face exports it.
        source = source or row.first_of("title")
    level = row.first_of(*LEVEL_KEYS)
    tags = [*texts_of(own.get("tags") or row.first_of("tags") or []), *_level_tags(level)]
    verifier = reading.presets_verifier or own.get("verifier", layout.verifier)
    is_about_tools = "tools" in beside or (row.has("tools", "messages") and parse_if_container(answers) == [])
    verifier = "calls" if is_about_tools and expects_calls(answers) else verifier
    if answers is None or (needs_no_answer and answers == ""):
        texts = []
    elif unless_replaced(named) == "calls" or (verifier == "calls" and (needs_no_answer or not named)):
        texts = call_answers(answers)
    else:
        texts = texts_of(_unwrapped(answers))
    if sum(len(text) for text in texts if isinstance(text, str)) > MAX_ANSWER_CHARACTERS:  # Before they are copied.
        raise InvalidInput(f"answers: over {MAX_ANSWER_CHARACTERS:,} characters")
    question, texts, unsettled = asked.question.strip(), list(map(_stripped, texts)), None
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
    needs = texts_of(row.first_of("needs") or [])
    fields = {
        "question": question,
        "answers": texts,
        "tags": list(map(_label, tags)),
        "source": _label(source) if isinstance(source, str) else "",
        "needs": [*needs, RECALL] if "remembered" in beside and RECALL not in needs else needs,
        "id": _stripped(own.get("id") or row.first_of(*ID_KEYS)),
    }
    if kept := conversations.with_question(asked.messages, question):
        beside["messages"] = kept
    return QuestionRow(
        row,
        fields | beside,
        level,
        verifier,
        lists_answers=isinstance(answers, list) and not options,
        has_attachment=asked.has_attachment or bool(own.get("attachment")),
        unsettled=unsettled,
        # An empty list of answers marks a question as unanswerable, unless its own row says how to score it.
        needs_no_answer=needs_no_answer and (answers != [] or "verifier" in beside),
        unusable=_unusable_columns(row, asked),
    )


def _fields_beside_the_question(row: Row, chosen_verifier: str | None, *, lacks_answer: bool) -> Fields:
    verifier, metadata = conversations.verifier_of(row), conversations.metadata_of(row)
    rubric = row.peek("rubric") or metadata.get("rubric")
    if rubric and (verifier == "judge" or (lacks_answer and not verifier and chosen_verifier in (None, "judge"))):
        verifier = "rubric"
    if unless_replaced(verifier or chosen_verifier) == "rubric":
        row.use("rubric")
        metadata["rubric"] = conversations.plain_json(rubric)
        read_rubric(metadata["rubric"])
    has_tools = conversations.lists_tools(row) or (
        row.peek("tools") and not row.peek(*QUESTION_KEYS) and row.has("messages")
    )
    fields = {"tools": conversations.tools_of(row) if has_tools else (), "verifier": verifier, "metadata": metadata}
    if isinstance(remembered := parse_if_container(row.peek("remembered")), list):
        row.use("remembered")
        fields["remembered"] = texts_of(remembered)
    return {name: value for name, value in fields.items() if value}


def _unusable_columns(row: Row, asked: Asked) -> dict[str, str]:
    reasons = {}
    if asked.unused_messages == "messages":
        reasons["messages"] = "is not used, because it does not end in the row's question"
    elif asked.unused_messages:
        reasons[asked.unused_messages] = (
            "has several messages, and only the user's last is asked. To ask a conversation, write it in OpenAI's "
            "format, and end it where it is the assistant's turn"
        )
    if parse_if_container(row.peek("tools")) and not conversations.lists_tools(row):
        reasons["tools"] = "is not used, because it is not a list of functions with their names and parameters"
    if (remembered := parse_if_container(row.peek("remembered"))) and not isinstance(remembered, list):
        reasons["remembered"] = 'is not used, because it is not a list of notes, such as ["Lives in Oban."]'
    return reasons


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


def _source_of(row: Row) -> Any:
    return row.first_of("source") if isinstance(row.peek("source"), str) else ""


def _tags_under(key: str, row: Row) -> list[str]:
    """A number, a yes or a no gets its column's name, as in `priority 2`."""
    value = row.sheet if normalised_key(key) == "sheet" and not row.has(key) else row.first_of(key)
    texts = [_label(text) for text in texts_of(value) if text is not None]
    if not all(isinstance(text, str) for text in texts):
        raise InvalidInput(f"{key}: Must be a tag, or a list of tags")
    return [f"{key.lower()} {text}" if _SAYS_NOTHING_ALONE.fullmatch(text) else text for text in texts if text]


def _text_under(key: str, row: Row) -> str:
    """A list of texts, such as a solution's steps, gives a line for each."""
    value = row.first_of(key)
    listed = parse_if_container(value)
    lines = listed if isinstance(listed, list) and all(isinstance(line, str) for line in listed) else [value or ""]
    if not all(isinstance(line, str) for line in lines):
        raise InvalidInput(f"{key}: Must be a text, or a list of texts")
    return "\n".join(line.strip() for line in lines).replace("\r\n", "\n").strip()


def _level_tags(level: Any) -> list[str]:
    if not (isinstance(level, str) and level):
        return []
    return ["level " + re.sub(r"^level\s*|(?<=\d)\.0+$", "", level.strip().lower())]


def _stripped(value: Any) -> Any:
    return value.strip() if isinstance(value, str) else value


def _label(value: Any) -> Any:
    return unicodedata.normalize("NFKC", value).strip() if isinstance(value, str) else value
