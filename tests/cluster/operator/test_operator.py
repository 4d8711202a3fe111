"""The operator as a process, with only the rights that the chart gives it, and the command that its Jobs run."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest

from afm.core.errors import Outage
from afm.recipe.loading import load_recipe
from afm_operator import promotion
from afm_operator.agent_pipeline import KIND
from afm_operator.core.controller import Controller
from afm_operator.core.kind import ResourceKind
from tests.support.command import AFM, ROOT, SMALL_RUN, afm_json, report_of
from tests.support.operator_harness import condition_of

RECIPE = {"kind": "AgentPipeline", "metadata": {"name": "one"}, "spec": {"tasks": {"generator": "rehearsal"}}}


async def eventually(look):
    async with asyncio.timeout(120):
        while not (found := await look()):
            await asyncio.sleep(0.1)
    return found


async def test_one_replica_acts_on_events_and_the_standby_takes_over(operator_harness, api_server, tmp_path):
    place = ("--namespace", operator_harness.namespace)
    rights = api_server.helm("template", "afm", ROOT / "charts/afm", "--show-only=templates/rbac.yaml", *place)
    api_server.kubectl("apply", "-f-", *place, input=rights)
    command = [*AFM, "operator", "--kubeconfig", api_server.kubeconfig_of(operator_harness.namespace, "afm-operator")]
    settings = {"NAMESPACE": operator_harness.namespace, "LEASE_SECONDS": "30", "RESYNC_SECONDS": "3600"}
    env = os.environ | {f"AFM_OPERATOR_{name}": value for name, value in settings.items()}
    env |= {"AFM_ADDRESSES__STORE": operator_harness.platform.address}

    async def image_of(job):
        found = await eventually(lambda: operator_harness.get("Job", job))
        return found["spec"]["template"]["spec"]["containers"][0]["image"]

    async def is_complete():
        return (await operator_harness.get("AgentPipeline", "one"))["status"]["phase"] == "Complete"

    with ExitStack() as stack:
        replicas = {}
        for image in ("first", "second"):
            log = stack.enter_context((tmp_path / image).open("w"))
            replicas[image] = subprocess.Popen(command, env=env | {"AFM_OPERATOR_IMAGE": image}, stderr=log)
            stack.callback(replicas[image].wait)
            stack.callback(replicas[image].kill)
        await eventually(lambda: operator_harness.get("Lease", "afm-operator"))
        await operator_harness.apply(RECIPE)
        leader = await image_of("one-1-prepare")
        await operator_harness.finish_job(
            "one-1-prepare", {"pending": [], "stages": {}, "accuracy": {}, "candidate": ""}
        )
        await eventually(is_complete)
        (standby,) = replicas.keys() - {leader}
        assert "Leading" not in (tmp_path / standby).read_text()

        replicas[leader].send_signal(signal.SIGTERM)
        assert await asyncio.to_thread(replicas[leader].wait, 60) == 0
        await operator_harness.apply(RECIPE | {"metadata": {"name": "two"}})
        assert await image_of("two-1-prepare") == standby

    assert (await operator_harness.events("one")).count("RoundStarted") == 1
    assert "finalizers" not in (await operator_harness.get("AgentPipeline", "one"))["metadata"]
    for image in replicas:
        assert "orbidden" not in (tmp_path / image).read_text()


async def test_a_reconcile_that_fails_is_a_condition_and_no_event_hurries_the_next(operator_harness):
    reconciles = []

    async def fail(_):
        reconciles.append(time.monotonic())
        raise Outage("The store is down")

    await operator_harness.apply(RECIPE)
    kind = ResourceKind(KIND.name, KIND.short_name, KIND.spec, KIND.status, fail)
    controller = Controller(kind, operator_harness.cluster, operator_harness.services, operator_harness.settings)
    running = asyncio.create_task(controller.run())

    async def has_had_three():
        controller.enqueue("one")
        return len(reconciles) == 3

    await eventually(has_had_three)
    running.cancel()
    assert reconciles[1] - reconciles[0] >= 1
    assert reconciles[2] - reconciles[1] >= 2
    resource = await operator_harness.get("AgentPipeline", "one")
    assert condition_of(resource, "Reconciled") == ("False", "Outage", "The store is down")
    assert await operator_harness.events("one") == ["Outage"]


async def test_a_promotions_own_writes_do_not_hurry_its_next_reconcile(operator_harness):
    reconciles = []

    async def look(_):
        reconciles.append(time.monotonic())

    await operator_harness.apply(
        {"kind": "Promotion", "metadata": {"name": "p"}, "spec": {"agentModel": "m", "candidate": "m:2"}}
    )
    controller = Controller(
        replace(promotion.KIND, reconcile=look),
        operator_harness.cluster,
        operator_harness.services,
        operator_harness.settings,
    )
    running = asyncio.create_task(controller.run())

    async def has_had_two():
        controller.enqueue("p")
        return len(reconciles) >= 2

    await eventually(has_had_two)
    running.cancel()
    assert reconciles[1] - reconciles[0] >= 2


@pytest.mark.parametrize("command", ["job recipe.json --stages tasks", "gate m:1 --name evidence"])
def test_a_stopped_command_leaves_the_exit_code_that_its_job_does_not_count(command, tmp_path):
    (tmp_path / "recipe.json").write_text(json.dumps(RECIPE | {"apiVersion": "afm.dev/v1alpha1"}))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(120)
        env = os.environ | {"AFM_HOME": str(tmp_path), "AFM_ADDRESS": f"127.0.0.1:{silent.getsockname()[1]}"}
        with subprocess.Popen([*AFM, *command.split()], env=env, cwd=tmp_path) as process, silent.accept()[0]:
            process.terminate()
            assert process.wait() == 143


def test_a_job_reuses_what_afm_run_finished_and_leaves_its_outcome(trained_home, tmp_path):
    def job(recipe, stages):
        (tmp_path / "recipe.json").write_text(json.dumps(recipe))
        env = os.environ | {"AFM_HOME": str(trained_home), "AFM_OUTCOME_FILE": str(tmp_path / "outcome")}
        subprocess.run([*AFM, "job", "recipe.json", "--stages", stages], env=env, cwd=tmp_path, check=False)
        return json.loads((tmp_path / "outcome").read_text())

    report = report_of(trained_home)
    assert afm_json("report", "quickstart", home=trained_home) == report
    recipe = load_recipe(SMALL_RUN[1], SMALL_RUN[3::2]).written()

    reused = job(recipe, "evaluate")
    assert (reused["exit"], reused["pending"], reused["candidate"]) == (0, [], report["promotion"]["candidate"])
    assert reused["accuracy"] == {name: found["accuracy"] for name, found in report["evaluations"].items()}
    recipe["spec"]["rl"]["steps"] += 1
    assert job(recipe, "tasks,distill,base")["pending"] == ["rl", "evaluate", "promote"]
    recipe["spec"]["tasks"] = {"file": "absent.jsonl"}
    refused = job(recipe, "tasks,distill,base")
    assert refused["exit"] == 2
    assert f"{tmp_path}/absent.jsonl does not exist" in refused["error"]
