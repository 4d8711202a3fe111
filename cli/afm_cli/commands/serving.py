"""afm up and afm serve."""

import asyncio
from enum import StrEnum
from typing import Annotated

import typer

from afm_cli.commands.options import Home, Host, Project
from afm_cli.host.telemetry import watch

app = typer.Typer()

Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")]


class ServiceChoice(StrEnum):
    MODEL = "model"
    AGENT = "agent"
    SEARCH = "search"
    CRAWL = "crawl"
    SANDBOX = "sandbox"
    REWARD = "reward"
    STORE = "store"
    TOOLS = "tools"
    GATEWAY = "gateway"


class BackendChoice(StrEnum):
    EMBEDDED = "embedded"
    VLLM = "vllm"


@app.command()
def up(grpc_port: Port = 50051, http_port: Port = 8080, host: Host = None, home: Home = None) -> None:
    """Start every service in this process."""
    from afm.core.extras import require_extra
    from afm.runtime.settings import load_settings

    require_extra("services")
    from afm_cli.host.serving import host_all

    asyncio.run(host_all(load_settings(home, host), grpc_port, http_port))


@app.command()
def serve(
    context: typer.Context,
    service: Annotated[ServiceChoice, typer.Argument(help=f"One of {', '.join(ServiceChoice)}.")],
    port: Port = 50052,
    host: Host = None,
    backend: Annotated[
        BackendChoice | None, typer.Option(help="What runs the weights. Default: AFM_MODEL_BACKEND.")
    ] = None,
    model: Annotated[list[str] | None, typer.Option(help="Load this version before taking calls.")] = None,
    project: Project = "default",
    health_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Also answer gRPC health checks here, with no TLS.")
    ] = None,
    home: Home = None,
) -> None:
    """Start one service."""
    from afm.core.errors import InvalidInput
    from afm.core.extras import require_extra
    from afm.runtime.settings import load_settings

    if (backend or model) and service is not ServiceChoice.MODEL:
        raise InvalidInput("--backend and --model are for `afm serve model`")
    require_extra("services")
    from afm_cli.host.serving import host_one

    watch(context, service.value)
    settings = load_settings(home, host).model_copy(update={"model_backend": backend.value} if backend else {})
    asyncio.run(host_one(settings, service.value, port, project, model or [], health_port))
