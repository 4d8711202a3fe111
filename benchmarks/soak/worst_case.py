"""Sends each of the worst requests to an `afm up` of its own, and meanwhile watches its health and its memory."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import aiohttp
import grpc
import psutil
from starlette.routing import Mount

from afm.client.artifacts import ArtifactClient
from afm.client.connection import open_channel, services_on
from afm.core.rollouts import MAX_RECORDED_TOKENS, RolloutLimits
from afm.ports.access import CreateKeyRequest, Role
from afm.ports.ledger import MAX_CONCURRENCY, StartJobRequest
from afm.ports.model import OpenPolicyRequest
from afm.ports.rollouts import OpenRolloutRequest, RolloutAccess
from afm.ports.services import Services
from afm.ports.store import Kind, RegisterVersionRequest
from afm.runtime.files.scratch import Scratch
from afm.runtime.grpc.contracts import CONTRACTS
from afm.runtime.settings import Settings
from afm_services.gateway.app import build_app
from benchmarks.soak.installation import own_tools, own_variables
from benchmarks.soak.stand_ins import running_stand_ins
from benchmarks.soak.worst_requests import METHODS, Case, Prepared, worst_requests
from tests.support.command import AFM
from tests.support.models import write_checkpoint

HEALTH_SECONDS = 1
MEMORY_MIB = 4096
STOP_SECONDS = 5

_STAY_SECONDS = 4
_TIMEOUT_SECONDS = 300
_IDLE_SHARE = 0.2
_LEFT = "left"


@dataclass
class Served:
    request: str
    expected: str
    status: str = ""
    detail: str = ""
    seconds: float = 0.0
    health_seconds: float = 0.0
    """The longest wait for a 200."""
    health_cpu_seconds: float = 0.0
    """The most that the server computed during one such wait. Far below the wait, it shows a busy machine."""
    mib: int = 0
    stop_seconds: float = 0.0
    """From the client's leaving until the server was idle."""

    def faults(self) -> list[str]:
        checks = {
            "status": self.status in (self.expected, _LEFT),
            "health": self.health_seconds <= HEALTH_SECONDS,
            "memory": self.mib <= MEMORY_MIB,
            "stop": self.stop_seconds <= STOP_SECONDS,
        }
        return [name for name, is_met in checks.items() if not is_met]


@dataclass
class _Server:
    process: psutil.Process
    channel: grpc.aio.Channel
    http: aiohttp.ClientSession
    rollout: RolloutAccess

    async def serve(self, case: Case) -> Served:
        served = Served(f"{case.target}: {case.what}", case.status)
        started, done = time.monotonic(), asyncio.Event()
        async with asyncio.TaskGroup() as watchers:
            watchers.create_task(self._watch_health(served, done))
            watchers.create_task(self._watch_memory(served, done))
            try:
                async with asyncio.timeout(_STAY_SECONDS if case.is_long else _TIMEOUT_SECONDS):
                    served.status, served.detail = await (self._call if case.target in METHODS else self._fetch)(case)
            except TimeoutError:
                served.status = _LEFT if case.is_long else "no reply"
                served.stop_seconds = await self._until_idle()
            except aiohttp.ClientError as error:
                served.status = type(error).__name__
            done.set()
        served.seconds = round(time.monotonic() - started, 1)
        return served

    async def share_at_rest(self) -> float:
        """What the health checks alone cost. Near the idle share, they would pass for work that has not stopped."""
        await self._until_idle()
        done = asyncio.Event()
        watching = asyncio.create_task(self._watch_health(Served("", ""), done))
        share = await self._busy_share(STOP_SECONDS)
        done.set()
        await watching
        return round(share, 2)

    async def _call(self, case: Case) -> tuple[str, str]:
        """Replies are not decoded, which would delay the health checks here."""
        rpc: Any = self.channel.stream_stream(METHODS[case.target].path)
        call = rpc(iter(case.messages))
        try:
            with suppress(grpc.aio.AioRpcError):
                async for _ in call:
                    pass
            return (await call.code()).name, (await call.details())[:200]
        finally:
            call.cancel()

    async def _fetch(self, case: Case) -> tuple[str, str]:
        verb, path = case.target.split()
        headers = {"authorization": f"Bearer {self.rollout.key}"} if "{rollout}" in path else {}
        path, body = path.replace("{rollout}", self.rollout.id), _pieces(case.messages[0]) if case.messages else None
        async with self.http.request(verb, path, data=body, headers=headers) as reply:
            detail = "" if reply.ok else (await reply.text())[:200]
            async for _ in reply.content.iter_any():
                pass
            return str(reply.status), detail

    async def _watch_health(self, served: Served, done: asyncio.Event) -> None:
        while not done.is_set():
            started, computed = time.monotonic(), _cpu_seconds([self.process])
            while not await self._is_healthy() and self._family() and time.monotonic() < started + _TIMEOUT_SECONDS:
                await asyncio.sleep(0.05)
            served.health_seconds = max(served.health_seconds, round(time.monotonic() - started, 2))
            computed = round(_cpu_seconds([self.process]) - computed, 2)
            served.health_cpu_seconds = max(served.health_cpu_seconds, computed)
            await asyncio.sleep(0.05)

    async def _is_healthy(self) -> bool:
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self.http.get("/health") as reply:
                return reply.ok
        return False

    async def _watch_memory(self, served: Served, done: asyncio.Event) -> None:
        """Kills the server past the cap, as a container's limit would."""
        while not done.is_set():
            with suppress(psutil.NoSuchProcess):
                served.mib = max(served.mib, sum(one.memory_info().rss for one in self._family()) // 2**20)
                if served.mib > MEMORY_MIB:
                    self.process.kill()
            await asyncio.sleep(0.05)

    async def _until_idle(self) -> float:
        started = time.monotonic()
        while (waited := time.monotonic() - started) < _TIMEOUT_SECONDS:
            if await self._busy_share(1) < _IDLE_SHARE:
                break
        return round(waited, 1)

    async def _busy_share(self, seconds: float) -> float:
        """Of one core, with the children that start or end meanwhile. An orphan takes its time out of the sum."""
        before = _cpu_seconds(self._family(), with_ended_children=True)
        await asyncio.sleep(seconds)
        return abs(_cpu_seconds(self._family(), with_ended_children=True) - before) / seconds

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return [self.process, *self.process.children(recursive=True)]
        return []


def _cpu_seconds(processes: list[psutil.Process], *, with_ended_children: bool = False) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[: 4 if with_ended_children else 2])
    return total


