"""The ways in which model families write tool calls. A call that cannot be read keeps its place, with an error."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from afm.agent.dialects.tool_calls import MAX_CALL_CHARACTERS, MAX_NESTING, evaluate_literal, objects_in
from afm.core.messages import ToolCall, is_json_object

Schemas = Mapping[str, Any]
"""Each tool's parameters, as JSON Schema, by the tool's name."""

_UNREADABLE = (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError, OverflowError)
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


@dataclass(frozen=True)
class CallSyntax:
    opening: str
    """What ends the content and starts the first call. Empty if a call is the whole reply."""
    read: Callable[[str, Schemas], Iterator[ToolCall]]
    """Takes the text from the opening on."""
    markup: tuple[str, ...] = ()


def call_of(name: object, arguments: object, written: str) -> ToolCall:
    """The arguments are an object, or the JSON text of one."""
    try:
        if isinstance(arguments, str):
            arguments = evaluate_literal(arguments) if arguments.strip() else {}
        arguments_json = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        if isinstance(name, str) and name and len(written) <= MAX_CALL_CHARACTERS and is_json_object(arguments_json):
            (name + arguments_json).encode()  # An escape can spell half a surrogate pair, which no message can carry.
            return ToolCall(name=name, arguments_json=arguments_json)
    except _UNREADABLE:
        pass
    return _malformed(written, name if isinstance(name, str) else "")


def _malformed(written: str, name: str = "") -> ToolCall:
    error = "The call is malformed. Write it as the tools' instructions show, with a name and valid arguments."
    return ToolCall(name=name[:128], arguments_json=written.strip()[:MAX_CALL_CHARACTERS], error=error)


def _json_calls(text: str) -> Iterator[ToolCall]:
    found = False
    for literal, nesting in objects_in(text):
        found = True
        try:
            is_small = nesting <= MAX_NESTING and len(literal) <= MAX_CALL_CHARACTERS
            call = evaluate_literal(literal) if is_small else None
        except _UNREADABLE:
            call = None
        if isinstance(call, dict) and (call.keys() & {"arguments", "parameters"} or call.keys() == {"name"}):
            yield call_of(call.get("name"), call.get("arguments", call.get("parameters", {})), literal)
        else:
            yield _malformed(literal)
    if not found:
        yield _malformed(text)


def _blocks(text: str) -> list[str]:
    """The last block need not be closed, since the end of the turn closes it too."""
    return [
        part.rpartition("</tool_call>")[0] or part
        for part in re.split(r"(?:^|(?<=</tool_call>))\s*<tool_call>", text)[1:]
    ]


def _read_json_in_tags(text: str, schemas: Schemas) -> Iterator[ToolCall]:
    for body in _blocks(text):
        yield from _json_calls(body)


def _read_bare_json(text: str, schemas: Schemas) -> Iterator[ToolCall]:
    return _json_calls(text)


def _read_xml(text: str, schemas: Schemas) -> Iterator[ToolCall]:
    for body in _blocks(text):
        head, *parameters = body.strip().removesuffix("</function>").split("<parameter=")
        name = head.strip().removeprefix("<function=").removesuffix(">")
        pairs = [part.rstrip().removesuffix("</parameter>").partition(">")[::2] for part in parameters]
        is_whole = head.startswith("<function=") and all(part.rstrip().endswith("</parameter>") for part in parameters)
        values = {key: value.removeprefix("\n").removesuffix("\n") for key, value in pairs}
        yield call_of(name, _typed(values, schemas.get(name)), body) if is_whole else _malformed(body)


def _read_keys_and_values(text: str, schemas: Schemas) -> Iterator[ToolCall]:
    for body in _blocks(text):
        name, *parameters = (part.strip() for part in body.split("<arg_key>"))
        values = {
            key: rest.lstrip().removeprefix("<arg_value>").removesuffix("</arg_value>")
            for key, _, rest in (part.partition("</arg_key>") for part in parameters)
        }
        is_whole = all("</arg_key>" in part and part.endswith("</arg_value>") for part in parameters)
        yield call_of(name, _typed(values, schemas.get(name)), body) if is_whole else _malformed(body)


def _read_mistral(text: str, schemas: Schemas) -> Iterator[ToolCall]:
    """Older models write one JSON list. Newer ones write each name before its arguments."""
    for body in text.split("[TOOL_CALLS]")[1:]:
        name, marker, arguments = body.partition("[ARGS]")
        if marker:
            yield call_of(name.partition("[CALL_ID]")[0].strip(), arguments.strip(), body)
        else:
            yield from _json_calls(body)


def _read_channel(text: str, schemas: Schemas) -> Iterator[ToolCall]:
    header, marker, arguments = text.partition("<|message|>")
    recipient = _RECIPIENT.search(header)
    yield call_of(recipient[1], arguments.strip(), text) if recipient and marker else _malformed(text)


def _typed(values: Mapping[str, str], schema: Any) -> dict[str, object]:
    """These syntaxes write a string without quotes, so only the schema says whether 2 is a number."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    typed: dict[str, object] = dict(values)
    for key, text in values.items():
        described = properties.get(key) if isinstance(properties, dict) else None
        kinds = _kinds(described)
        if "string" in kinds and not ("null" in kinds and text in ("null", "None")):
            continue
        try:
            json.dumps(value := evaluate_literal(text.strip()), allow_nan=False)
        except _UNREADABLE:
            continue
        typed[key] = value
    return typed


def _kinds(described: Any) -> list[object]:
    if not isinstance(described, dict):
        return []
    options = described.get("anyOf") or described.get("oneOf")
    kinds = described.get("type")
    own = kinds if isinstance(kinds, list) else [kinds]
    return [*own, *(kind for option in (options if isinstance(options, list) else ()) for kind in _kinds(option))]


JSON_IN_TAGS = CallSyntax("<tool_call>", _read_json_in_tags)
MISTRAL = CallSyntax("[TOOL_CALLS]", _read_mistral, ("[TOOL_CALLS]", "[ARGS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"))
BARE_JSON = CallSyntax("", _read_bare_json)
CHANNELS = CallSyntax("to=", _read_channel)
SYNTAXES = (
    JSON_IN_TAGS,
    CallSyntax("<tool_call>", _read_xml, ("<function=", "</function>", "<parameter=", "</parameter>")),
    CallSyntax("<tool_call>", _read_keys_and_values, ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")),
    MISTRAL,
    CHANNELS,
    BARE_JSON,
)
