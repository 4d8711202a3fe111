"""Runs the soak, ends with a line of JSON, and exits with 1 if a check failed."""

import argparse
import asyncio
import json
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack, aclosing, suppress
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
import psutil

from afm.agent.offered_tools import with_offered_tools
from afm.client.artifacts import ArtifactClient
from afm.client.connection import connect
from afm.client.policy_resolver import PolicyResolver
from afm.core.records import DEFAULT_PROJECT
from afm.ports.access import CreateKeyRequest, Role
from afm.ports.store import Kind, RegisterVersionRequest
from afm.runtime.files.scratch import Scratch
from afm.runtime.settings import Settings
from afm.sdk import AsyncClient
from benchmarks import harness  # noqa: F401  It sets gRPC's variables.
from benchmarks.soak.clients import Clients
from benchmarks.soak.installation import Installation, installed
from benchmarks.soak.overload import MAX_CONCURRENT_CALLS, overload
from benchmarks.soak.pass_marks import failed_checks
from benchmarks.soak.recovery import seconds_until_serving
from benchmarks.soak.stand_ins import TOOLS, StandIns, running_stand_ins
from benchmarks.soak.worst_case import serve_worst_requests
from tests.support.models import write_checkpoint

_DOWN_SECONDS = 10

Memory = defaultdict[tuple[str, int], list[float]]


async def soak(folder: Path, seconds: float) -> dict[str, Any]:
    async with AsyncExitStack() as stack:
        stand_ins = await stack.enter_async_context(running_stand_ins())
        installation = stack.enter_context(installed(folder, stand_ins.variables))
        clients = await _clients_of(installation, stand_ins, folder, stack)
        memory: Memory = defaultdict(list)
        watching = asyncio.create_task(_watch_memory(installation, memory))
        until = time.monotonic() + seconds
        working = (clients.keep_working(work, seed, until) for seed, work in enumerate(clients.mix()))
        recoveries, *_ = await asyncio.gather(_kill_in_turn(installation, clients, seconds), *working)
        watching.cancel()
        lost = await clients.lost_writes()

        agent = installation.services["agent"]
        agent.variables["AFM_CALLS_AT_ONCE__AGENT"] = str(MAX_CONCURRENT_CALLS)
        agent.stop()
        await asyncio.to_thread(agent.start)
        await asyncio.sleep(5)  # For the client to connect again.
        return {
            "endings": clients.endings,
            "slowest_seconds": round(clients.slowest, 1),
            "faults": clients.faults,
            "tracebacks": {
                name: found
                for name, one in installation.services.items()
                if (found := one.log.read_text().count("Traceback"))
            },
            "acknowledged": clients.acknowledged(),
            "lost": lost,
            "serves_again_seconds": recoveries,
            "memory_mib": _growth(memory),
            "overload": await overload(clients.product, stand_ins),
        }


async def _clients_of(installation: Installation, stand_ins: StandIns, folder: Path, stack: AsyncExitStack) -> Clients:
    places = installation.addresses

    def settings(**given: Any) -> Settings:
        given = {"api_key": None, "service_key": None, "addresses": places} | given
        return Settings(**given)

    async with connect(places["store"], settings=settings(service_key=installation.service_key)) as own:
        requests = (
            CreateKeyRequest.model_validate({"name": role, "role": role, "limits": {"calls_per_minute": 10**6}})
            for role in (Role.CALLER, Role.TRAINER)
        )
        caller, trainer = [(await own.access.create_key(request)).secret for request in requests]
    trainers = settings(api_key=trainer, chat_models=stand_ins.chat_models)
    services = await stack.enter_async_context(connect(places["store"], trainers.addresses, trainers))
    artifacts = ArtifactClient(services.store, stack.enter_context(Scratch.under(folder)), folder / "cache")
    checkpoint = await artifacts.put(write_checkpoint(folder / "tiny"), Kind.CHECKPOINT)
    await services.store.register_version(RegisterVersionRequest(model="tiny", checkpoint=checkpoint))
    policies = await stack.enter_async_context(aclosing(PolicyResolver(services, trainers.chat_models)))
    _, policy = await policies.find(DEFAULT_PROJECT, "chat/m")
    product = await stack.enter_async_context(AsyncClient(places["agent"], api_key=caller))
    http = await stack.enter_async_context(
        aiohttp.ClientSession(installation.url, headers={"Authorization": f"Bearer {caller}"})
    )
    return Clients(
        stand_ins,
        product,
        http,
        services,
        artifacts,
        policy,
        await with_offered_tools(policy.habits, TOOLS, services.tools),
    )


async def _kill_in_turn(installation: Installation, clients: Clients, seconds: float) -> dict[str, float | None]:
    """For each part, how long after its start it served again. The next is not killed before that."""
    recoveries = {}
    started, turn = time.monotonic(), seconds / (len(installation.parts) + 1)
    for number, (name, part) in enumerate(installation.parts.items(), 1):
        await asyncio.sleep(started + number * turn - time.monotonic())
        done = sum(endings["done"] for endings in clients.endings.values())
        print(
            f"{time.monotonic() - started:5.0f} s: {done:,} done, {clients.faults.total()} faults. Killing {name}.",
            flush=True,
        )
        await asyncio.to_thread(part.stop)
        await asyncio.sleep(min(_DOWN_SECONDS, turn / 4))
        await asyncio.to_thread(part.start)
        recoveries[name] = await seconds_until_serving(name, clients)
    return recoveries


async def _watch_memory(installation: Installation, memory: Memory) -> None:
    while True:
        for name, service in installation.services.items():
            with suppress(psutil.NoSuchProcess):
                if found := service.resident_mib():
                    memory[name, found[0]].append(found[1])
        await asyncio.sleep(2)


def _growth(memory: Memory) -> dict[str, list[int]]:
    """Each service's longest life, in its second quarter and in its last."""
    longest = {name: life for (name, _), life in sorted(memory.items(), key=lambda item: len(item[1]))}
    return {
        name: [round(median(life[len(life) // 4 : len(life) // 2])), round(median(life[-len(life) // 4 :]))]
        for name, life in sorted(longest.items())
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--phase", choices=["worst", "kills"], help="Run this phase alone.")
    parser.add_argument("--minutes", type=float, default=20, help="How long the clients work while parts are killed.")
    parser.add_argument("--only", default="", metavar="REGEX", help="Send only the worst requests whose names match.")
    options, folder = parser.parse_args(), Path(tempfile.mkdtemp(prefix="afm-soak-"))
    found: dict[str, Any] = {}
    if options.phase != "kills":
        found["worst"] = asyncio.run(serve_worst_requests(folder, options.only))
    if options.phase != "worst":
        found["kills"] = asyncio.run(soak(folder, 60 * options.minutes))
    print(json.dumps(found | {"broken": (broken := failed_checks(found))}))
    if broken:
        sys.exit(f"Broken: {'; '.join(broken)}. The services' logs are in {folder}.")
    shutil.rmtree(folder)


main()
