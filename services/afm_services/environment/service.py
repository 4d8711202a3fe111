"""The environment service's RPCs. An episode lasts as long as its call, so a caller that dies leaves none behind."""

import asyncio
import json
from collections import OrderedDict, defaultdict, deque
from collections.abc import AsyncIterator, Awaitable
from contextlib import ExitStack, aclosing
from importlib import import_module
from typing import TypeVar

from afm.core.errors import Exhausted, InvalidInput, RetriesExhausted
from afm.core.extras import require_extra
from afm.core.habits import NATIVE
from afm.core.tasks import TaskEnvironment
from afm.core.upstream import UpstreamRequest
from afm.environments.base import Environment
from afm.environments.plugins import environment_class, new_environment
from afm.ports.environment import (
    MAX_QUEUE_SECONDS,
    CheckTasksRequest,
    EpisodeTask,
    GetCodeDigestsRequest,
    GetCodeDigestsResponse,
    Operation,
    RunEpisodeRequest,
    RunEpisodeResponse,
    RunProgramRequest,
    RunProgramResponse,
)
from afm.ports.services import Services
from afm.runtime.files.scratch import Scratch
from afm_services.environment import shared
from afm_services.environment.built_in import Host
from afm_services.environment.instance import Instance
from afm_services.upstream.caller import UpstreamClients

_MAX_WARM_KINDS = 8
_REFILL_SECONDS = 0.005

_RequestT = TypeVar("_RequestT")
_Kind = tuple[str, str]
"""An environment's name, and its options as JSON."""


def _kind_of(named: TaskEnvironment) -> _Kind:
    return named.name, json.dumps(named.options, sort_keys=True)


def _code_digest_of(given: EpisodeTask) -> str:
    named = given.task().environment
    assert named is not None
    try:
        return new_environment(named)._code_digest
    except InvalidInput as error:
        raise InvalidInput(f"Task {given.id!r}: {error}") from None


