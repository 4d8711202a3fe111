"""The AgentModel: its plans in a simulated cluster, and its reconciles against a real API server."""

import json
import random
import shlex

import pytest

from afm.core.errors import InvalidInput
from afm.ports.routes import ListRoutesRequest
from afm.ports.store import Kind, MoveAliasRequest, RegisterVersionRequest, RollBackAliasRequest
from afm_operator.agent_model.plan import DesiredState, PodCounts, TrafficSplit, plan
from afm_operator.agent_model.resource import CanarySpec
from tests.support.operator_harness import condition_of, container_status


def simulate(desired, split, pod_counts, chance, broken=()):
    """Pods start, stop and drain in any order. Yields each plan with the pod counts that it was made for."""
    for _ in range(40 * desired.replicas + 40):
        planned = plan(desired, split, pod_counts)
        yield planned, dict(pod_counts)
        split = planned.split
        for version in {*pod_counts, *planned.replicas}:
            counts = pod_counts.get(version, PodCounts())
            replicas = planned.replicas.get(version, counts.replicas if chance.random() < 0.7 else 0)
            pods = max(replicas, counts.pods - (chance.random() < 0.5))
            ready = min(replicas, counts.ready + (version not in broken and chance.random() < 0.5))
            pod_counts[version] = PodCounts(replicas, ready, pods)


@pytest.mark.parametrize("surge", [True, False])
def test_plans_reach_their_end_and_route_only_to_what_is_ready(surge):
    for total in (1, 2, 3, 4, 9):
        chance, split, pod_counts = random.Random(total), TrafficSplit(1), {1: PodCounts(total, total, total)}
        canaries = [CanarySpec(version=2, weight=weight, window=f"w{weight}") for weight in (0, 10, 50, 100)]
        story = [*((1, canary) for canary in canaries), (1, None), (1, canaries[2]), (2, None), (3, None), (1, None)]
        for holder, canary in story:
            for planned, seen in simulate(DesiredState(holder, total, surge, canary), split, pod_counts, chance):
                was, split = split, planned.split
                assert split.main == was.main or seen[split.main].ready
                if split.challenger and planned.replicas.get(split.challenger):
                    assert seen[split.challenger].ready
                if surge:
                    assert planned.replicas[split.main] == total
                    assert seen[split.main].ready == total
                else:
                    assert sum(counts.pods for counts in seen.values()) <= total
            wanted = (canary.weight, canary.window) if canary else (0, "")
            assert (split.main, split.weight, split.window) == (holder, *wanted)
            assert canary or sum(counts.pods for counts in pod_counts.values()) == pod_counts[holder].ready == total

        *_, (planned, seen) = simulate(DesiredState(4, total, surge), split, pod_counts, chance, broken=[4])
        assert (planned.split, seen[1].ready) == (TrafficSplit(1), total if surge else total - 1)


class Served:
    def __init__(self, operator_harness):
        self.operator_harness, self.store = operator_harness, operator_harness.services.store

    async def register(self, count):
        artifacts = self.operator_harness.platform.artifacts
        for number in range(count):
            with artifacts.scratch.folder() as folder:
                (folder / "weights").write_text(str(number))
                checkpoint = await artifacts.put(folder, Kind.CHECKPOINT)
            await self.store.register_version(RegisterVersionRequest(model="a.b", checkpoint=checkpoint))

    async def move(self, version):
        await self.store.move_alias(MoveAliasRequest(model="a.b", version=version, override_reason="Because."))

    async def reconcile(self, *ready, name="m", **spec):
        """Changes the spec, makes these Deployments ready, and reconciles."""
        await self.operator_harness.apply(
            {"kind": "AgentModel", "metadata": {"name": name}, "spec": {"model": "a.b", **spec}}
        )
        for deployment in ready:
            await self.operator_harness.make_ready(deployment)
        self.resource = await self.operator_harness.reconcile("AgentModel", name)
        assert condition_of(self.resource, "Reconciled") == ("True", "Reconciled", "")
        return self.resource["status"]

    async def route(self):
        """Each target's version and Service, and the weight."""
        (route,) = await self.operator_harness.services.routes.list_routes(ListRoutesRequest())
        names = [(target.version, target.address.removeprefix("dns:///").split(".")[0]) for target in route.targets]
        return *names, route.weight

    async def sizes(self, kind="Deployment", field="replicas"):
        return {one["metadata"]["name"]: one["spec"][field] for one in await self.operator_harness.list(kind)}


@pytest.fixture
def served(operator_harness):
    return Served(operator_harness)


