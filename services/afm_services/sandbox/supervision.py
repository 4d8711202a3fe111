"""Watches a running snippet from outside its jail, stops it at a limit, and names how it ended.

The kernel limits each process. What all of a snippet's processes take together is sampled here.
"""

import asyncio
import ctypes
import os
import signal
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import psutil

from afm.ports.sandbox import ExecuteRequest, ExecuteResponse, ExecutionStatus
from afm.runtime.settings import Settings
from afm_services.sandbox.jail import MAX_PROCESSES

MOST_SLOWDOWN = 4
"""However busy the machine is, a snippet ends within this many times its limit."""

_libc = ctypes.CDLL(None, use_errno=True)
_CLOSE_ON_EXEC = 1
_SAMPLE_SECONDS = 0.25
_TICK_SECONDS = 0.05
# How Python's last line on stderr starts when a system call met a limit.
_LIMIT_ERRORS = {
    ExecutionStatus.MEMORY_LIMIT: ("MemoryError", "numpy._core._exceptions._ArrayMemoryError", "OSError: [Errno 12]"),
    ExecutionStatus.PROCESS_LIMIT: ("RuntimeError: can't start new thread",),
    ExecutionStatus.DISK_LIMIT: ("OSError: [Errno 27]", "OSError: [Errno 28]"),
}


@dataclass(frozen=True)
class RunningSnippet:
    """A snippet that has been started."""

    nsjail: int
    """Its process id."""
    has_helpers: bool
    """Whether the session of nsjail's child holds processes that are not the snippet's."""
    exit_code: Callable[[], Awaitable[int]]
    stop: Callable[[], None]


@contextmanager
def memory_file(text: str) -> Iterator[BinaryIO]:
    # By libc, because conda's builds of Python lack os.memfd_create.
    if (descriptor := _libc.memfd_create(b"snippet", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with os.fdopen(descriptor, "w+b") as file:
        file.write(text.encode())
        file.seek(0)
        yield file


class _Clock:
    """A snippet's wall time, less its wait for a core.

    A snippet may end while the event loop is stalled, so a stall counts for little.
    """

    def __init__(self, limit: float, on_limit: Callable[[], None]) -> None:
        self._limit, self._on_limit = limit, on_limit
        self._loop = asyncio.get_running_loop()
        self._seconds, self._read_at = 0.0, self._loop.time()
        self._waited = 0.0
        self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)

    def note_wait(self, seconds: float) -> None:
        """Of one process so far. Processes wait side by side, so only the longest wait is taken off."""
        self._waited = max(self._waited, seconds)

    def stop(self) -> float:
        self._timer.cancel()
        return self._read()

    def _read(self) -> float:
        before, self._read_at = self._read_at, self._loop.time()
        self._seconds += min(self._read_at - before, _SAMPLE_SECONDS)
        return max(self._seconds - self._waited, self._seconds / MOST_SLOWDOWN)

    def _tick(self) -> None:
        if self._read() >= self._limit:
            self._on_limit()
        else:
            self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)


