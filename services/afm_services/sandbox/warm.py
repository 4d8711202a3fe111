"""A jail that stays up, and forks an isolated child for each snippet. zygote.py is its inside."""

import asyncio
import inspect
import os
import socket
from contextlib import ExitStack, suppress

from afm.core.errors import Outage
from afm.ports.sandbox import ExecuteRequest, ExecuteResponse
from afm.runtime.files.scratch import Scratch
from afm.runtime.settings import Settings
from afm_services.sandbox import zygote
from afm_services.sandbox.jail import DISK, LOG, MAX_PROCESSES, Nsjail, errors_in
from afm_services.sandbox.supervision import MOST_SLOWDOWN, RunningSnippet, Supervisor, memory_file

_START_SECONDS = 120
_STOP_SECONDS = 30
_HELPERS = 2  # The zygote and the init process.
_OPTIONS = (
    "--time_limit=0",
    "--rlimit_cpu=inf",
    f"--rlimit_nproc={MAX_PROCESSES + _HELPERS}",
    "--cap=CAP_SYS_ADMIN",  # Over the jail's own namespaces only. No snippet has it.
    *(f"--mount=none:{folder}:tmpfs:size=4k,nr_inodes=1" for folder in ("/tmp", "/code", "/dev/shm")),
)


class WarmJail:
    """Runs one snippet at a time. It starts on first use, and again after anything has gone wrong."""

    def __init__(self, nsjail: Nsjail, settings: Settings, scratch: Scratch) -> None:
        self._nsjail = nsjail
        self._settings = settings
        self._scratch = scratch
        self._open: tuple[asyncio.subprocess.Process, socket.socket] | None = None

    async def run(self, request: ExecuteRequest) -> ExecuteResponse:
        if self._open and self._open[0].returncode is not None:
            await self.aclose()
        try:
            process, control = self._open or await self._start()
            with ExitStack() as stack:
                supervisor = Supervisor(request, self._settings, stack)
                with memory_file(request.code) as code:
                    socket.send_fds(control, [zygote.RUN], [*supervisor.streams, code.fileno()])
                snippet = RunningSnippet(process.pid, True, lambda: _exit_code(control), lambda: _stop(control))
                async with asyncio.timeout(MOST_SLOWDOWN * self._settings.sandbox_seconds + _STOP_SECONDS):
                    return await supervisor.supervise(snippet)
        except BaseException as error:
            await self.aclose()
            if isinstance(error, ConnectionError | TimeoutError):
                raise Outage("The warm jail stopped answering") from None
            raise

    async def aclose(self) -> None:
        if self._open:
            (process, control), self._open = self._open, None
            control.close()
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _start(self) -> tuple[asyncio.subprocess.Process, socket.socket]:
        control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        control.setblocking(False)
        with self._scratch.folder() as folder, ExitStack() as stack:
            stack.callback(lambda: None if self._open else control.close())
            # Python notes at its start which streams can seek, so these are of the kinds that snippets get.
            errors, their_errors = os.pipe()
            stack.callback(os.close, errors)
            with theirs, memory_file("") as stdin, os.fdopen(their_errors, "wb"):
                arguments = ["-c", inspect.getsource(zygote), str(theirs.fileno()), DISK, str(MAX_PROCESSES)]
                streams = [stdin.fileno(), their_errors, their_errors]
                process = await self._nsjail.start(_OPTIONS, arguments, folder, streams, theirs.fileno())
            self._open = process, control
            async with asyncio.timeout(_START_SECONDS):
                if await asyncio.get_running_loop().sock_recv(control, 16) == zygote.READY:
                    return self._open
                await process.wait()
            last_error = os.read(errors, 2**16).decode(errors="replace").strip().rpartition("\n")[2]
            cause = errors_in(folder / LOG) or last_error or f"it ended with status {process.returncode}"
            raise Outage(f"nsjail cannot start: {cause}")


async def _exit_code(control: socket.socket) -> int:
    report = await asyncio.get_running_loop().sock_recv(control, 500)
    if not report.isdigit():
        raise Outage(f"The warm jail failed: {report.decode(errors='replace') or 'it ended'}")
    return int(report)


def _stop(control: socket.socket) -> None:
    with suppress(OSError):
        control.send(zygote.STOP)
