"""Stands in for a node behind the real API server. It runs each pod's command in nsjail, whatever its image is."""

import asyncio
import json
import ssl
from base64 import b64decode
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime

import trustme
from aiohttp import web

from afm.client.kubernetes import open_kubernetes_api
from afm.core.errors import NotFound
from afm.runtime.settings import Settings
from afm_services.environment.workspace.container import Limits
from afm_services.environment.workspace.jail import start_jail

_LIMITS = Limits(memory_mib=256, disk_mib=16, processes=32, cpus=1)


class Kubelet:
    def __init__(self, cluster):
        self.cluster = cluster
        self.pods = {}
        """Every pod that it has seen, by name."""
        self.processes = {}
        self.unpullable = set()
        self.is_running_a_command = asyncio.Event()

    async def end(self, name, terminated, **status):
        """As a kubelet reports it. The process is stopped afterwards, so that its own end is not reported."""
        process = self.processes.pop(name)
        state = {"terminated": {"finishedAt": datetime.now(UTC).strftime("%FT%TZ")} | terminated}
        await self._report(name, "Failed" if terminated["exitCode"] else "Succeeded", state, **status)
        await self._stop(process)

    async def run(self):
        while True:
            listed = {pod["metadata"]["name"]: pod for pod in await self.cluster.list("Pod")}
            for name, pod in listed.items():
                with suppress(NotFound):
                    if name not in self.pods:
                        self.pods[name] = pod
                        await self._start(name, pod["spec"]["containers"][0])
                    elif "deletionTimestamp" in pod["metadata"]:
                        await self._stop(self.processes.pop(name, None))
                        await self.cluster._request("delete", "Pod", name, grace_period_seconds=0)
                    elif name in self.processes and (code := self.processes[name].returncode) is not None:
                        await self.end(name, {"exitCode": code})
            await asyncio.sleep(0.1)

    async def attach(self, request):
        """With `stdinOnce`, the container's input ends with the first connection."""
        assert (request.query["input"], request.query["output"]) == ("1", "1")
        process, socket = (
            self.processes[request.match_info["pod"]],
            web.WebSocketResponse(protocols=["v4.channel.k8s.io"]),
        )
        await socket.prepare(request)

        async def forward_output():
            with suppress(ConnectionError):
                await socket.send_bytes(b"\1")
                while data := await process.stdout.read(2**15):
                    await socket.send_bytes(b"\1" + data)
                await socket.close()

        forwarding = asyncio.create_task(forward_output())
        try:
            async for message in socket:
                assert message.data[0] == 0
                process.stdin.write(message.data[1:])
                if b"sleep 600" in message.data:
                    self.is_running_a_command.set()
        finally:
            process.stdin.close()
            await forwarding
        return socket

    async def _start(self, name, container):
        binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}}
        body = binding | {"target": {"kind": "Node", "name": self.cluster.namespace}}
        await self.cluster._request("post", "Pod", f"{name}/binding", body=body)
        if container["image"] in self.unpullable:
            waiting = {"reason": "ErrImagePull", "message": f"failed to resolve {container['image']}: not found"}
            await self._report(name, "Pending", {"waiting": waiting})
            return
        variables = []
        for secret in (source["secretRef"]["name"] for source in container.get("envFrom", ())):
            if not (found := await self.cluster.get("Secret", secret)):
                waiting = {"reason": "CreateContainerConfigError", "message": f'secret "{secret}" not found'}
                await self._report(name, "Pending", {"waiting": waiting})
                return
            variables += [f"{key}={b64decode(value).decode()}" for key, value in found["data"].items()]
        assert (container["stdin"], container["stdinOnce"]) == (True, True)
        folders = " ".join(mount["mountPath"] for mount in container.get("volumeMounts", ()))
        command = [part.replace("$$", "$") for part in container["command"]]
        mounting = ["/bin/bash", "-c", f'mkdir -p /tmp {folders} && exec "$@"', "-"]
        self.processes[name] = await start_jail(Settings(), _LIMITS, [*mounting, "env", *variables, *command])
        await self._report(name, "Running", {"running": {}}, conditions=[{"type": "Ready", "status": "True"}])

    async def _report(self, name, phase, state, **status):
        container = {
            "name": "workspace",
            "image": "any",
            "imageID": "",
            "ready": True,
            "restartCount": 0,
            "state": state,
        }
        await self.cluster.set_status(
            {"kind": "Pod"} | self.pods[name], {"phase": phase, "containerStatuses": [container], **status}
        )

    async def _stop(self, process):
        if process:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


@asynccontextmanager
async def running_kubelet(api_server, namespace):
    """For the pods of one namespace, after which its node is named."""
    async with open_kubernetes_api(namespace, api_server.kubeconfig) as cluster:
        kubelet, application = Kubelet(cluster), web.Application()
        application.router.add_get("/attach/{namespace}/{pod}/{container}", kubelet.attach)
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
        await (runner := web.AppRunner(application, shutdown_timeout=1)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": runner.addresses[0][1]}},
        }
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": namespace}, "status": status}
        api_server.kubectl("create", "--filename=-", input=json.dumps(node))
        try:
            async with asyncio.TaskGroup() as group:
                running = group.create_task(kubelet.run())
                yield kubelet
                running.cancel()
        finally:
            for process in list(kubelet.processes.values()):
                await kubelet._stop(process)
            await runner.cleanup()
            api_server.kubectl("delete", "node", namespace)
