"""Counts what a serialised message holds, before it is parsed.

Two bytes on the wire can become a record of hundreds, so a limit on bytes does not bound memory or time.
"""

from functools import cache
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from afm.core.errors import InvalidInput


class MessageSize(NamedTuple):
    fields: int
    """At any depth. Each item of a list or map is one, but a list of numbers is one in all."""
    numbers: int
    text_bytes: int


MESSAGE_LIMIT = MessageSize(fields=500_000, numbers=2**24, text_bytes=64 * 2**20)
PART_LIMIT = MessageSize(fields=100_000, numbers=2_200_000, text_bytes=16 * 2**20)
"""For what is later converted in one uninterrupted call: one prompt, or a message within one, such as a trajectory."""

_UNITS = ("fields and items", "numbers", "bytes of text")
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_CONTINUATION_BYTES = bytes(range(128, 256))


def require_within_limits(data: bytes, descriptor: Any) -> None:
    if len(data) > 2 * PART_LIMIT.fields:  # No field takes less than two bytes.
        try:
            has_numbers_of_its_own = bool(_layout(descriptor)[1])
            _count(data, 0, len(data), descriptor, PART_LIMIT if has_numbers_of_its_own else MESSAGE_LIMIT)
        except IndexError:
            raise DecodeError from None


def _count(data: bytes, at: int, end: int, descriptor: Any, limit: MessageSize) -> tuple[int, int, int]:
    parts, number_lists, texts = _layout(descriptor)
    most_fields, most_numbers, most_text = limit
    fields = numbers = text = 0
    while at < end:
        tag, at = _varint(data, at)
        number, wire_type = tag >> 3, tag & 7
        fields += 1
        if wire_type == _LENGTH_DELIMITED:
            length, start = _varint(data, at)
            at = start + length
            if number in texts:
                text += length
            elif number in parts:
                more = _count(data, start, at, parts[number], PART_LIMIT)
                fields, numbers, text = fields + more[0], numbers + more[1], text + more[2]
            elif number in number_lists:
                width = number_lists[number]
                numbers += length // width if width else len(data[start:at].translate(None, _CONTINUATION_BYTES))
        elif wire_type == _VARINT:
            _, at = _varint(data, at)
        elif wire_type in _FIXED_BYTES:
            at += _FIXED_BYTES[wire_type]
        else:
            raise DecodeError
        if fields > most_fields or numbers > most_numbers or text > most_text:
            field = descriptor.fields_by_number.get(number)
            excess = next(
                f"{most:,} {unit}"
                for has, most, unit in zip((fields, numbers, text), limit, _UNITS, strict=True)
                if has > most
            )
            raise InvalidInput(f"{f'{field.name}: ' if field else ''}One {descriptor.name} holds at most {excess}")
    return fields, numbers, text


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    if (byte := data[at]) < 128:
        return byte, at + 1
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, at + index + 1
    raise DecodeError


@cache
def _layout(descriptor: Any) -> tuple[dict[int, Any], dict[int, int], set[int]]:
    """By field number: the messages' types, the bytes of each item of a list of numbers (0 if they vary), the texts."""
    parts, number_lists = {}, {}
    for field in descriptor.fields:
        if field.message_type and not field.message_type.GetOptions().map_entry:
            parts[field.number] = field.message_type
        elif field.is_packed:
            number_lists[field.number] = {field.TYPE_FLOAT: 4, field.TYPE_DOUBLE: 8}.get(field.type, 0)
    return parts, number_lists, {field.number for field in descriptor.fields if field.type == field.TYPE_STRING}
