"""Runs each snippet in a fresh nsjail. There is no path on which code runs outside one."""

import asyncio
from contextlib import suppress
from pathlib import Path

from afm.errors import Exhausted, Outage
from afm.ports.sandbox import ExecuteRequest, ExecuteResponse, ExecutionStatus
from afm.runtime.scratch import Scratch
from afm.runtime.settings import Settings
from afm_services.sandbox.jail import SCRIPT, find_nsjail, interpreter_command, jail_options

MAX_QUEUED = 1024
_NSJAIL_FAILED = 255


class JailSandbox:
    def __init__(self, settings: Settings, scratch: Scratch) -> None:
        self._settings = settings
        self._scratch = scratch
        self._nsjail = find_nsjail(settings)
        self._options = jail_options(settings)
        self._workers = asyncio.Semaphore(settings.sandbox_workers)
        self._queued = 0
        self._has_worked = False

    async def execute(self, request: ExecuteRequest) -> ExecuteResponse:
        if not self._has_worked:  # Or a jail in which Python cannot start would pass for failing code.
            await self.check()
        return await self._in_turn(request)

    async def _in_turn(self, request: ExecuteRequest) -> ExecuteResponse:
        if self._queued >= MAX_QUEUED:
            raise Exhausted(f"{MAX_QUEUED} snippets are already waiting for the sandbox")
        self._queued += 1
        try:
            async with self._workers:
                with self._scratch.folder() as folder:
                    return await self._run(request, folder)
        finally:
            self._queued -= 1

    async def check(self) -> None:
        """Runs a real snippet, and raises Outage with the cause unless it works."""
        result = await self._in_turn(ExecuteRequest(code="print(6 * 7)"))
        if result.stdout != "42\n":
            raise Outage(f"nsjail cannot start Python (exit code {result.exit_code}): {result.stderr[-600:]}")
        self._has_worked = True

    async def _run(self, request: ExecuteRequest, folder: Path) -> ExecuteResponse:
        process = await self._start(request, folder)
        limit_reached: list[ExecutionStatus] = []

        def stop(status: ExecutionStatus) -> None:
            # The snippet dies with nsjail, and as the first process of its namespace it takes all the others along.
            limit_reached.append(status)
            with suppress(ProcessLookupError):
                process.kill()

        async def read(stream: asyncio.StreamReader | None) -> str:
            assert stream is not None
            kept, limit = b"", self._settings.sandbox_output_bytes
            while data := await stream.read(2**16):
                if len(kept) + len(data) > limit:
                    stop(ExecutionStatus.OUTPUT_LIMIT)
                kept += data[: limit - len(kept)]
            return kept.decode(errors="replace")

        timer = asyncio.get_running_loop().call_later(self._settings.sandbox_seconds, stop, ExecutionStatus.TIME_LIMIT)
        try:
            stdout, stderr, exit_code = await asyncio.gather(read(process.stdout), read(process.stderr), process.wait())
        finally:
            timer.cancel()
            if process.returncode is None:
                stop(ExecutionStatus.FAILED)
                await process.wait()

        # A snippet can exit with 255 too, but it cannot write to nsjail's log.
        if exit_code == _NSJAIL_FAILED and (complaints := _complaints(folder / "log")):
            raise Outage(f"nsjail cannot start: {complaints}")
        status = limit_reached[0] if limit_reached else _status_of(exit_code, stderr)
        return ExecuteResponse(status=status, exit_code=exit_code, stdout=stdout, stderr=stderr)

    async def _start(self, request: ExecuteRequest, folder: Path) -> asyncio.subprocess.Process:
        if self._nsjail is None:
            raise Outage(f"nsjail cannot start: {self._settings.nsjail or 'nsjail'} was not found")
        (folder / "main.py").write_text(request.code, encoding="utf-8")
        (folder / "main.py").chmod(0o644)
        (folder / "stdin").write_text(request.stdin, encoding="utf-8")
        files = ["--log=log", f"--bindmount_ro={folder / 'main.py'}:{SCRIPT}"]
        with (folder / "stdin").open("rb") as stdin:
            try:
                return await asyncio.create_subprocess_exec(
                    *(str(Path(self._nsjail).absolute()), *files, *self._options, "--", *interpreter_command()),
                    stdin=stdin,
                    stdout=asyncio.subprocess.PIPE,
                    stderr=asyncio.subprocess.PIPE,
                    cwd=folder,
                    env={},
                    start_new_session=True,  # Ctrl-C at the terminal must not pass for the snippet's own failure.
                )
            except OSError as error:
                raise Outage(f"nsjail cannot start: {error}") from None


def _complaints(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    if not any(line.startswith(("[E]", "[F]")) for line in lines):
        return ""
    return "; ".join(line.partition(" ")[2].partition(" ")[2] for line in lines if "logParams" not in line)[:600]


def _status_of(exit_code: int, stderr: str) -> ExecutionStatus:
    if exit_code == 0:
        return ExecutionStatus.OK
    out_of_memory = "MemoryError" in stderr.rstrip().rpartition("\n")[2].partition(":")[0]
    return ExecutionStatus.MEMORY_LIMIT if out_of_memory else ExecutionStatus.FAILED
