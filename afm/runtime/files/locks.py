"""A lock on a file, which keeps two processes from doing the same work."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from afm.core.errors import Conflict


@contextmanager
def file_lock(lock_file: Path, busy_message: str, wait_seconds: float = 0) -> Iterator[None]:
    """The lock ends with the process, however that ends."""
    lock_file.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock_file).acquire(timeout=wait_seconds)
    except Timeout:
        raise Conflict(busy_message) from None
    with held:
        yield
