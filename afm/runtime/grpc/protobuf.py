"""Converts between records and protobuf messages, which have the same field names.

A field that a message leaves unset takes the record's default. Records check their limits as they are
made, so every message is validated on its way in.
"""

from collections.abc import Callable, Iterable
from datetime import UTC
from functools import cache
from typing import Any

from google.protobuf.message import Message
from pydantic.alias_generators import to_snake

from afm.core.concurrency import until_cancelled
from afm.core.errors import InvalidInput
from afm.core.records import without_lone_surrogates

_TIMESTAMP = "google.protobuf.Timestamp"
_QUICK_VALUES = 10_000

Converter = Callable[[Any], Any]


def to_fields(values: Iterable[tuple[str, Any]], descriptor: Any) -> dict[str, Any]:
    """A message constructor's arguments, from a record or any other pairs of names and values."""
    fields = descriptor.fields_by_name
    return {name: _writer(fields[name])(value) for name, value in values if value is not None}


def from_message(message: Message) -> dict[str, Any]:
    """The fields that are set, for a record to validate once.

    A list of messages is converted as it is validated. So no item past the list's limit or its first error is looked
    at, and other threads can run between any two items.
    """
    return {field.name: _reader(field)(value) for field, value in message.ListFields()}


def has_many_values(value: object) -> bool:
    """Whether converting it takes more than a few milliseconds. A text is only copied, so it counts as one."""
    waiting, count = [value], 0
    while waiting and count <= _QUICK_VALUES:
        part = waiting.pop()
        if isinstance(part, tuple | list | dict):
            count += len(part)
            if hasattr(next(iter(part), None), "__pydantic_fields_set__"):
                waiting += part
        elif hasattr(part, "__pydantic_fields_set__"):  # Many times quicker than isinstance, for a record.
            count += len(vars(part))
            waiting += vars(part).values()
    return count > _QUICK_VALUES


@cache
def _writer(field: Any) -> Converter:
    if field.enum_type:
        numbers = {name: number for number, name in _enum_names(field.enum_type).items()}
        return _for_each(field, numbers.__getitem__)
    if field.message_type and field.message_type.full_name != _TIMESTAMP and not _is_map(field):
        return _for_each(field, lambda record: to_fields(vars(record).items(), field.message_type))
    if field.type == field.TYPE_STRING:
        # A record that was copied with changes has not been validated.
        return _for_each(field, without_lone_surrogates)
    return lambda value: value


@cache
def _reader(field: Any) -> Converter:
    if field.enum_type:
        names = _enum_names(field.enum_type)
        return _for_each(field, lambda number: names.get(number, number))
    if not field.message_type:
        # A slice is copied in C, twice as fast as the numbers can be iterated.
        return (lambda values: values[:]) if field.is_repeated else lambda value: value
    if field.message_type.full_name == _TIMESTAMP:
        return lambda timestamp: _time_of(timestamp, field.name)
    if _is_map(field):
        return dict
    return (lambda messages: map(from_message, until_cancelled(messages))) if field.is_repeated else from_message


def _time_of(timestamp: Any, name: str) -> Any:
    try:
        return timestamp.ToDatetime(UTC)
    except ValueError:
        raise InvalidInput(f"{name}: Must be a time in the years 1 to 9999") from None


def _for_each(field: Any, convert: Converter) -> Converter:
    return (lambda values: [convert(value) for value in values]) if field.is_repeated else convert


def _is_map(field: Any) -> bool:
    return bool(field.message_type.GetOptions().map_entry)


def _enum_names(enum: Any) -> dict[int, str]:
    prefix = f"{to_snake(enum.name)}_"
    return {value.number: value.name.lower().removeprefix(prefix) for value in enum.values}
