"""Rollout workers: Ray actors that each run a share of a batch, so that no one event loop limits sampling.

They keep no state and every request has its seed, so Ray can restart a lost one and have it run its share again.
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
from afm.telemetry.setup import telemetry, without_metrics_port
from afm_trainers.core.run import Run
from afm_trainers.rl.rollouts import RolloutRequest, RolloutRunner, RunRollouts
from afm_trainers.training.ray.cluster import ray_cluster

_MAX_RETRIES = 3

_WorkerResult = tuple[list[Trajectory], list[metrics.Reading]]


class RolloutWorker:
    def __init__(self, runner: RolloutRunner, address: str, forwards_metrics: bool) -> None:
        self._runner = runner
        self._address = address
        self._run_rollouts: RunRollouts | None = None
        self._readings = metrics.Forwarder(forwards_metrics)
        self._exit_stack = ExitStack()
        self._exit_stack.enter_context(telemetry(without_metrics_port(load_settings()), "rollouts"))

    async def run_rollouts(self, requests: Sequence[RolloutRequest]) -> _WorkerResult | AfmError:
        """Our own errors are returned: raised, Ray would wrap their message in a traceback."""
        try:
            self._run_rollouts = self._run_rollouts or await self._runner.open(services_on(open_channel(self._address)))
            return await self._run_rollouts(requests), self._readings.take()
        except AfmError as error:
            return error


@asynccontextmanager
async def rollout_workers(run: Run, runner: RolloutRunner, count: int) -> AsyncIterator[RunRollouts]:
    # They mostly wait for services, so they reserve no CPU, and never keep a trainer from being placed.
    actor: Any = ray.remote(RolloutWorker)
    actor = actor.options(num_cpus=0, scheduling_strategy="SPREAD", max_restarts=-1, max_task_retries=_MAX_RETRIES)
    runner = replace(runner, concurrency=math.ceil(runner.concurrency / count))

    async def run_rollouts(requests: Sequence[RolloutRequest]) -> list[Trajectory]:
        shares = await gather_or_cancel(_run_on_worker(worker, requests[n::count]) for n, worker in enumerate(workers))
        return [shares[index % count][index // count] for index in range(len(requests))]

    with ray_cluster(run.settings), ExitStack() as stack:
        workers = [actor.remote(runner, run.address, bool(metrics.sink)) for _ in range(count)]
        for worker in workers:
            stack.callback(ray.kill, worker)
        yield run_rollouts


async def _run_on_worker(worker: Any, requests: Sequence[RolloutRequest]) -> list[Trajectory]:
    try:
        results: _WorkerResult | AfmError = await worker.run_rollouts.remote(requests)
    except ray.exceptions.RayActorError:
        raise Outage(
            f"A rollout worker was lost {_MAX_RETRIES + 1} times in one batch. Run this again to go on."
        ) from None
    if isinstance(results, AfmError):
        raise results
    metrics.replay(results[1])
    return results[0]
