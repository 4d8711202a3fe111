"""A reply as a list of blocks, each with one part's text or one call, and the events that build it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from afm.core.errors import AfmError
from afm.core.messages import ToolCall
from afm.ports.agent import AskResponse, AskStreamResponse
from afm_services.gateway.formats.replies import Delta, DeltaStream, Json, Part, ReplyOptions, deltas_of, reply_in


class BlockWriter(ABC):
    """Writes one reply. One that is not streamed is built by the same steps, and their events are dropped."""

    def __init__(self, options: ReplyOptions) -> None:
        self.options = options
        self.blocks: list[Json] = []
        """Those that are finished, so their number is the index of the open one."""
        self._stream = DeltaStream(options)
        self._has_started = False
        self._part: Part | None = None
        self._texts: list[str] = []

    def whole(self, result: AskResponse) -> Json:
        for _ in self._events(deltas_of(reply_in(result, self.options)), result):
            pass
        return self.reply(result)

    def events(self, event: AskStreamResponse) -> Iterator[Json]:
        return self._events(list(self._stream.deltas(event)), event.result)

    def spell(self, event: Json) -> str:
        """As a server-sent event."""
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"

    def _events(self, deltas: list[Delta], result: AskResponse | None) -> Iterator[Json]:
        if not self._has_started and (deltas or result):
            self._has_started = True
            yield from self.start()
        for delta in deltas:
            if isinstance(delta, ToolCall):
                yield from self._close(result)
                yield from self.write_call(delta)
                continue
            if delta.part != self._part or delta.after_turn:
                yield from self._close(None)
                self._part = delta.part
                yield from self.open_text(delta.part)
            self._texts.append(delta.text)
            yield from self.add_text(delta.part, delta.text)
        if result:
            yield from self._close(result)
            yield from self.end(result)

    def _close(self, result: AskResponse | None) -> Iterator[Json]:
        if self._part:
            yield from self.close_text(self._part, "".join(self._texts), result)
        self._part, self._texts = None, []

    @abstractmethod
    def start(self) -> Iterable[Json]: ...

    @abstractmethod
    def open_text(self, part: Part) -> Iterable[Json]: ...

    @abstractmethod
    def add_text(self, part: Part, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def close_text(self, part: Part, text: str, result: AskResponse | None) -> Iterable[Json]:
        """Adds the block to `blocks`. The reply's last text comes with the result."""

    @abstractmethod
    def write_call(self, call: ToolCall) -> Iterable[Json]:
        """Adds its block to `blocks`."""

    @abstractmethod
    def end(self, result: AskResponse) -> Iterable[Json]: ...

    @abstractmethod
    def fail(self, error: AfmError) -> Iterable[Json]:
        """Ends a stream that has begun."""

    @abstractmethod
    def reply(self, result: AskResponse) -> Json: ...
