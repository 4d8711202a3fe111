"""Passes on a native turn's thinking and content while the model writes, without its markup or its calls."""

from collections.abc import Callable, Sequence
from typing import Literal

from afm.agent.native.format import NativeFormat
from afm.agent.native.replies import Reply, without_unfinished

Part = Literal["raw", "reasoning", "content"]

_READINGS = 1000  # A long turn is read again only once it has grown by a thousandth, which keeps the work linear.


def before_stop(text: str, stop: Sequence[str]) -> str:
    return text[: min((at for one in stop if (at := text.find(one)) >= 0), default=len(text))]


class ReplyStream:
    def __init__(
        self,
        dialect: NativeFormat | None,
        start: str,
        stop: Sequence[str],
        send: Callable[[str, Part], None],
        *,
        parts: Sequence[Part],
    ) -> None:
        """Without a dialect, all of the text is content."""
        self._dialect = dialect
        self._text = start
        self._stop = stop
        self._send = send
        self._sent = dict.fromkeys(parts, 0)
        self._read = 0

    def take(self, piece: str) -> None:
        self._text += piece
        if len(self._text) - self._read > self._read // _READINGS:
            self._read = len(self._text)
            if self._dialect:
                self.send_up_to(self._dialect.read_so_far(self._text, self._stop))
            else:
                self.send_up_to(Reply(content=without_unfinished(self._text.lstrip(), self._stop)))

    def send_up_to(self, reply: Reply) -> None:
        for part, sent in self._sent.items():
            text = reply.reasoning if part == "reasoning" else before_stop(reply.content, self._stop).rstrip()
            if len(text) > sent:
                self._send(text[sent:], part)
                self._sent[part] = len(text)
