"""SIGTERM during training: the step is finished and the state saved before the process ends."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from afm.core.errors import Stopped

asked = threading.Event()


@contextmanager
def deferring_sigterm() -> Iterator[None]:
    """The signal only sets `asked`. If the work ends without heeding it, nothing after it is begun."""
    previous = signal.signal(signal.SIGTERM, lambda *_: asked.set())
    try:
        yield
        if asked.is_set():
            raise Stopped("Stopped on request. Run this again to go on.")
    finally:
        signal.signal(signal.SIGTERM, previous)
        asked.clear()
