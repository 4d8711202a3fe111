"""Runs a command's work against the services. It imports them late, so that `afm --help` stays quick."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from afm_cli.host.platform import Platform

ResultT = TypeVar("ResultT")


def on_platform(home: Path | None, project: str, work: Callable[["Platform"], Awaitable[ResultT]]) -> ResultT:
    from afm.runtime.settings import load_settings
    from afm_cli.host.platform import open_platform

    async def run() -> ResultT:
        async with open_platform(load_settings(home), project) as platform:
            return await work(platform)

    return asyncio.run(run())
