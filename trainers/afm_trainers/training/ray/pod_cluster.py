"""Makes the pods of a TrainingJob one Ray cluster. The first leads and runs the stage, and the others follow.

They begin when all have joined, and end together. A pod that is asked to stop has the leader save first, and one that
is lost ends the leader. Starting them again is the operator's work.
"""

import asyncio
import os
import signal
import socket
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

import ray
from ray.experimental.internal_kv import _internal_kv_exists
from tenacity import (
    AsyncRetrying,
    RetryError,
    Retrying,
    retry_if_not_result,
    retry_if_result,
    stop_after_delay,
    stop_when_event_set,
    wait_fixed,
)

from afm.core.errors import InvalidInput, Outage, Stopped
from afm.runtime.grpc.server import address_of
from afm.runtime.settings import Settings
from afm_trainers.training.ray.cluster import ray_head, ray_node

_POLL_SECONDS = 0.5
_ANSWER_SECONDS = 20
_STOP_KEY = b"afm/stop"

ResultT = TypeVar("ResultT")


@dataclass(frozen=True)
class PodCluster:
    leader: str
    """The first pod's host name."""
    port: int
    pods: int
    ranks: int
    """In all."""
    own_ranks: int
    """This pod's node offers Ray as many CPUs, so that ranks spread over the pods also where there is no GPU."""
    join_seconds: float
    say: Callable[[str], None]

    @property
    def address(self) -> str:
        return address_of(self.leader, self.port)


async def lead(cluster: PodCluster, settings: Settings, work: Callable[[], Awaitable[ResultT]]) -> ResultT:
    _require_token()
    with ray_head(settings.host, cluster.own_ranks, cluster.port):
        await _wait_for_all(cluster)
        gpus = int(ray.cluster_resources().get("GPU", 0))
        if gpus < cluster.ranks and (settings.device == "cuda" or (gpus and not settings.device)):
            raise Outage(f"The job has {cluster.ranks} ranks, and Ray finds {gpus} GPUs for them")
        cluster.say(f"{cluster.pods} pods have joined, for {cluster.ranks} ranks.")
        working, told = asyncio.ensure_future(work()), False
        try:
            while not (await asyncio.wait([working], timeout=_POLL_SECONDS))[0]:
                _count_nodes()
                if not told and (told := _internal_kv_exists(_STOP_KEY)):
                    signal.raise_signal(signal.SIGTERM)
            return working.result()
        finally:
            working.cancel()
            await asyncio.wait([working])


def follow(cluster: PodCluster, settings: Settings) -> None:
    """Returns when the leader has ended, however it did. Its own exit tells how."""
    _require_token()
    asked = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: asked.set())
    leader = _wait_for_leader(cluster, asked)
    with ray_node(settings.host, cluster.own_ranks, address_of(leader, cluster.port)) as node:
        cluster.say(f"Joined {cluster.leader}, whose log has the job's progress.")
        while _find(leader, cluster.port):
            if dead := node.dead_processes():
                raise Outage(f"Ray's {dead[0][0]} has ended on this pod")
            if asked.is_set():
                with suppress(ray.exceptions.RayError):  # The leader may have stopped meanwhile.
                    node.get_gcs_client().internal_kv_put(_STOP_KEY, b"1", True, timeout=2)
            time.sleep(_POLL_SECONDS)
    if asked.is_set():
        raise Stopped("Stopped on request.")


def _require_token() -> None:
    """Whoever can reach a Ray with no token can run anything on it."""
    if not os.environ.get("RAY_AUTH_TOKEN"):
        raise InvalidInput("RAY_AUTH_TOKEN: the pods of a job need one that they share")
    os.environ["RAY_AUTH_MODE"] = "token"


def _wait_for_leader(cluster: PodCluster, stop_asked: threading.Event) -> str:
    """Returns the leader's IP address."""
    stop = stop_after_delay(cluster.join_seconds) | stop_when_event_set(stop_asked)
    retrying = Retrying(retry=retry_if_not_result(bool), wait=wait_fixed(_POLL_SECONDS), stop=stop)
    with suppress(RetryError):
        return retrying(_find, cluster.leader, cluster.port)
    if stop_asked.is_set():
        raise Stopped("Stopped on request, before the job had begun.")
    raise Outage(f"The job's first pod did not answer at {cluster.address} in {cluster.join_seconds:g} seconds")


async def _wait_for_all(cluster: PodCluster) -> None:
    async def count_nodes() -> int:
        return _count_nodes()

    too_few = retry_if_result(lambda joined: joined < cluster.pods)
    retrying = AsyncRetrying(retry=too_few, wait=wait_fixed(_POLL_SECONDS), stop=stop_after_delay(cluster.join_seconds))
    try:
        await retrying(count_nodes)
    except RetryError as error:
        raise Outage(
            f"Only {error.last_attempt.result()} of {cluster.pods} pods joined in {cluster.join_seconds:g} seconds. "
            f"Each must find {cluster.leader}, and reach the others on every port"
        ) from None


def _count_nodes() -> int:
    """Raises Stopped if one was lost: that is not this pod's failure."""
    nodes = ray.nodes()
    if lost := [node["NodeManagerHostname"] for node in nodes if not node["Alive"]]:
        raise Stopped(f"The pod {lost[0]} was lost. The job goes on from its last saved step.")
    return len(nodes)


def _find(host: str, port: int) -> str:
    """The IP address that answers there, or blank."""
    with suppress(OSError), socket.create_connection((host, port), _ANSWER_SECONDS) as link:
        return str(link.getpeername()[0])
    return ""