class Supervisor:
    """Owns one snippet's standard streams."""

    def __init__(self, request: ExecuteRequest, settings: Settings, stack: ExitStack) -> None:
        self._settings = settings
        self._cpu_seconds = min(request.cpu_seconds or settings.sandbox_cpu_seconds, settings.sandbox_cpu_seconds)
        self._seconds = min(request.seconds or settings.sandbox_seconds, settings.sandbox_seconds)
        self._output_bytes = request.output_bytes or settings.sandbox_output_bytes
        self._limit_reached: ExecutionStatus | None = None
        self._given = stack.enter_context(ExitStack())
        self._outputs: list[int] = []
        self.streams = [self._given.enter_context(memory_file(request.stdin)).fileno()]
        for _ in ("stdout", "stderr"):
            ours, theirs = os.pipe()
            stack.callback(os.close, ours)
            self._given.callback(os.close, theirs)
            self._outputs.append(ours)
            self.streams.append(theirs)

    async def supervise(self, snippet: RunningSnippet) -> ExecuteResponse:
        self._given.close()
        loop = asyncio.get_running_loop()
        kept = {output: bytearray() for output in self._outputs}

        def stop(limit: ExecutionStatus) -> None:
            if not self._limit_reached:
                self._limit_reached = limit
                snippet.stop()

        def read(output: int) -> bool:
            data = b""
            with suppress(BlockingIOError):
                if not (data := os.read(output, 2**16)):
                    loop.remove_reader(output)
            kept[output] += data
            if len(kept[output]) > self._output_bytes:
                loop.remove_reader(output)
                stop(ExecutionStatus.OUTPUT_LIMIT)
                return False
            return bool(data)

        for output in kept:
            os.set_blocking(output, False)
            loop.add_reader(output, read, output)
        clock = _Clock(self._seconds, lambda: stop(ExecutionStatus.TIME_LIMIT))
        sampling = asyncio.create_task(self._sample(snippet, clock, stop))
        try:
            exit_code = await snippet.exit_code()
            for output in kept:
                while read(output):
                    pass
        finally:
            seconds = clock.stop()
            sampling.cancel()
            for output in kept:
                loop.remove_reader(output)
        stdout, stderr = (data[: self._output_bytes].decode(errors="replace") for data in kept.values())
        status = self._limit_reached or _status_of(exit_code, stderr)
        return ExecuteResponse(status=status, exit_code=exit_code, stdout=stdout, stderr=stderr, seconds=seconds)

    async def _sample(self, snippet: RunningSnippet, clock: _Clock, stop: Callable[[ExecutionStatus], None]) -> None:
        while not self._limit_reached:
            await asyncio.sleep(_SAMPLE_SECONDS)
            with suppress(psutil.Error):
                if limit := await asyncio.to_thread(self._limit_passed, snippet, clock):
                    stop(limit)

    def _limit_passed(self, snippet: RunningSnippet, clock: _Clock) -> ExecutionStatus | None:
        descendants = psutil.Process(snippet.nsjail).children(recursive=True)
        own = []
        cpu_seconds = resident = 0.0
        for process in descendants:
            with suppress(psutil.Error, ProcessLookupError), process.oneshot():
                if not (snippet.has_helpers and os.getsid(process.pid) == descendants[0].pid):
                    own.append(process)
                    cpu_seconds += sum(process.cpu_times()[:4])
                    resident += process.memory_info().rss
                    clock.note_wait(_wait_for_a_core(process))
        if len(own) >= MAX_PROCESSES:
            return ExecutionStatus.PROCESS_LIMIT
        if cpu_seconds > self._cpu_seconds:
            return ExecutionStatus.TIME_LIMIT
        # Sharing out the pages that processes have in common is slow, so it waits until it can matter.
        allowed = self._settings.sandbox_memory_mib * 2**20
        if resident > allowed and sum(map(_share_of_memory, own)) > allowed:
            return ExecutionStatus.MEMORY_LIMIT
        return None


def _wait_for_a_core(process: psutil.Process) -> float:
    """In seconds. It is 0 where the kernel does not count it."""
    try:
        return int(Path(f"/proc/{process.pid}/schedstat").read_bytes().split()[1]) / 1e9
    except OSError:
        return 0.0


def _share_of_memory(process: psutil.Process) -> int:
    try:
        return process.memory_full_info().pss
    except psutil.AccessDenied:
        return process.memory_info().rss
    except psutil.NoSuchProcess:
        return 0


def _status_of(exit_code: int, stderr: str) -> ExecutionStatus:
    if exit_code == 0:
        return ExecutionStatus.OK
    if exit_code == 128 + signal.SIGXCPU:
        return ExecutionStatus.TIME_LIMIT
    if "BlockingIOError" in stderr and "[Errno 11]" in stderr:  # Many processes complain at once, and their lines mix.
        return ExecutionStatus.PROCESS_LIMIT
    last_line = stderr.rstrip().rpartition("\n")[2]
    return next(
        (status for status, words in _LIMIT_ERRORS.items() if last_line.startswith(words)), ExecutionStatus.FAILED
    )
