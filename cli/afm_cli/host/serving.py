"""Runs the services of `afm up`, `afm serve` and `afm worker` until a signal stops them."""

import asyncio
import ctypes
import gc
import logging
import secrets
import signal
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack, closing
from typing import get_args

from pydantic import SecretStr

from afm.core.errors import InvalidInput
from afm.core.records import DEFAULT_PROJECT, validated
from afm.ports.services import Services
from afm.ports.store import ResolveModelRequest
from afm.runtime.files.scratch import Scratch
from afm.runtime.grpc.contracts import CONTRACTS, contracts_of
from afm.runtime.grpc.server import CONNECTION_SECONDS, Server
from afm.runtime.settings import LOOPBACK, ServiceName, Settings
from afm_cli.host.embedded import embedded_services
from afm_cli.host.platform import open_platform, publishing_address
from afm_cli.host.sigterm import exit_on_sigterm
from afm_cli.output.terminal import print_stderr, show
from afm_services.model.probe import probe_answer

_M_MMAP_THRESHOLD = -3  # From glibc's malloc.h.


async def serve_all(settings: Settings, grpc_port: int, http_port: int) -> None:
    from afm_services.gateway.server import serve_gateway

    if settings.open_access and not settings.is_on_loopback:
        raise InvalidInput("AFM_OPEN_ACCESS: `afm up` needs keys on any address but loopback")
    configured_key, settings = settings.service_key, _with_service_key(settings)
    if settings.needs_keys:
        print_stderr("Calls need a key: `afm keys create NAME --role ROLE`, on this home, makes one.")
    with Scratch.under(settings.home) as scratch:
        gateway_url = asyncio.get_running_loop().create_future()
        async with embedded_services(settings, scratch, grpc_port, probe=True, gateway_url=gateway_url) as address:
            await _warn_of_unchecked_keys(settings)
            with publishing_address(settings.home, address, None if configured_key else settings.service_key):
                async with serve_gateway(address, http_port, settings) as url:
                    gateway_url.set_result(url)
                    await _until_stopped(
                        f"Serving {settings.home}: gRPC on {address}, HTTP on {url}\nThe console is at {url}/console/"
                    )


async def serve_one(
    settings: Settings, service: str, port: int, project: str, models: Sequence[str], health_port: int | None
) -> None:
    """What it needs of the others comes from AFM_ADDRESSES, else from AFM_ADDRESS, else from this process."""
    addresses = dict.fromkeys(get_args(ServiceName) if settings.address else (), settings.address) | settings.addresses
    addresses.pop(service, None)
    settings = settings.model_copy(update={"addresses": addresses})
    exit_on_sigterm()
    if service == "gateway":
        await _serve_gateway(settings, port)
        return
    if service == "store":
        from afm_services.store.startup import wait_for_store

        await wait_for_store(settings, print_stderr)

    # The sandbox takes no API key, so those who hold one reach it through the agent service.
    offered = [*contracts_of(service), *(["sandbox"] if service == "agent" and "sandbox" in addresses else [])]
    if service == "agent" and settings.agent_forwards_calls:
        offered = list(CONTRACTS)

    async def load_models(services: Services) -> None:
        for reference in models:
            print_stderr(f"Loading {reference}.")
            wanted = validated(ResolveModelRequest, {"project": project, "reference": reference})
            await probe_answer(services.model, project, await services.store.resolve_model(wanted))

    async with AsyncExitStack() as stack:
        scratch = stack.enter_context(Scratch.under(settings.home))
        address = await stack.enter_async_context(
            embedded_services(
                settings,
                scratch,
                port,
                offered=offered,
                probe=True,
                prepare=load_models,
                connection_seconds=CONNECTION_SECONDS,
                health_port=health_port,
            )
        )
        await _warn_of_unchecked_keys(settings)
        if service == "store":
            _tune_for_the_store()
        await _until_stopped(f"Serving {service} on {address}")


def _tune_for_the_store() -> None:
    # By default, a thread that PostgreSQL or S3 has answered waits 5 ms for the one that decodes messages.
    sys.setswitchinterval(0.0002)
    gc.freeze()  # What start-up made is not searched for garbage again.
    # By default, glibc keeps the freed parts of uploads in each thread's heap, so memory grows with every thread used.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**20)


async def run_worker(settings: Settings, concurrency: int, health_port: int | None) -> None:
    from afm_trainers.jobs.celery_worker import CeleryWorker

    logging.getLogger("afm_trainers.jobs").setLevel(logging.INFO)
    exit_on_sigterm()
    async with AsyncExitStack() as stack:
        # Only the health check is for others.
        platform = await stack.enter_async_context(open_platform(_on_loopback(settings), DEFAULT_PROJECT))
        worker = CeleryWorker(platform.services, settings, concurrency)
        if health_port:
            health = Server(health_port, settings.host)
            await health.report("broker", serving=False)
            await health.start()
            stack.push_async_callback(health.stop, 0)

            async def report_ready() -> None:
                await worker.consuming.wait()
                await health.report("broker", serving=True)

            stack.callback(asyncio.create_task(report_ready()).cancel)
        await worker.work_until(_until_stopped("Waiting for jobs"))


async def _serve_gateway(settings: Settings, port: int) -> None:
    from afm_services.gateway.server import serve_gateway

    with Scratch.under(settings.home) as scratch:
        async with (
            embedded_services(_on_loopback(_with_service_key(settings)), scratch, probe=True) as address,
            serve_gateway(address, port, settings, is_replica=True) as url,
        ):
            await _warn_of_unchecked_keys(settings)
            await _until_stopped(f"Serving gateway on {url}")


async def _warn_of_unchecked_keys(settings: Settings) -> None:
    """Whoever has made keys expects them to count. A store that runs elsewhere says so itself."""
    if settings.needs_keys or "store" in settings.addresses:
        return
    from afm_services.store.access import keys
    from afm_services.store.startup import open_database

    with closing(open_database(settings)) as database:
        has_keys = await database.read(keys.has_unrevoked_key)
        if has_keys or settings.admin_key or settings.oidc_issuers:
            remedy = "unset AFM_OPEN_ACCESS and set AFM_SERVICE_KEY" if settings.open_access else "set AFM_SERVICE_KEY"
            print_stderr(
                f"Keys are not checked on {settings.host}: a call with any key or none may do everything, "
                f"with no key's limits. To check them, {remedy} to a secret of 24 characters or more.",
                logging.WARNING,
            )


def _with_service_key(settings: Settings) -> Settings:
    """Services that are all in this process can generate their own key, which is valid nowhere else."""
    if settings.service_key or not (settings.needs_keys or settings.oidc_issuers):
        return settings
    return settings.model_copy(update={"service_key": SecretStr(secrets.token_hex(24))})


def _on_loopback(settings: Settings) -> Settings:
    return settings.model_copy(update={"host": LOOPBACK})


async def _until_stopped(ready_line: str) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    show(ready_line)
    await stopping.wait()
    print_stderr("Stopping: running calls may finish.")
