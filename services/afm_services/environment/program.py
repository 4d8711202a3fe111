"""Runs a team's own agent in a pod, beside the workspaces' pods, where there is no Secret of the platform's."""

import asyncio
import shlex
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass

from afm.client.kubernetes import Manifest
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
    async def run_program(self, request: RunProgramRequest) -> RunProgramResponse:
        exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in request.variables.items())
        try:
            ran = await self.run(
                f"exec 2>{_STDERR_FILE}\n{exports}exec -- {shlex.join(request.arguments)}",
                seconds=_COMMAND_SECONDS,
                given=request.stdin,
                kept_bytes=2 * PROGRAM_STDOUT_BYTES,
            )
            stderr = await self._stderr()
        except AgentFault as fault:
            return RunProgramResponse(fault=str(fault).replace("workspace", "program's pod"))
        stdout = ran.output[-PROGRAM_STDOUT_BYTES:]
        return RunProgramResponse(exit_code=ran.exit_code, stdout=stdout, stderr=stderr)

    async def _stderr(self) -> bytes:
        """It is stored with the episode. Nothing tells a Secret's variables from the image's, so all are hidden."""
        reading = f"env -0; tail -c {PROGRAM_STDERR_BYTES} {_STDERR_FILE} | tr -d '\\0'"
        *variables, stderr = (await self.run(reading, seconds=_READING_SECONDS, kept_bytes=2**22)).output.split(b"\0")
        values = {variable.partition(b"=")[2].strip() for variable in variables}
        for value in sorted(values, key=len, reverse=True):
            if len(value) >= SHORTEST_SECRET and not value.startswith(b"/"):
                stderr = stderr.replace(value, HIDDEN.encode())
        return stderr[-PROGRAM_STDERR_BYTES:]

    def _is_running(self, pod: Manifest | None) -> bool:
        for container in pod["status"].get("containerStatuses", ()) if pod else ():
            waiting = container.get("state", {}).get("waiting", {})
            if waiting.get("reason") == "CreateContainerConfigError" and "not found" in waiting.get("message", ""):
                raise InvalidInput(f"In the namespace {self._cluster.namespace}, {waiting['message'][:300]}")
        return super()._is_running(pod)


async def run_in_pod(
    host: Host, resources: SharedResources, next_request: Callable[[], Awaitable[RunProgramRequest | None]]
) -> AsyncGenerator[RunProgramResponse]:
    spec = _spec_of(await next_request(), host.settings)
    cluster = resources.take(open_cluster, (host,))
    try:
        pod = _ProgramPod(await cluster.value(), spec)
        try:
            await pod.start()
            yield RunProgramResponse()
            while request := await next_request():
                if request.image:
                    raise InvalidInput("image: The pod has started already")
                yield await pod.run_program(request)
        finally:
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
