"""A team's own agent in pods: the chart's rights and policies on a real API server, with a stand-in for the node."""

import asyncio
import json
from contextlib import suppress

import psutil
import pytest

from afm.core.errors import AgentFault, InvalidInput, Outage
from afm.recipe.program import ProgramSpec
from afm.runtime.settings import Settings
from afm_trainers.core.programs.launchers import open_launcher
from tests.cluster.chart.test_chart import CHART, Release, read_by
from tests.cluster.test_workspace_pods import until_no_pods
from tests.support.kubelet import running_kubelet
from tests.support.workers import until

DATABASE = {"to": [{"ipBlock": {"cidr": "10.9.0.0/24"}}]}


@pytest.fixture(scope="module")
def release(api_server):
    release = Release(api_server)
    workspaces = {"enabled": True, "apiServerCidrs": ["10.0.0.2/32"]}
    programs = {
        "enabled": True,
        "secrets": {"default": ["search", "absent"], "other": ["theirs"]},
        "egress": [DATABASE],
    }
    release.helm("install", f"--values={CHART}/values-small.yaml", workspaces=workspaces, programs=programs)
    return release


def found(kubectl, *what):
    return json.loads(kubectl("get", *what, "--output=json"))


def sleeps(kubelet):
    with suppress(psutil.NoSuchProcess):
        pods = [psutil.Process(process.pid) for process in kubelet.processes.values()]
        return any(child.name() == "sleep" for pod in pods for child in pod.children(recursive=True))
    return False


def told_to_the_service(release):
    pod = found(release.kubectl, "deployment/afm-environment")["spec"]["template"]["spec"]
    variables = {one["name"]: one.get("value", "") for one in pod["containers"][0]["env"]}
    told = {name: value for name, value in variables.items() if "WORKSPACE" in name or "PROGRAM" in name}
    return read_by(Settings, told).model_dump(exclude_unset=True)


def test_of_the_platform_a_program_reaches_only_the_gateway(release, api_server):
    namespace = told_to_the_service(release)["workspace_namespace"]
    outward = found(api_server.kubectl, "networkpolicy/afm-programs", "--namespace", namespace)["spec"]
    _, gateway, public, own = outward["egress"]
    (peer,) = gateway["to"]
    assert (gateway["ports"][0]["port"], peer["podSelector"]["matchExpressions"][0]["values"]) == (8080, ["gateway"])
    assert list(peer["namespaceSelector"]["matchLabels"].values()) == [release.namespace]
    assert ("10.0.0.0/8" in public["to"][0]["ipBlock"]["except"], own) == (True, DATABASE)

    inward = found(release.kubectl, "networkpolicy/afm-from-programs")["spec"]
    (caller,) = inward["ingress"][0]["from"]
    assert (inward["podSelector"], caller["podSelector"]) == (peer["podSelector"], outward["podSelector"])
    assert list(caller["namespaceSelector"]["matchLabels"].values()) == [namespace]


async def test_a_command_runs_from_its_image_with_only_its_projects_secrets(release, api_server, start):
    told = told_to_the_service(release)
    namespace = told["workspace_namespace"]
    api_server.kubectl(
        "create", "secret", "generic", "search", "--from-literal=KEY=/a-search-key", "--namespace", namespace
    )
    services = await start(**told, workspace_kubeconfig=api_server.kubeconfig_of(release.namespace, "afm-environment"))
    shared = found(release.kubectl, "configmap/afm-settings")["data"]
    stage = read_by(Settings, {name: shared[name] for name in ("AFM_PROGRAMS_IN_PODS", "AFM_GATEWAY_URL")})
    assert stage.gateway_url == f"http://afm-gateway.{release.namespace}.svc.cluster.local:8080"

    async def run(command, **more):
        spec = ProgramSpec(command=command, image="example.org/agent:1", **more)
        async with open_launcher(spec, "default", services.environment, stage) as launcher, launcher() as launch:
            try:
                return await launch.run({"id": "sum"}, {"OPENAI_API_KEY": "the rollout's"})
            except AgentFault as fault:
                return str(fault), launch.stderr

    async with running_kubelet(api_server, namespace) as kubelet:
        path = await run("echo $PATH")
        echo = 'echo Starting; echo "$(cat) $OPENAI_API_KEY $REGION $KEY"; echo Done >&2'
        assert await asyncio.gather(
            run(echo, env={"REGION": "$north"}, secrets=["search"]),
            run("echo No $KEY in $PATH >&2; exit 3", secrets=["search"]),
        ) == [
            '{"id": "sum"} the rollout\'s $north /a-search-key',
            ("The program exited with 3.", f"No [hidden] in {path}\n".encode()),
        ]
        pod = list(kubelet.pods.values())[-1]
        container = pod["spec"]["containers"][0]
        assert (container["image"], container["envFrom"]) == (
            "example.org/agent:1",
            [{"secretRef": {"name": "search"}}],
        )
        assert pod["metadata"]["labels"]["afm.dev/network"] == "program"
        assert ("rollout" in json.dumps(pod), pod["spec"]["automountServiceAccountToken"]) == (False, False)

        for secret, message in (("theirs", "does not list 'theirs'"), ("absent", 'secret "absent" not found')):
            with pytest.raises(InvalidInput, match=message):
                await run("true", secrets=[secret])

        spec = ProgramSpec(command="echo Connecting >&2; sleep 600", image="example.org/agent:1")
        async with open_launcher(spec, "default", services.environment, stage) as launcher, launcher() as launch:
            running = asyncio.create_task(launch.run({}, {}))
            await until(lambda: sleeps(kubelet))
            running.cancel()
            with pytest.raises(asyncio.CancelledError):
                await running
            assert launch.stderr == b"Connecting\n"

        for is_cancelled in (True, False):
            await until_no_pods(kubelet)
            kubelet.is_running_a_command.clear()
            running = asyncio.create_task(run("sleep 600"))
            await kubelet.is_running_a_command.wait()
            running.cancel() if is_cancelled else await kubelet.cluster.delete("Pod", next(iter(kubelet.processes)))
            with pytest.raises(asyncio.CancelledError if is_cancelled else Outage):
                await running
