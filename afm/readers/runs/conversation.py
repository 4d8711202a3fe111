"""Keeps a log's messages and tools as they were written, for a student that speaks in messages."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator

from afm.core.errors import InvalidInput
from afm.core.messages import Message, ToolDescription
from afm.core.openai_format import call_id, read_tools
from afm.core.records import validated
from afm.readers.row import Row, as_json, parse_if_json
from afm.readers.runs.builder import text_of
from afm.readers.runs.calls import LoggedCall
from afm.readers.runs.logged_message import LoggedMessage

_TOOL_KEYS = tuple(
    f"{outer}{key}" for key in ("tools", "functions") for outer in ("", "request.", "request.body.", "body.")
)

CallPlace = tuple[int, int]
"""The index of a call's message, and the call's place in that message."""


def tools_in(row: Row) -> tuple[ToolDescription, ...]:
    """A list of bare names describes no tool."""
    listed = parse_if_json(row.first_of(*_TOOL_KEYS))
    if isinstance(listed, list):
        listed = [tool for tool in map(parse_if_json, listed) if not isinstance(tool, str)]
    return read_tools(json.loads(as_json(listed)))


def results_by_call(work: list[LoggedMessage]) -> dict[CallPlace, int]:
    """The index of each call's result. Some servers use the same ids in every turn, and some use none."""
    results: dict[CallPlace, int] = {}
    waiting: dict[tuple[str, str], deque[CallPlace]] = defaultdict(deque)
    for index, message in enumerate(work):
        for number, call in reversed(list(enumerate(message.calls))):
            for key in (("id", call.id), ("name", call.name), ("name", "")):
                waiting[key].appendleft((index, number))
        if message.role == "tool":
            places = waiting[("id", message.tool_call_id) if message.tool_call_id else ("name", message.name)]
            while places and places[0] in results:
                places.popleft()
            if not places:
                raise InvalidInput(f"a tool's result answers no call: {(message.tool_call_id or message.name)[:60]!r}")
            results[places[0]] = index
    return results


def messages_as_logged(logged: list[LoggedMessage], turn: int) -> Iterator[Message]:
    """A result that came late moves up to its call, and a call with no id of its own is given one."""
    results = results_by_call(logged)
    for index, message in enumerate(logged):
        if message.role == "tool":
            continue
        ids = [call.id for call in message.calls]
        if not all(ids) or len(set(ids)) < len(ids):
            ids = [call_id(turn, index, number) for number in range(len(ids))]
        fields: dict[str, object] = {"role": message.role, "content": message.text, "name": message.name}
        if message.role == "assistant":
            fields["reasoning"], fields["content"] = _reasoning_and_content(message)
            fields["tool_calls"] = list(map(_call_fields, message.calls, ids))
        yield validated(Message, fields)
        answered = {results[index, number]: one for number, one in enumerate(ids) if (index, number) in results}
        for at, one in sorted(answered.items()):
            result = {"role": "tool", "content": logged[at].text, "name": logged[at].name, "tool_call_id": one}
            yield validated(Message, result)


def _reasoning_and_content(message: LoggedMessage) -> tuple[str, str]:
    """A chat template may have opened the thought, but a reply that only mentions the tags holds none."""
    thought, closed, said = message.text.partition("</think>")
    thought = thought.lstrip().removeprefix("<think>")
    if not closed or "<think>" in thought:
        thought, said = "", message.text
    else:
        said = said.lstrip()
    return "\n\n".join(filter(str.strip, [*message.thoughts, thought.strip()])), said


def _call_fields(call: LoggedCall, identifier: str) -> dict[str, str]:
    given = call.arguments or "{}"
    return {"id": identifier, "name": call.name, "arguments_json": text_of(given)}
