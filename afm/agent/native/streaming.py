"""Passes on a native turn's thinking and content while the model writes, without its markup or its calls."""

from collections.abc import Callable, Sequence
from typing import Literal

from afm.agent.native.format import NativeFormat
from afm.agent.native.replies import Reply, with_prefill, without_unfinished

Part = Literal["raw", "reasoning", "content"]

_READINGS = 1000  # A long turn is read again only once it has grown by a thousandth, which keeps the work linear.


def before_stop(text: str, stop: Sequence[str], start: int = 0) -> str:
    return text[: min((at for one in stop if (at := text.find(one, start)) >= 0), default=len(text))]


class ReplyStream:
    def __init__(
        self,
        dialect: NativeFormat | None,
        start: str,
        stop: Sequence[str],
        send: Callable[[str, Part], None],
        *,
        parts: Sequence[Part],
        prefill: str = "",
    ) -> None:
        """Without a dialect, all of the text is content. A prefill is not sent."""
        self._dialect = dialect
        self._text = start
        self._stop = stop
        self._send = send
        self._prefill = prefill
        self._sent = {part: len(prefill) if part == "content" else 0 for part in parts}
        self._read = 0

    def take(self, piece: str) -> None:
        self._text += piece
        if len(self._text) - self._read > self._read // _READINGS:
            self._read = len(self._text)
            reply = self._dialect.read_so_far(self._text) if self._dialect else Reply(content=self._text.lstrip())
            # A whole stop string is cut first, since its end may look like the start of another, as in ```.
            content = before_stop(with_prefill(reply.content, self._prefill), self._stop, len(self._prefill))
            self.send_up_to(reply._replace(content=without_unfinished(content, self._stop)))

    def send_up_to(self, reply: Reply) -> None:
        content = before_stop(reply.content, self._stop, len(self._prefill)).rstrip()
        for part, sent in self._sent.items():
            text = reply.reasoning if part == "reasoning" else content
            if len(text) > sent:
                self._send(text[sent:], part)
                self._sent[part] = len(text)
