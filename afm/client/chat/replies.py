"""A chat model's reply, gathered from one message or from a stream."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import BaseModel, Field

from afm.client.chat.errors import content_filter_refusal
from afm.core.messages import MAX_CALLS_PER_MESSAGE
from afm.core.records import MAX_TEXT_CHARACTERS, Label, Prose, without_lone_surrogates
from afm.runtime.http.errors import ProviderError

_MOST_CHARACTERS_PER_TOKEN = 16
# Finish reasons. Any other, such as DeepSeek's insufficient_system_resource, is the server's failure.
_WHOLE = {"stop", "stop_sequence", "end_turn", "eos", "eos_token", "tool_calls", "function_call"}
_CUT_OFF = {"length", "max_tokens", "model_length", "model_context_window_exceeded", "repetition"}
_FILTERED = ("content_filter", "refusal", "safety", "sensitive", "recitation", "prohibited_content")


class _Text(BaseModel):
    text: Prose = ""


class _ReplyPart(_Text):
    type: str = "text"
    thinking: Prose | list[_Text] = ""


class _ReplyFunction(BaseModel):
    name: Prose | None = None
    arguments: Prose | dict[str, Any] | None = None


class _ReplyCall(BaseModel):
    index: int | None = None
    id: Prose | None = None
    function: _ReplyFunction = Field(default_factory=_ReplyFunction)


class _ReplyContent(BaseModel):
    tool_calls: list[_ReplyCall] | None = None
    content: Prose | list[_ReplyPart] | None = None
    refusal: Prose | None = None
    reasoning_content: Prose | None = None
    reasoning: object = None  # Text at some servers, and a setting's echo at others.

    @property
    def parts(self) -> list[_ReplyPart]:
        parts = self.content if isinstance(self.content, list) else [_ReplyPart(text=self.content or "")]
        beside = self.reasoning_content or without_lone_surrogates(self.reasoning)
        return [_ReplyPart(type="thinking", thinking=beside), *parts] if isinstance(beside, str) else parts


class _ReplyChoice(BaseModel):
    message: _ReplyContent | None = None
    delta: _ReplyContent | None = None
    finish_reason: Label | None = None


class _ReplyUsage(BaseModel):
    prompt_tokens: int | None = Field(default=None, ge=0, lt=2**31)
    completion_tokens: int | None = Field(default=None, ge=0, lt=2**31)


class Chunk(BaseModel):
    choices: list[_ReplyChoice]
    usage: _ReplyUsage | None = None


class Completion:
    """Its text ends at the first stop string, since some servers do not stop there."""

    def __init__(self, max_tokens: int, stop: Sequence[str], on_text: Callable[[str], None] | None) -> None:
        self.text = ""
        self.thinking = ""
        self.calls: list[tuple[str, str]] = []
        """The name of each tool that is called, and its arguments as they were written."""
        self.usage = _ReplyUsage()
        self._call_places: dict[int | None, tuple[str, int]] = {}
        self.ends_with_stop = False
        self._most_characters = max_tokens * _MOST_CHARACTERS_PER_TOKEN
        self._stop = stop
        self._on_text = on_text
        self._finish = ""

    @property
    def cut_off(self) -> bool:
        return self._finish in _CUT_OFF and not self.ends_with_stop

    def take(self, chunk: Chunk) -> bool:
        """Whether to read on."""
        self.usage = chunk.usage or self.usage
        for choice in chunk.choices[:1]:
            content = choice.message or choice.delta or _ReplyContent()
            parts = content.parts
            self._finish = (choice.finish_reason or ("stop" if choice.message else self._finish)).lower()
            if content.refusal or self._finish.startswith(_FILTERED) or any(part.type == "refusal" for part in parts):
                raise content_filter_refusal()
            if len(self.thinking) < MAX_TEXT_CHARACTERS:
                self.thinking += "".join(map(_thinking_in, parts))
            for call in content.tool_calls or ():
                if not self._add_call(call, is_whole=choice.message is not None):
                    self._finish = "length"
                    return False
            if text := "".join(part.text for part in parts if part.type in ("text", "output_text")):
                return not self.ends_with_stop and self._add(text)
        return True

    def require_end(self) -> None:
        if not (self.ends_with_stop or self._finish in _WHOLE | _CUT_OFF):
            raise ProviderError(f"the reply broke off ({self._finish or 'no finish reason'})")

    def _add_call(self, piece: _ReplyCall, is_whole: bool) -> bool:
        """In a stream, a piece goes on with the call of its index, unless it brings another id. Says if it fits."""
        known = None if is_whole else self._call_places.get(piece.index)
        if known is None or (piece.id and piece.id != known[0]):
            known = self._call_places[piece.index] = (piece.id or "", len(self.calls))
            self.calls.append(("", ""))
        name, arguments = self.calls[known[1]]
        more = piece.function.arguments or ""
        arguments += more if isinstance(more, str) else json.dumps(more)
        self.calls[known[1]] = (name or piece.function.name or "", arguments)
        return len(self.calls) <= MAX_CALLS_PER_MESSAGE and len(arguments) <= self._most_characters

    def _add(self, piece: str) -> bool:
        known = len(self.text)
        self.text += piece
        ends = [at + len(stop) for stop in self._stop if (at := self.text.find(stop, max(0, known - len(stop)))) >= 0]
        self.ends_with_stop, endless = bool(ends), not ends and len(self.text) > self._most_characters
        self.text = self.text[: min(ends, default=self._most_characters)]
        if self._on_text:
            self._on_text(self.text[known:])
        self._finish = "length" if endless else self._finish
        return not endless


def _thinking_in(part: _ReplyPart) -> str:
    return part.thinking if isinstance(part.thinking, str) else "".join(piece.text for piece in part.thinking)
