"""Offers the agent service ten times what it is set to take."""

import asyncio
import random
import time
from statistics import quantiles

from afm.core.errors import Exhausted
from afm.sdk import AsyncClient
from benchmarks.soak.stand_ins import StandIns

MAX_CONCURRENT_CALLS = 16
_SECONDS = 30


async def overload(product: AsyncClient, stand_ins: StandIns) -> dict[str, dict[str, float]]:
    """Capacity is the rate of answers to as many callers as there is room for. Arrivals then wait for no reply."""
    rng = random.Random(0)

    async def call(answered: list[float], refused: list[float]) -> None:
        question, started = stand_ins.task(rng, "web_search").question, time.perf_counter()
        try:
            await product.ask(question, model="chat/m")
            answered.append(time.perf_counter() - started)
        except Exhausted:
            refused.append(time.perf_counter() - started)

    async def keep_calling(until: float) -> None:
        while time.monotonic() < until:
            await call(calm, [])

    calm: list[float] = []
    await call([], [])
    await asyncio.gather(*(keep_calling(time.monotonic() + _SECONDS) for _ in range(MAX_CONCURRENT_CALLS)))

    answered: list[float] = []
    refused: list[float] = []
    due = started = time.monotonic()
    async with asyncio.TaskGroup() as calls:
        while (due := due + rng.expovariate(10 * len(calm) / _SECONDS)) < started + _SECONDS:
            await asyncio.sleep(due - time.monotonic())
            calls.create_task(call(answered, refused))
    return {
        "at_capacity": _latency_metrics(calm),
        "answered_at_ten_times": _latency_metrics(answered),
        "refused": _latency_metrics(refused),
    }


def _latency_metrics(seconds: list[float]) -> dict[str, float]:
    cuts = quantiles(seconds, n=100)
    return {
        "per_second": round(len(seconds) / _SECONDS, 1),
        "p50_ms": round(1000 * cuts[49]),
        "p99_ms": round(1000 * cuts[98]),
    }
