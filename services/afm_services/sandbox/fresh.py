"""A new nsjail and a new interpreter for each snippet."""

import asyncio
from contextlib import ExitStack, suppress
from pathlib import Path

from afm.core.errors import Outage
from afm.ports.sandbox import ExecuteRequest, ExecuteResponse
from afm.runtime.files.scratch import Scratch
from afm.runtime.settings import Settings
from afm_services.sandbox.jail import DISK, LOG, MAX_PROCESSES, Nsjail, errors_in
from afm_services.sandbox.supervision import MOST_SLOWDOWN, RunningSnippet, Supervisor
from afm_services.sandbox.zygote import SCRIPT, STDIN_COPY

_NSJAIL_FAILED = 255
_MARGIN_SECONDS = 2  # nsjail's own limits are for when the service dies; it stops snippets sooner.


class FreshJail:
    def __init__(self, nsjail: Nsjail, settings: Settings, scratch: Scratch) -> None:
        self._nsjail = nsjail
        self._settings = settings
        self._scratch = scratch
        self._options = [
            f"--time_limit={MOST_SLOWDOWN * settings.sandbox_seconds + _MARGIN_SECONDS}",
            f"--rlimit_cpu={settings.sandbox_cpu_seconds + _MARGIN_SECONDS}",
            f"--rlimit_nproc={MAX_PROCESSES}",
            *(f"--mount=none:{folder}:tmpfs:{DISK}" for folder in ("/tmp", "/dev/shm")),
        ]

    async def run(self, request: ExecuteRequest) -> ExecuteResponse:
        with self._scratch.folder() as folder, ExitStack() as stack:
            options = list(self._options)
            for path, text in ((SCRIPT, request.code), (STDIN_COPY, request.stdin)):
                (file := folder / Path(path).name).write_bytes(text.encode())
                file.chmod(0o644)
                options.append(f"--bindmount_ro={file}:{path}")
            supervisor = Supervisor(request, self._settings, stack)
            process = await self._nsjail.start(options, [SCRIPT], folder, supervisor.streams)
            try:
                result = await supervisor.supervise(
                    RunningSnippet(process.pid, False, process.wait, lambda: _kill(process))
                )
            finally:
                _kill(process)
                await process.wait()
            # A snippet can exit with 255 too, but it cannot write to nsjail's log.
            if result.exit_code == _NSJAIL_FAILED and (setup_errors := errors_in(folder / LOG)):
                raise Outage(f"nsjail cannot start: {setup_errors}")
            return result.model_copy(update={"exit_code": 128 - result.exit_code}) if result.exit_code < 0 else result

    async def aclose(self) -> None:
        """Nothing is kept between snippets."""


def _kill(process: asyncio.subprocess.Process) -> None:
    """The snippet dies with nsjail, and as the first process of its namespace it takes all the others along."""
    with suppress(ProcessLookupError):
        process.kill()