async def _pieces(body: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(body), 2**16):
        yield body[start : start + 2**16]


async def serve_worst_requests(folder: Path, only: str = "") -> dict[str, Any]:
    """With `only`, just the requests whose names match it are sent."""
    log, targets, results = folder / "up.log", set(), []
    async with AsyncExitStack() as stack:
        stand_ins = await stack.enter_async_context(running_stand_ins())
        variables = {**stand_ins.variables, **own_tools(folder), "AFM_HOME": str(folder / "up")}
        process, address, url = await stack.enter_async_context(_afm_up(variables, log))
        settings = Settings(api_key=None, service_key=None)
        channel = await stack.enter_async_context(open_channel(address, settings))
        held = await _prepare(services_on(channel), folder, stand_ins.pages_url)
        # Making a request can block this loop for so long that it misses the server's closing of an idle connection.
        http = aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(keepalive_timeout=1))
        server = _Server(process, channel, await stack.enter_async_context(http), held.rollout)
        share_at_rest = await server.share_at_rest()
        for case in worst_requests(held):
            targets.add(case.target)
            if process.is_running() and re.search(only, f"{case.target}: {case.what}"):
                results.append(served := await server.serve(case))
                print(*served.faults() or ["ok"], asdict(served), flush=True)
        routes = build_app(channel, dict.fromkeys(CONTRACTS, channel), settings).routes
    return {
        "requests": len(results),
        "not_tried": sorted({*METHODS, *map(_target_of, routes)} - targets),
        "faults": {served.request: served.faults() for served in results if served.faults()},
        "slowest_health_seconds": max(served.health_seconds for served in results),
        "share_at_rest": share_at_rest,
        "most_mib": max(served.mib for served in results),
        "tracebacks": log.read_text().count("Traceback"),
    }


def _target_of(route: Any) -> str:
    return f"GET {route.path}/" if isinstance(route, Mount) else f"{min(route.methods)} {route.path}"


@asynccontextmanager
async def _afm_up(variables: dict[str, str], log: Path) -> AsyncIterator[tuple[psutil.Process, str, str]]:
    command = [*AFM, "up", "--grpc-port", "0", "--http-port", "0"]
    with log.open("w") as file:
        process = await asyncio.create_subprocess_exec(
            *command, stdout=asyncio.subprocess.PIPE, stderr=file, env=own_variables(variables)
        )
    try:
        line = await process.stdout.readline() if process.stdout else b""
        if not (places := re.search(r"gRPC on (\S+), HTTP on (\S+)", line.decode())):
            raise SystemExit(log.read_text())
        yield psutil.Process(process.pid), places[1], places[2]
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


async def _prepare(services: Services, folder: Path, pages_url: str) -> Prepared:
    with Scratch.under(folder) as scratch:
        artifacts = ArtifactClient(services.store, scratch, folder / "cache")
        for seed in (1, 0):
            checkpoint = await artifacts.put(write_checkpoint(folder / f"seed{seed}", seed=seed), Kind.CHECKPOINT)
            await services.store.register_version(RegisterVersionRequest(model="tiny", checkpoint=checkpoint))
    job = StartJobRequest(job="a" * 64, work="a", plan=b"a", concurrency=MAX_CONCURRENCY, lease_seconds=3600)
    limits = RolloutLimits(seconds=86_400, calls=1000, output_tokens=MAX_RECORDED_TOKENS)
    return Prepared(
        checkpoint=checkpoint,
        weights=(folder / "seed0/model.safetensors").read_bytes(),
        policy=await services.model.open_policy(OpenPolicyRequest(checkpoint=checkpoint)),
        job=job.job,
        round=(await services.ledger.start_job(job)).round,
        key=(await services.access.create_key(CreateKeyRequest(name="a", role=Role.CALLER))).key.id,
        pages_url=pages_url,
        rollout=await services.rollouts.open_rollout(OpenRolloutRequest(model="tiny:1", run="worst", limits=limits)),
    )
