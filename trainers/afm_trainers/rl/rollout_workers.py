"""Rollout workers: Ray actors that each play a share of a batch, so that no one event loop limits sampling.

They keep no state and every attempt has its seed, so Ray can restart a lost one and have it play its share again.
"""

import math
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from typing import Any

import ray

from afm.client.connection import open_channel, services_on
from afm.core.concurrency import gather_or_cancel
from afm.core.errors import AfmError, Outage
from afm.core.trajectory import Trajectory
from afm.runtime.settings import load_settings
from afm.telemetry import metrics
from afm.telemetry.setup import telemetry, without_port
from afm_trainers.core.run import Run
from afm_trainers.rl.rollouts import Play, RolloutRequest, RolloutRunner
from afm_trainers.training.ray.cluster import ray_cluster

_REPLAYS = 3

_Played = tuple[list[Trajectory], list[metrics.Reading]]


class RolloutWorker:
    def __init__(self, player: RolloutRunner, address: str, forwards_metrics: bool) -> None:
        self._player = player
        self._address = address
        self._play: Play | None = None
        self._readings = metrics.Forwarder(forwards_metrics)
        self._lifelong = ExitStack()
        self._lifelong.enter_context(telemetry(without_port(load_settings()), "rollouts"))

    async def play(self, attempts: Sequence[RolloutRequest]) -> _Played | AfmError:
        """Our own errors are returned: raised, Ray would wrap their message in a traceback."""
        try:
            self._play = self._play or await self._player.open(services_on(open_channel(self._address)))
            return await self._play(attempts), self._readings.take()
        except AfmError as error:
            return error


@asynccontextmanager
async def rollout_workers(run: Run, player: RolloutRunner, count: int) -> AsyncIterator[Play]:
    # They mostly wait for services, so they reserve no CPU, and never keep a trainer from being placed.
    actor: Any = ray.remote(RolloutWorker)
    actor = actor.options(num_cpus=0, scheduling_strategy="SPREAD", max_restarts=-1, max_task_retries=_REPLAYS)
    player = replace(player, concurrency=math.ceil(player.concurrency / count))

    async def play(attempts: Sequence[RolloutRequest]) -> list[Trajectory]:
        shares = await gather_or_cancel(_play_on(worker, attempts[n::count]) for n, worker in enumerate(workers))
        return [shares[index % count][index // count] for index in range(len(attempts))]

    with ray_cluster(run.settings), ExitStack() as stack:
        workers = [actor.remote(player, run.address, bool(metrics.sink)) for _ in range(count)]
        for worker in workers:
            stack.callback(ray.kill, worker)
        yield play


async def _play_on(worker: Any, attempts: Sequence[RolloutRequest]) -> list[Trajectory]:
    try:
        played: _Played | AfmError = await worker.play.remote(attempts)
    except ray.exceptions.RayActorError:
        raise Outage(f"A rollout worker was lost {_REPLAYS + 1} times in one batch. Run this again to go on.") from None
    if isinstance(played, AfmError):
        raise played
    metrics.replay(played[1])
    return played[0]
