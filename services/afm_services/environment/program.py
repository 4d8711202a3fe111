"""Runs a team's own agent in a pod, beside the workspaces' pods, where there is no Secret of the platform's."""

import asyncio
import shlex
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from afm.client.kubernetes import KubernetesApi, Manifest
from afm.core.errors import AgentFault, InvalidInput
from afm.ports.environment import (
    HIDDEN,
    PROGRAM_STDERR_BYTES,
    PROGRAM_STDOUT_BYTES,
    SHORTEST_SECRET,
    RunProgramRequest,
    RunProgramResponse,
)
from afm.runtime.settings import Settings
from afm_services.environment.built_in import Host
from afm_services.environment.shared import SharedResources
from afm_services.environment.workspace.container import Limits
from afm_services.environment.workspace.pod import NETWORK_LABEL, Pod, PodSpec, open_cluster

_STDERR_FILE = "/tmp/.program-stderr"
_COMMAND_SECONDS = 86_400  # The caller keeps the program's time, since only it knows how long the model took.
_READING_SECONDS = 60
_KILL = b"\t\n"  # As control.sh takes it. Between commands it is a blank line.
_KILL_AGAIN_SECONDS = 0.25  # A read that times out there can lose its byte.
# The paths of real files stay, or no traceback could be read. A key may begin with a slash too.
_LIST_VARIABLES = """env -0 | while IFS= read -r -d '' pair; do
  value=${pair#*=}; [[ $value = /* && -e ${value%%:*} ]] || printf '%s\\0' "$value"
done"""

_Upcoming = Awaitable[RunProgramRequest | None]


@dataclass(frozen=True)
class ProgramPodSpec(PodSpec):
    secrets: tuple[str, ...]

    def manifest(self) -> Manifest:
        """Without a workspace's folders, which would hide the image's."""
        pod = super().manifest()
        pod["metadata"]["labels"][NETWORK_LABEL] = "program"
        pod["spec"]["volumes"] = []
        secrets = [{"secretRef": {"name": name}} for name in self.secrets]
        pod["spec"]["containers"][0] |= {"volumeMounts": [], "envFrom": secrets}
        return pod


class _ProgramPod(Pod):
    def __init__(self, cluster: KubernetesApi, spec: ProgramPodSpec) -> None:
        super().__init__(cluster, spec)
        self._sending = asyncio.Lock()

    async def run_program(
        self, request: RunProgramRequest, upcoming: asyncio.Future[RunProgramRequest | None]
    ) -> RunProgramResponse:
        exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in request.variables.items())
        killing = asyncio.create_task(self._kill_if_last(upcoming))
        try:
            try:
                ran = await self.run(
                    f"exec 2>{_STDERR_FILE}\n{exports}exec -- {shlex.join(request.arguments)}",
                    seconds=_COMMAND_SECONDS,
                    given=request.stdin,
                    kept_bytes=2 * PROGRAM_STDOUT_BYTES,
                )
            finally:
                killing.cancel()
            stderr = await self._stderr()
        except AgentFault as fault:
            return RunProgramResponse(fault=str(fault).replace("workspace", "program's pod"))
        stdout = ran.output[-PROGRAM_STDOUT_BYTES:]
        return RunProgramResponse(exit_code=ran.exit_code, stdout=stdout, stderr=stderr)

    async def _kill_if_last(self, upcoming: asyncio.Future[RunProgramRequest | None]) -> None:
        """A caller that ends its requests stops the program, and still hears what that wrote."""
        await asyncio.wait([upcoming])
        while upcoming.exception() or upcoming.result() is None:
            await self._send(_KILL)
            await asyncio.sleep(_KILL_AGAIN_SECONDS)

    async def _send(self, data: bytes) -> None:
        async with self._sending:  # A long input goes in several frames.
            await super()._send(data)

    async def _stderr(self) -> bytes:
        """It is stored with the episode. Nothing tells a Secret's variables from the image's, so all are hidden."""
        reading = f"{_LIST_VARIABLES}; tail -c {PROGRAM_STDERR_BYTES} {_STDERR_FILE} | tr -d '\\0'"
        *values, stderr = (await self.run(reading, seconds=_READING_SECONDS, kept_bytes=2**22)).output.split(b"\0")
        for value in sorted(map(bytes.strip, values), key=len, reverse=True):
            if len(value) >= SHORTEST_SECRET:
                stderr = stderr.replace(value, HIDDEN.encode())
        return stderr[-PROGRAM_STDERR_BYTES:]

    def _is_running(self, pod: Manifest | None) -> bool:
        for container in pod["status"].get("containerStatuses", ()) if pod else ():
            waiting = container.get("state", {}).get("waiting", {})
            if waiting.get("reason") == "CreateContainerConfigError" and "not found" in waiting.get("message", ""):
                raise InvalidInput(f"In the namespace {self._cluster.namespace}, {waiting['message'][:300]}")
        return super()._is_running(pod)


async def run_in_pod(
    host: Host,
    resources: SharedResources,
    requests: AsyncIterator[RunProgramRequest],
    within_lease: Callable[[_Upcoming], _Upcoming],
) -> AsyncGenerator[RunProgramResponse]:
    spec = _spec_of(await within_lease(anext(requests, None)), host.settings)
    cluster = resources.take(open_cluster, (host,))
    try:
        pod = _ProgramPod(await cluster.value(), spec)
        upcoming = asyncio.ensure_future(anext(requests, None))
        try:
            await pod.start()
            yield RunProgramResponse()
            while request := await within_lease(upcoming):
                if request.image:
                    raise InvalidInput("image: The pod has started already")
                upcoming = asyncio.ensure_future(anext(requests, None))
                yield await pod.run_program(request, upcoming)
        finally:
            upcoming.cancel()
            await asyncio.shield(pod.close())
    finally:
        cluster.release()


def _spec_of(request: RunProgramRequest | None, settings: Settings) -> ProgramPodSpec:
    if request is None or not request.image:
        raise InvalidInput("image: The first request must start a pod")
    if settings.program_secrets is None or not settings.workspace_namespace:
        raise InvalidInput("This platform makes no pods for programs: the chart's value programs.enabled is false")
    if refused := set(request.secrets) - set(settings.program_secrets.get(request.project, ())):
        raise InvalidInput(
            f"secrets: The chart's value programs.secrets does not list {min(refused)!r} for the project "
            f"{request.project!r}"
        )
    limits = Limits(
        settings.workspace_memory_mib,
        settings.workspace_disk_mib,
        settings.workspace_processes,
        settings.workspace_cpus,
    )
    return ProgramPodSpec(request.image, limits, False, True, settings.workspace_runtime_class, request.secrets)
