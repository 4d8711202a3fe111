"""Runs a command in a process group that ends with it, and with this process however that ends.

It does not use the event loop's subprocesses, which wait for the output to close: a leftover process may hold it open.
"""

import asyncio
import os
import signal
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

# It is told the group, and waits for its input to close. Only this process holds that open.
_GUARD = ("/bin/sh", "-c", 'read -r group || exit; read -r _; kill -s KILL -- "-$group"')
_DRAIN_SECONDS = 1


class Tail(asyncio.Protocol):
    """The end of what a command writes to a pipe. It can be read after the command was cancelled, too."""

    def __init__(self, kept_bytes: int) -> None:
        self.data = bytearray()
        self.closed = asyncio.Event()
        self._kept_bytes = kept_bytes

    def data_received(self, data: bytes) -> None:
        self.data += data
        del self.data[: -self._kept_bytes]

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


async def run_in_group(
    arguments: Sequence[str], variables: Mapping[str, str], folder: Path | None, given: bytes, out: Tail, err: Tail
) -> int:
    """Returns the exit code, which is negative for a signal. Raises OSError if the command cannot be started."""
    loop, waiter = asyncio.get_running_loop(), ThreadPoolExecutor(1)
    with ExitStack() as stack:
        stack.callback(waiter.shutdown, wait=False)
        process = _start_guarded(arguments, variables, folder, stack, waiter)
        try:
            stack.callback((await loop.connect_read_pipe(lambda: out, process.stdout))[0].close)
            stack.callback((await loop.connect_read_pipe(lambda: err, process.stderr))[0].close)
            stdin, _ = await loop.connect_write_pipe(asyncio.Protocol, process.stdin)
            stdin.write(given)  # Only now that it is guarded, so that a command which has its input cannot outlive us.
            stdin.close()
            # It is not reaped yet, so no other group can have taken its number by the time that this one is killed.
            ended = await loop.run_in_executor(waiter, os.waitid, os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            with suppress(TimeoutError):
                async with asyncio.timeout(_DRAIN_SECONDS):
                    await out.closed.wait()
                    await err.closed.wait()
    assert ended is not None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


def _start_guarded(
    arguments: Sequence[str],
    variables: Mapping[str, str],
    folder: Path | None,
    stack: ExitStack,
    waiter: ThreadPoolExecutor,
) -> Popen[bytes]:
    """Each has a session of its own, so Ctrl-C at the terminal reaches neither."""
    guard = Popen(_GUARD, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, env={}, start_new_session=True)
    stack.callback(waiter.submit, guard.communicate)
    stack.callback(guard.kill)
    process = Popen(arguments, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=variables, cwd=folder, start_new_session=True)
    stack.callback(waiter.submit, process.wait)
    assert guard.stdin is not None
    os.write(guard.stdin.fileno(), b"%d\n" % process.pid)
    return process
