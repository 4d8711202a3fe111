"""The time limit for a client that connects to one of the platform's servers and is slow to send."""

import socket
import socketserver
import threading
from contextlib import suppress
from typing import Any

CLIENT_SECONDS = 15


def time_out_connections(server: socketserver.BaseServer) -> None:
    """For a server that takes one small request on each connection. A socket's own timeout restarts at every byte."""
    handle = server.RequestHandlerClass

    def handle_in_time(connection: socket.socket, *context: Any) -> Any:
        timer = threading.Timer(CLIENT_SECONDS, _hang_up, [connection])
        timer.daemon = True
        timer.start()
        try:
            with suppress(ConnectionError):
                return handle(connection, *context)
        finally:
            timer.cancel()

    server.RequestHandlerClass = handle_in_time


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
