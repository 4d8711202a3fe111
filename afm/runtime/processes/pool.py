"""Runs functions that foreign input can hang in processes of their own, which are killed and replaced.

The limit is on CPU time, and the kernel holds it. So it stops native code too, and a busy machine does not
turn an easy input into a costly one.
"""

import asyncio
import json
import os
import pickle
import signal
import sys
from contextlib import suppress
from typing import Any

from afm.core.errors import Outage
from afm.runtime.processes.worker import LENGTH

MEMORY_MIB = 2048
_START_SECONDS = 60
_WALL_PER_CPU_SECOND = 10
_HARMLESS_VARIABLES = ("PYTHONPATH", "LD_LIBRARY_PATH")


class ResourceLimitExceeded(Exception):
    """The input took more time or memory than it may."""


class ProcessPool:
    """A trusted pool keeps this process's variables and has no limit on memory."""

    def __init__(self, size: int, *, trusted: bool = False) -> None:
        self._slots = asyncio.Semaphore(size)
        self._trusted = trusted
        self._idle: list[asyncio.subprocess.Process] = []

    async def run(self, function: str, *arguments: object, cpu_seconds: float) -> Any:
        """Calls `module:name`, whose result must be JSON. Any failure but ResourceLimitExceeded is an Outage."""
        async with self._slots:
            self._idle = [worker for worker in self._idle if worker.returncode is None]
            worker = self._idle.pop() if self._idle else await self._start()
            try:
                async with asyncio.timeout(_START_SECONDS + _WALL_PER_CPU_SECOND * cpu_seconds):
                    outcome, value = await _exchange(worker, pickle.dumps((function, arguments, cpu_seconds)))
            except (asyncio.IncompleteReadError, ConnectionError):
                if await worker.wait() == -signal.SIGPROF:
                    raise ResourceLimitExceeded(f"took over {cpu_seconds:g} seconds") from None
                raise Outage(f"The worker for {function} died with status {worker.returncode}") from None
            except BaseException as error:
                await _stop(worker)
                if isinstance(error, TimeoutError):
                    raise Outage(f"{function} waited too long for something") from None
                raise
            if outcome == "memory":
                await _stop(worker)
                raise ResourceLimitExceeded("took too much memory")
            self._idle.append(worker)
        if outcome == "error":
            raise Outage(f"{function} raised {value}")
        return value

    async def aclose(self) -> None:
        while self._idle:
            await _stop(self._idle.pop())

    async def _start(self) -> asyncio.subprocess.Process:
        harmless = {name: os.environ[name] for name in _HARMLESS_VARIABLES if name in os.environ}
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "afm.runtime.processes.worker", "0" if self._trusted else str(MEMORY_MIB)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=None if self._trusted else asyncio.subprocess.DEVNULL,
            env=None if self._trusted else {**harmless, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Running calls may finish after Ctrl-C.
        )


async def _exchange(worker: asyncio.subprocess.Process, job: bytes) -> Any:
    assert worker.stdin is not None
    assert worker.stdout is not None
    worker.stdin.write(job)
    await worker.stdin.drain()
    (length,) = LENGTH.unpack(await worker.stdout.readexactly(LENGTH.size))
    return json.loads(await worker.stdout.readexactly(length))


async def _stop(worker: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        os.killpg(worker.pid, signal.SIGKILL)
    await worker.communicate()