class EnvironmentService:
    """No environment is imported or started before it is asked for."""

    def __init__(self, services: Services, upstream: UpstreamClients, scratch: Scratch) -> None:
        self._host = Host(services, upstream, scratch)
        self._settings = upstream.settings
        self._resources = shared.SharedResources()
        self._slots = asyncio.Semaphore(self._settings.environment_episodes)
        self._own_slots: dict[str, dict[int, asyncio.Semaphore]] = defaultdict(dict)
        self._instances: set[Instance] = set()
        self._warm: OrderedDict[_Kind, deque[Instance]] = OrderedDict()
        self._cooling: dict[_Kind, asyncio.TimerHandle] = {}
        self._loaded: set[str] = set()
        if self._settings.workspace_namespace:  # It removes the pods of a killed replica, even if no episode comes.
            require_extra("kubernetes")
            from afm_services.environment.workspace.pod import open_cluster

            self._resources.take(open_cluster, (self._host,))

    async def check_tasks(self, request: CheckTasksRequest) -> None:
        for task in request.tasks:
            try:
                await self._check(task, request)
            except InvalidInput as error:
                raise InvalidInput(f"Task {task.id!r}: {error}") from None

    async def get_code_digests(self, request: GetCodeDigestsRequest) -> GetCodeDigestsResponse:
        return GetCodeDigestsResponse(digests=await asyncio.to_thread(tuple, map(_code_digest_of, request.tasks)))

    async def run_episode(self, requests: AsyncIterator[RunEpisodeRequest]) -> AsyncIterator[RunEpisodeResponse]:
        request = await self._within_lease(anext(requests, None))
        if request is None or request.task is None:
            raise InvalidInput("operation: The first request must start an episode")
        task = request.task.task()
        assert task.environment is not None
        instance = await self._admitted(task.environment)
        try:
            instance.assign(task, request)
            instance.environment.wants_attachments = request.wants_attachments
            while request:
                yield await instance.respond(request)
                if request.task:  # Only once the first reply is on its way, which preparing others would hold up.
                    asyncio.get_running_loop().call_later(_REFILL_SECONDS, self._refill, task.environment)
                is_last = request.operation is Operation.CLOSE
                request = None if is_last else await self._within_lease(anext(requests, None))
                if request and request.task:
                    raise InvalidInput("operation: The episode has started already")
        finally:
            instance.close()

    async def run_program(self, requests: AsyncIterator[RunProgramRequest]) -> AsyncIterator[RunProgramResponse]:
        require_extra("kubernetes")
        await asyncio.to_thread(import_module, "afm_services.environment.program")  # Or it would stall every call.
        from afm_services.environment.program import run_in_pod

        async with aclosing(run_in_pod(self._host, self._resources, requests, self._within_lease)) as responses:
            async for response in responses:
                yield response

    async def aclose(self) -> None:
        for kind in list(self._warm):
            self._cool(kind)
        await asyncio.gather(*(instance.close() for instance in list(self._instances)))
        await self._resources.aclose()

    async def _check(self, given: EpisodeTask, request: CheckTasksRequest) -> None:
        task = given.task()
        assert task.environment is not None
        await self._load(given.environment)
        instance = self._new(task.environment)
        environment, named = instance.environment, f"The environment {given.environment}"
        try:
            instance.assign(task, UpstreamRequest(project=request.project, upstream=request.upstream))
            await instance.check()
            if environment.replaces_observations and request.dialect not in ("", NATIVE):
                raise InvalidInput(f"{named} replaces its observations, which only the native dialect can do")
            if not (environment._has_score or given.has_verifier):
                raise InvalidInput(
                    f"{named} gives no score, so the task needs an answer, or a verifier that takes none"
                )
            if request.needs_solution and not environment._has_solution:
                raise InvalidInput(f"{named} has no solution for it")
        finally:
            await asyncio.shield(instance.close())

    async def _within_lease(self, coming: Awaitable[_RequestT]) -> _RequestT:
        seconds = self._settings.environment_lease_seconds
        try:
            async with asyncio.timeout(seconds):
                return await coming
        except TimeoutError:
            raise RetriesExhausted(
                f"The episode's lease ran out: no step came in {seconds:g} seconds (AFM_ENVIRONMENT_LEASE_SECONDS)"
            ) from None

    async def _admitted(self, named: TaskEnvironment) -> Instance:
        """Waits for a place, which the instance holds until it is closed."""
        await self._load(named.name)
        slots, own = [self._slots], self._own_slots[named.name]
        if limit := Instance(named, self._host, self._resources).environment.max_episodes:
            # Its own comes first, so that an episode which waits for it keeps no other environment's waiting.
            slots.insert(0, own.setdefault(limit, asyncio.Semaphore(limit)))
        with ExitStack() as places:
            try:
                async with asyncio.timeout(MAX_QUEUE_SECONDS):
                    for slot in slots:
                        await slot.acquire()
                        places.callback(slot.release)
            except TimeoutError:
                raise Exhausted(f"The environment service was full for {MAX_QUEUE_SECONDS:,} seconds") from None
            instance = self._warm_or_new(named)
            instance.on_closed.callback(places.pop_all().close)
        return instance

    async def _load(self, name: str) -> None:
        if name not in self._loaded:
            await asyncio.to_thread(environment_class, name)  # An import can take seconds.
            self._loaded.add(name)

    def _new(self, named: TaskEnvironment) -> Instance:
        self._instances.add(instance := Instance(named, self._host, self._resources))
        instance.on_closed.callback(self._instances.discard, instance)
        return instance

    def _warm_or_new(self, named: TaskEnvironment) -> Instance:
        if environment_class(named.name).prepare is Environment.prepare:
            return self._new(named)
        kind = _kind_of(named)
        warm = self._warm.setdefault(kind, deque())
        self._warm.move_to_end(kind)
        for failed in [one for one in warm if one.has_failed_to_prepare]:  # What stopped it may have passed.
            warm.remove(failed)
            failed.close()
        if kind in self._cooling:
            self._cooling[kind].cancel()
        self._cooling[kind] = asyncio.get_running_loop().call_later(shared.IDLE_SECONDS, self._cool, kind)
        if len(self._warm) > _MAX_WARM_KINDS:
            self._cool(next(iter(self._warm)))
        return warm.popleft() if warm else self._new(named)

    def _refill(self, named: TaskEnvironment) -> None:
        warm = self._warm.get(_kind_of(named))  # None if it has cooled, or has nothing to prepare.
        while warm is not None and len(warm) < self._settings.environment_warm:
            warm.append(self._new(named))
            warm[-1].prepare()

    def _cool(self, kind: _Kind) -> None:
        self._cooling.pop(kind).cancel()
        for instance in self._warm.pop(kind):
            instance.close()
