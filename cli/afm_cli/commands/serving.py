"""afm up and afm ask."""

import asyncio
import signal
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from afm_cli.options import AsJson, ExitCode, Home, Project
from afm_cli.terminal import complain, show, show_json

if TYPE_CHECKING:
    from afm.ports.agent import AskRequest, AskResponse
    from afm.runtime.settings import Settings

app = typer.Typer()

Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")]


class ModeChoice(StrEnum):
    AUTO = "auto"
    INSTANT = "instant"
    REASONING = "reasoning"
    AGENTIC = "agentic"


@app.command()
def up(grpc_port: Port = 50051, http_port: Port = 8080, home: Home = None) -> None:
    """Start every service in this process, on loopback."""
    from afm.runtime.extras import require_extra
    from afm.runtime.settings import load_settings

    require_extra("services")
    asyncio.run(_serve(load_settings(home), grpc_port, http_port))


async def _serve(settings: "Settings", grpc_port: int, http_port: int) -> None:
    from afm.runtime.scratch import Scratch
    from afm_cli.connection import announcing
    from afm_cli.embedded import embedded_services
    from afm_services.gateway.server import serve_gateway

    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    with Scratch.under(settings.home) as scratch:
        async with embedded_services(settings, scratch, grpc_port, probe=True) as address:
            with announcing(settings.home, address):
                async with serve_gateway(address, http_port, settings) as url:
                    show(f"Serving {settings.home}: gRPC on {address}, HTTP on {url}")
                    await stopping.wait()
            complain("Stopping: running calls may finish.")


@app.command()
def ask(
    question: str,
    mode: Annotated[ModeChoice, typer.Option(help="Force a mode.")] = ModeChoice.AUTO,
    model: Annotated[str, typer.Option(help="NAME, NAME@ALIAS or NAME:VERSION. Default: the one in production.")] = "",
    corpus: Annotated[str, typer.Option(help="Default: the one that the checkpoint names.")] = "",
    temperature: Annotated[float | None, typer.Option(help="Default: the checkpoint's.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the answer repeatable.")] = None,
    as_json: AsJson = False,
    project: Project = "default",
    home: Home = None,
) -> None:
    """Ask a model one question, and watch it work."""
    from afm.ports.agent import AskRequest
    from afm.records import checked
    from afm.runtime.settings import load_settings

    fields = {"project": project, "question": question, "model": model, "corpus": corpus, "seed": seed}
    sampling = None if temperature is None else {"temperature": temperature}
    request = checked(
        AskRequest, {**fields, "mode": None if mode is ModeChoice.AUTO else mode.value, "sampling": sampling}
    )
    result = asyncio.run(_ask(load_settings(home), request, quietly=as_json))
    if as_json:
        show_json(result)
    else:
        usage = result.usage
        show(f"\n\nAnswer: {result.answer}" if result.answer else f"\n\nNo answer: {result.trajectory.stop_detail}")
        show(
            f"Mode: {result.mode or 'none'}. Tool calls: {usage.tool_calls}. Tokens: {usage.input_tokens} in, "
            f"{usage.output_tokens} out. Cost: ${usage.full_cost:.6f}. Model: {result.model}."
        )
    raise typer.Exit(ExitCode.DONE if result.answer else ExitCode.FAILED)


async def _ask(settings: "Settings", request: "AskRequest", quietly: bool) -> "AskResponse":
    from afm.ports.agent import AskStreamRequest
    from afm_cli.connection import open_platform

    async with open_platform(settings, request.project) as platform:
        async for event in platform.services.agent.ask_stream(AskStreamRequest(ask=request)):
            if event.segment and not quietly:
                show(event.segment.text, end="")
    assert event.result is not None
    return event.result
