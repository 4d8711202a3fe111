"""What the bodies of all formats share, and the request to the agent service that one stands for."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, ClassVar

from pydantic import Field, model_validator

from afm.agent.transcript import thoughts_in
from afm.core.errors import InvalidInput
from afm.core.messages import TOO_LONG, Conversation, Message, Role
from afm.core.openai_format import read_tools
from afm.core.records import Record, validated
from afm.core.trajectory import SamplingChanges
from afm.ports.agent import AskRequest
from afm_services.gateway.endpoints import ContextLengthExceeded

_END_OF_EPISODE = re.compile(r"</(?:answer|tool_call)>\W{0,8}\Z")
_FIELD = re.compile(r"\w*")


class Options(Record):
    """An object in a body. A null stands for a field that is left out, and a field that is not known is refused."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: one for name, one in given.items() if one is not None} if isinstance(given, dict) else given


class _AfmOptions(Record):
    """The fields of AskRequest that the providers' requests have no place for."""

    mode: str | None = None
    corpus: str | None = None
    tools: list[str] | None = None
    max_cost: float | None = None
    samples: int | None = None
    selection: str | None = None


class ModelBody(Options, SamplingChanges):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]]
    """The fields that would change the reply and are not honoured, each with the values that are taken."""
    instead: ClassVar[Mapping[str, str]]
    """What to use in place of some of them."""
    hints: ClassVar[tuple[str, ...]] = ()
    """The fields that change no reply."""
    own_names: ClassVar[Mapping[str, str]]
    """What this format calls those of AskRequest's fields that it knows by another name."""

    model: str = ""
    seed: int | None = None
    stream: bool | None = None
    afm: _AfmOptions = Field(default_factory=_AfmOptions)

    @model_validator(mode="before")
    @classmethod
    def _is_honoured(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, taken in cls.unsupported.items():
            # Empty options are what turns a web search on.
            empty: tuple[object, ...] = (None,) if name == "web_search_options" else (None, [], {})
            if given.get(name) not in (*empty, *taken):
                advice = f"Use {cls.instead[name]}" if name in cls.instead else "Leave it out"
                raise ValueError(f"{name}: It would change the reply, and is not supported. {advice}")
        unread = {*cls.unsupported, *cls.hints}.difference(cls.model_fields)
        return {name: one for name, one in given.items() if name not in unread}

    def ask_request(self, conversation: Conversation, **fields: object) -> AskRequest:
        """`fields` are those of AskRequest that each format spells in its own way."""
        shared = {
            **self.afm.model_dump(exclude_none=True),
            "model": self.model,
            "messages": tuple(map(_with_only_thoughts, conversation.messages)),
            "caller_tools": conversation.tools,
            "sampling": self.model_dump(include=set(SamplingChanges.model_fields)),
            "seed": None if self.seed is None else self.seed % 2**64,
            "tools": None if self.afm.tools is None else {"names": self.afm.tools},
        }
        return validated(AskRequest, shared | fields)

    def in_own_terms(self, error: InvalidInput) -> InvalidInput:
        """An error starts with the name of its field, which the caller may know by another."""
        text = _FIELD.sub(lambda field: self.own_names.get(field[0], field[0]), str(error), count=1)
        return (ContextLengthExceeded if text.partition(":")[2].strip() == TOO_LONG else type(error))(text)


def schema_text(schema: Mapping[str, Any] | None) -> str:
    return "" if schema is None else json.dumps(schema, ensure_ascii=False)


def text_of(content: object, place: str, types: Sequence[str]) -> str:
    """Of a string, or of a list of parts that have one of these types."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidInput(f"{place}: Must be text, or a list of text parts")
    texts = []
    for index, part in enumerate(content):
        match part:
            case {"type": kind, "text": str(text)} | {"type": kind, "refusal": str(text)} if kind in types:
                texts.append(text)
            case _:
                raise InvalidInput(f"{place}.{index}: Only text is supported, as a part of the type {types[0]}")
    return "\n".join(texts)


def message_at(place: str, role: Role, **fields: object) -> Message:
    return validated(Message, {"role": role, **fields}, place)


def conversation_of(pieces: Iterable[Message | None], tools: Iterable[Options]) -> Conversation:
    """The assistant's thinking, text and calls come as pieces. Those in a row are one message, until a None."""
    messages: list[Message] = []
    for role, group in groupby(pieces, lambda piece: piece and piece.role):
        row = list(filter(None, group))
        messages += [_joined(row)] if role is Role.ASSISTANT else row
    if (at := place_of_missing_user([message.role for message in messages])) is not None:
        messages.insert(at, Message(role=Role.USER))
    return validated(Conversation, {"messages": messages, "tools": read_tools([dict(tool) for tool in tools])})


def place_of_missing_user(roles: Sequence[object]) -> int | None:
    """Chat templates need a user's message and the providers do not, so an empty one goes after the instructions."""
    if "user" in roles:
        return None
    return next((index for index, role in enumerate(roles) if role not in ("system", "developer")), len(roles))


def _joined(pieces: Sequence[Message]) -> Message:
    return message_at(
        "messages",
        Role.ASSISTANT,
        content="\n\n".join(piece.content for piece in pieces if piece.content),
        reasoning="\n\n".join(piece.reasoning for piece in pieces if piece.reasoning),
        tool_calls=[call for piece in pieces for call in piece.tool_calls],
    )


def _with_only_thoughts(message: Message) -> Message:
    """In a tag dialect a reply's reasoning is the whole episode, tools' results and all, and clients send it back."""
    if not _END_OF_EPISODE.search(message.reasoning):
        return message
    return message.model_copy(update={"reasoning": thoughts_in(message.reasoning)})
