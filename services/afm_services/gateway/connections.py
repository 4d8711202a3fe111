"""HTTP connections that end when their client is too slow to send a request, or stops reading a reply."""

import asyncio
import socket

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from afm.core import slow_clients

LEAST_BYTES_A_SECOND = 4096

_TIMEOUT_REPLY = b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


class TimedConnection(H11Protocol):
    """A sender has CLIENT_SECONDS. Each byte wins back a little of that, so a long body may take longer."""

    _receiving: asyncio.TimerHandle | None = None
    _sending: asyncio.TimerHandle | None = None
    _due = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # A reply's head and body are written apart, and the body would wait 40 ms for the head to be acknowledged.
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._watch_request()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._receiving, self._sending)):
            timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._due = min(self._due + len(data) / LEAST_BYTES_A_SECOND, self._latest())
        super().data_received(data)

    def handle_events(self) -> None:
        super().handle_events()
        self._watch_request()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_reply(None)

    def resume_writing(self) -> None:
        if self._sending:
            self._sending.cancel()
        super().resume_writing()

    def _latest(self) -> float:
        return self.loop.time() + slow_clients.CLIENT_SECONDS

    def _watch_request(self) -> None:
        is_awaited = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        if is_awaited and not self._receiving:
            self._due = self._latest()
            self._receiving = self.loop.call_at(self._due, self._check_request)
        elif self._receiving and not is_awaited:
            self._receiving.cancel()
            self._receiving = None

    def _check_request(self) -> None:
        if self.flow.read_paused or self.conn.they_are_waiting_for_100_continue:  # The delay is ours.
            self._due = self._latest()
        if self.loop.time() < self._due:
            self._receiving = self.loop.call_at(self._due, self._check_request)
            return
        has_begun = self.conn.their_state is h11.SEND_BODY or self.conn.trailing_data[0]
        if has_begun and self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            self.transport.write(_TIMEOUT_REPLY)
        self.transport.close()

    def _check_reply(self, unsent_before: int | None) -> None:
        """The kernel takes more only when much of its buffer is free, so a reader has longer than a sender."""
        if (unsent := self.transport.get_write_buffer_size()) == unsent_before:
            self.transport.abort()
        else:
            self._sending = self.loop.call_later(4 * slow_clients.CLIENT_SECONDS, self._check_reply, unsent)