async def test_it_follows_the_alias_and_a_canary_and_says_why_it_cannot(served, operator_harness):
    await served.register(3)
    assert (await served.reconcile(replicas=2))["phase"] == "Waiting"
    assert condition_of(served.resource, "Ready")[1] == "NoAlias"
    await served.move(1)
    assert (await served.reconcile())["phase"] == "Starting"
    assert await operator_harness.services.routes.list_routes(ListRoutesRequest()) == []
    status = await served.reconcile("m-v1", "m-agent")
    assert (status["phase"], status["version"], await served.route()) == ("Ready", 1, ((1, "m-v1"), 0))

    async def written():
        kinds = ("AgentModel", "Deployment", "Service", "PodDisruptionBudget", "Event")
        return [one["metadata"]["resourceVersion"] for kind in kinds for one in await operator_harness.list(kind)]

    before = await written()
    await served.reconcile()
    assert await written() == before

    assert "has no a.b:9" in (await served.reconcile(canary={"version": 9, "weight": 50}))["canary"]["trouble"]
    status = await served.reconcile(canary={"version": 2, "window": "w"})
    assert (status["canary"]["ready"], await served.route()) == (False, ((1, "m-v1"), 0))
    status = await served.reconcile("m-v2")
    assert status["canary"] == {"version": 2, "weight": 50, "window": "w", "ready": True, "trouble": ""}
    assert await served.route() == ((1, "m-v1"), (2, "m-v2"), 50)

    template = (await operator_harness.get("Deployment", "m-v2"))["spec"]["template"]
    await served.move(2)
    assert (await served.reconcile(canary=None))["phase"] == "Updating"
    status = await served.reconcile("m-v2")
    assert (await served.route(), [one["role"] for one in status["versions"]]) == (
        ((2, "m-v2"), 0),
        ["draining", "main"],
    )
    assert (await operator_harness.get("Deployment", "m-v2"))["spec"]["template"] == template

    # A rollback within the drain finds its pods still there.
    await served.store.roll_back_alias(RollBackAliasRequest(model="a.b", from_version=2))
    await served.reconcile(drainSeconds=0)
    assert (await served.route(), await served.sizes()) == (((1, "m-v1"), 0), {"m-agent": 1, "m-v1": 2})

    await served.move(3)
    await served.reconcile()
    ended = {"exitCode": 1, "message": json.dumps({"error": "a.b:3 cannot be served: it has no tokenizer"})}
    crashing = container_status({"waiting": {"reason": "CrashLoopBackOff"}}, lastState={"terminated": ended})
    await operator_harness.add_pod(await operator_harness.get("Deployment", "m-v3"), {"containerStatuses": [crashing]})
    assert ((await served.reconcile())["version"], condition_of(served.resource, "Ready")[0]) == (1, "True")
    _, reason, message = condition_of(served.resource, "UpToDate")
    assert (reason, message.endswith("it has no tokenizer")) == ("Crashing", True)

    # Made within the same second, and first in the alphabet.
    assert (await served.reconcile(name="a"))["phase"] == "Refused"
    assert condition_of(served.resource, "Ready")[1:] == (
        "AliasTaken",
        "The AgentModel m already serves a.b@production",
    )
    for name, routes in (("a", 1), ("m", 0)):
        await operator_harness.delete("AgentModel", name)
        await operator_harness.sweep()
        assert len(await operator_harness.services.routes.list_routes(ListRoutesRequest())) == routes


async def test_with_no_spare_gpu_one_replica_is_swapped_behind_the_shared_service(served, operator_harness):
    await served.register(2)
    await served.move(1)
    operator_harness.configure(linger_seconds=70)
    await served.reconcile(gpus=2, vllmArguments=["--x", "a $(B)"], drainSeconds=0)
    await served.reconcile("m-v1", "m-agent")
    deployment = await operator_harness.get("Deployment", "m-v1")
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    variables = {one["name"]: one.get("value") for one in container["env"]}
    assert (container["image"], container["resources"]["limits"]) == ("afm:test-cuda", {"nvidia.com/gpu": "2"})
    assert "serve model --backend vllm --project default --model a.b:1" in " ".join(container["args"])
    assert shlex.split(variables["AFM_VLLM_ARGUMENTS"]) == ["--tensor-parallel-size", "2", "--x", "a $$(B)"]
    assert container["lifecycle"]["preStop"]["sleep"]["seconds"] == 70

    pod = await operator_harness.add_pod(deployment, {"phase": "Running"})
    await served.reconcile(canary={"version": 2, "weight": 10, "window": "w", "surge": False})
    assert (await served.route(), await served.sizes()) == (((1, "m-v1"), (2, ""), 10), {"m-agent": 1, "m-v1": 1})

    # The canary is ended as the alias moves, and its lack of a spare GPU still holds.
    await served.move(2)
    for _ in range(2):
        await served.reconcile(canary=None)
        assert (await served.route(), await served.sizes()) == (((1, ""), 0), {"m-agent": 1, "m-v2": 0})
    assert condition_of(served.resource, "Ready")[1] == "NoModelPods"
    await operator_harness.delete("Pod", pod["metadata"]["name"])
    await served.reconcile()
    assert ((await served.reconcile("m-v2"))["phase"], await served.route()) == ("Ready", ((2, "m-v2"), 0))
    assert not (await served.reconcile())["lending"]


async def test_the_autoscalers_count_carries_over_to_the_next_version(served, operator_harness):
    await served.register(2)
    await served.move(1)
    await served.reconcile(
        autoscaling={"maxReplicas": 6}, agents={"autoscaling": {"maxReplicas": 3, "metric": "calls"}}
    )
    await served.reconcile("m-v1", "m-agent")
    for name, replicas in (("m-v1", 4), ("m-agent", 2)):
        await operator_harness.patch("Deployment", name, {"spec": {"replicas": replicas}})
    await served.move(2)
    await served.reconcile("m-v1")
    assert await served.sizes() == {"m-agent": 2, "m-v1": 4, "m-v2": 4}
    await served.reconcile("m-v2")
    await served.reconcile()
    assert await served.sizes("HorizontalPodAutoscaler", "maxReplicas") == {"m-agent": 3, "m-v2": 6}
    assert (await served.sizes())["m-v2"] == 4

    refusals = {
        "spec.alias": {"alias": "other"},
        "spec.autoscaling.maxReplicas": {"replicas": 7},
        "spec.gpus": {"gpus": -1},
    }
    for field, change in refusals.items():
        with pytest.raises(InvalidInput, match=field):
            await served.reconcile(**change)
