"""The command `afm worker`."""

import asyncio
from typing import Annotated

import typer

from afm_cli.commands.options import Home, Host

app = typer.Typer()


@app.command()
def worker(
    concurrency: Annotated[
        int,
        typer.Option(
            min=1, max=10_000, help="The most items of one batch job, such as episodes, that this worker runs at once."
        ),
    ] = 256,
    health_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="A port on which to answer gRPC health checks. Default: none.")
    ] = None,
    host: Host = None,
    home: Home = None,
) -> None:
    """Work on batch jobs of distillation and evaluation, which come from the broker at AFM_BROKER_URL."""
    from afm.core.errors import InvalidInput
    from afm.core.extras import require_extra
    from afm.runtime.settings import load_settings

    settings = load_settings(home, host)
    if not settings.broker_url:
        raise InvalidInput("A worker needs AFM_BROKER_URL. Without a broker, commands do their batches themselves")
    require_extra("services")
    require_extra("cluster")
    from afm_cli.host.serving import run_worker

    asyncio.run(run_worker(settings, concurrency, health_port))
