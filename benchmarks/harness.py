"""What the benchmarks share: real services in a home of their own, alternating rounds, and the last line."""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from afm.core.records import DEFAULT_PROJECT

if TYPE_CHECKING:
    from afm_cli.host.platform import Platform

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")


@asynccontextmanager
async def own_platform(**settings: Any) -> AsyncIterator["Platform"]:
    # Imported here because the trainers' benchmarks run where there is no gRPC.
    from afm.runtime.settings import Settings
    from afm_cli.host.platform import open_platform

    with tempfile.TemporaryDirectory() as home:
        settings.setdefault("home", Path(home))
        async with open_platform(Settings(address="", **settings), DEFAULT_PROJECT) as platform:
            yield platform


async def median_rates(sides: Mapping[str, Callable[[], Awaitable[float]]], rounds: int) -> dict[str, float]:
    """Each side does some work and says how much. They take turns, so that a noisy minute costs them alike."""
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, work in sides.items():
            started = time.perf_counter()
            rates[name].append(await work() / (time.perf_counter() - started))
    return {name: statistics.median(values) for name, values in rates.items()}


def data_files(*names: str, folder: str = "") -> list[Path]:
    """Public data sets are not shipped. Without them, that part of a benchmark is left out, and says so."""
    paths = [Path(folder or (sys.argv[1] if sys.argv[1:] else "data"), name) for name in names]
    if missing := [str(path) for path in paths if not path.exists()]:
        print(f"Left out, for want of {' and '.join(missing)}. Name their folder with DATA=.")
        return []
    return paths


def print_comparison(ours: float, peer: float, **more: object) -> None:
    """Prints the last line, as JSON. Both values must be of a metric where higher is better."""
    print(json.dumps({"ours": round(ours, 3), "peer": round(peer, 3), "ratio": round(ours / peer, 2), **more}))
