"""TrainingJobs against a real API server. The tests play the Job controller, the kubelet and Kueue."""

import json
from datetime import timedelta

import pytest
from ruamel.yaml import YAML

from afm.core.errors import InvalidInput
from afm.ports.metrics import PutMetricsRequest, StepMetrics
from afm_operator.core.context import now
from tests.support.command import ROOT
from tests.support.operator_harness import condition_of, container_status

RECIPE = YAML(typ="safe").load(ROOT / "recipes/quickstart.yaml")["spec"]
RUNNING = {"phase": "Running"}


async def submit(operated, name, **spec):
    spec = {"stage": "sft", "recipe": RECIPE} | spec
    await operated.apply({"kind": "TrainingJob", "metadata": {"name": name}, "spec": spec})


async def change(operated, name, **spec):
    await operated.patch("TrainingJob", name, {"spec": spec})


async def reconcile(operated, name):
    job = await operated.turn("TrainingJob", name)
    assert condition_of(job, "Reconciled")[0] == "True", job["status"]
    return job


async def admissions(operated, *names):
    return [condition_of(await reconcile(operated, name), "Admitted")[1] for name in names]


async def story(operated, name):
    job = await reconcile(operated, name)
    return job["status"]["phase"], job["status"]["attempt"], condition_of(job, "Running")[1]


async def add_pod(operated, name, status):
    return await operated.add_pod(await operated.get("Job", name), status)


async def end(operated, pod, code=143):
    ended = container_status({"terminated": {"exitCode": code}})
    await operated.set_status("Pod", pod["metadata"]["name"], {"phase": "Failed", "containerStatuses": [ended]})


async def skip_backoff(operated, name):
    status = (await operated.get("TrainingJob", name))["status"]
    await operated.set_status("TrainingJob", name, status | {"retryAt": now().isoformat()})


async def test_jobs_are_admitted_whole_by_priority_within_the_quota(operated):
    operated.configure(gpu_quota=4)
    await submit(operated, "first", gpusPerNode=4)
    assert await admissions(operated, "first") == ["Admitted"]
    pod = await add_pod(operated, "first", RUNNING)
    await submit(operated, "small", gpusPerNode=1)
    await submit(operated, "pair", gpusPerNode=1, nodes=2, priority=5)
    await submit(operated, "large", gpusPerNode=3, priority=10)
    await submit(operated, "huge", gpusPerNode=5, priority=99)
    await submit(operated, "paused", gpusPerNode=4, priority=99, suspend=True)
    await submit(operated, "same-run", run="first")
    await submit(operated, "no-gpu", priority=-1)
    found = await admissions(operated, "huge", "paused", "same-run", "no-gpu")
    assert found == ["ExceedsQuota", "Suspended", "RunBusy", "Admitted"]
    queued = ("small", "pair", "large")
    assert await admissions(operated, *queued) == ["BehindOthers", "BehindOthers", "WaitingForGpus"]

    # Its pod outlives the job, and holds the GPUs while it saves.
    await operated.delete("TrainingJob", "first")
    await operated.delete("Job", "first")
    assert "4 are taken: first has 4" in condition_of(await reconcile(operated, "large"), "Admitted")[2]
    await end(operated, pod)
    # Whoever looks first, the spare GPU goes neither to half of the pair nor to the job behind it.
    assert await admissions(operated, *queued) == ["BehindOthers", "WaitingForGpus", "Admitted"]
    await change(operated, "small", priority=6)
    assert await admissions(operated, "pair", "small") == ["WaitingForGpus", "Admitted"]
    await operated.finish_job("large", {"exit": 0})
    assert (await reconcile(operated, "large"))["status"]["phase"] == "Complete"
    assert await admissions(operated, "pair") == ["Admitted"]
    assert {job["metadata"]["name"] for job in await operated.list("Job")} == {"no-gpu", *queued}


async def test_a_job_of_two_pods_is_preempted_and_suspended_and_goes_on_to_its_end(operated, api_server):
    api_server.kubectl("label", "namespace", operated.namespace, "pod-security.kubernetes.io/enforce=restricted")
    shape = {"nodes": 2, "gpusPerNode": 4, "samplers": {"gpusEach": 2}}
    await submit(operated, "j", stage="rl", retries=0, sharedMemory="8Gi", nodeSelector={"pool": "a"}, **shape)
    assert await story(operated, "j") == ("Starting", 1, "Starting")

    first = await operated.get("Job", "j")
    spec = first["spec"]["template"]["spec"]
    (container,), (secret,) = spec["containers"], await operated.list("Secret")
    env = {one["name"]: one.get("value") or one.get("valueFrom") for one in container["env"]}
    options = dict(zip(container["args"][2::2], container["args"][3::2], strict=True))
    assert (first["spec"]["completions"], first["spec"]["parallelism"], spec["nodeSelector"]) == (2, 2, {"pool": "a"})
    assert (container["image"], container["resources"]["limits"]) == ("afm:test-cuda", {"nvidia.com/gpu": "4"})
    assert spec["volumes"][-1]["emptyDir"] == {"medium": "Memory", "sizeLimit": "8Gi"}
    assert (env["AFM_ADDRESSES__MODEL"], env["AFM_VLLM_URLS"], env["AFM_MODEL_BACKEND"]) == (None, None, "vllm")
    assert env["RAY_AUTH_TOKEN"]["secretKeyRef"]["name"] == secret["metadata"]["name"]
    assert json.loads(options["--shape"])["samplers"] == {"replicas": 1, "gpusEach": 2}
    service = await operated.get("Service", spec["subdomain"])
    assert (options["--leader"], service["spec"]["clusterIP"]) == ("j-0.j", "None")
    assert service["spec"]["selector"].items() <= first["spec"]["template"]["metadata"]["labels"].items()

    head = await add_pod(operated, "j", RUNNING)
    assert await story(operated, "j") == ("Starting", 1, "Starting")
    other = await add_pod(operated, "j", RUNNING)
    step = StepMetrics(stage="rl", step=7, total_steps=9, time=now(), values={"reward": 0.123456, "other": 1})
    await operated.services.metrics.put_metrics(PutMetricsRequest(run="j", steps=[step]))
    job = await reconcile(operated, "j")
    shown = [job["status"][field] for field in ("phase", "gpus", "ranks", "step", "totalSteps", "metrics")]
    assert shown == ["Running", 8, 6, 7, 9, {"reward": 0.1235}]
    assert await reconcile(operated, "j") == job  # With its resourceVersion: nothing was written.

    # Killed at the end of its grace, which is still not the job's fault.
    killed = [container_status({"terminated": {"exitCode": 137}})]
    preempted = {"phase": "Failed", "conditions": [{"type": "DisruptionTarget", "status": "True"}]}
    await operated.set_status("Pod", other["metadata"]["name"], preempted | {"containerStatuses": killed})
    assert await story(operated, "j") == ("Stopping", 1, "Stopping")
    await end(operated, head)
    await operated.finish_job("j", {}, exit_code=143)
    assert await story(operated, "j") == ("Starting", 2, "Starting")
    assert (await operated.get("Job", "j"))["metadata"]["uid"] != first["metadata"]["uid"]

    saving = await add_pod(operated, "j", RUNNING)
    await change(operated, "j", suspend=True)
    assert await story(operated, "j") == ("Stopping", 3, "Suspended")
    await change(operated, "j", suspend=False)
    assert (await admissions(operated, "j"), await operated.list("Job")) == (["PodsEnding"], [])
    await end(operated, saving)
    assert await story(operated, "j") == ("Starting", 3, "Starting")
    assert await operated.list("Secret") == [secret]

    await operated.finish_job("j", {"exit": 0, "stages": {"rl": "reward 0.9"}})
    job = await reconcile(operated, "j")
    assert (condition_of(job, "Complete"), job["status"]["failures"]) == (("True", "Complete", "reward 0.9"), 0)
    assert (await operated.events("j")).count("Interrupted") == 1


async def test_failures_back_off_until_the_retries_are_spent_and_a_new_spec_starts_again(operated):
    await submit(operated, "j", retries=1)
    await reconcile(operated, "j")
    await operated.finish_job("j", {"error": "No memory"}, exit_code=1)
    assert await story(operated, "j") == ("Queued", 2, "PodFailed")
    assert (await admissions(operated, "j"), await operated.list("Job")) == (["BackOff"], [])
    await skip_backoff(operated, "j")
    await reconcile(operated, "j")
    await operated.finish_job("j", {"error": "No memory"}, exit_code=1)
    assert condition_of(await reconcile(operated, "j"), "Failed") == ("True", "OutOfRetries", "No memory")

    await change(operated, "j", retries=5)
    assert await story(operated, "j") == ("Starting", 3, "Starting")
    await add_pod(operated, "j", RUNNING)
    await reconcile(operated, "j")
    await operated.delete("Job", "j")
    assert await story(operated, "j") == ("Stopping", 4, "Interrupted")
    for pod in await operated.list("Pod"):
        await operated.delete("Pod", pod["metadata"]["name"])
    await reconcile(operated, "j")
    await operated.finish_job("j", {"error": "No such model"}, exit_code=2)
    assert condition_of(await reconcile(operated, "j"), "Failed") == ("True", "BadInput", "No such model")


async def test_pods_that_do_not_all_start_say_why_and_give_their_gpus_back(operated):
    operated.configure(gpu_quota=2)
    await submit(operated, "j", nodes=2, gpusPerNode=1, priority=1)
    await submit(operated, "next", gpusPerNode=1)
    await reconcile(operated, "j")
    started = await add_pod(operated, "j", RUNNING)
    no_place = {"type": "PodScheduled", "status": "False", "message": "Insufficient nvidia.com/gpu"}
    waiting = await add_pod(operated, "j", {"phase": "Pending", "conditions": [no_place]})
    job = await reconcile(operated, "j")
    assert condition_of(job, "Running") == ("False", "Unschedulable", no_place["message"])
    assert await reconcile(operated, "j") == job

    await operated.set_status("Job", "j", {"startTime": (now() - timedelta(seconds=601)).isoformat()})
    assert await story(operated, "j") == ("Stopping", 2, "Unschedulable")
    assert await admissions(operated, "next") == ["WaitingForGpus"]
    for pod in (started, waiting):
        await end(operated, pod)
    assert await admissions(operated, "j", "next") == ["BackOff", "Admitted"]


async def test_kueue_admits_and_preempts_a_job_that_names_its_queue(operated):
    operated.configure(gpu_quota=0)
    await submit(operated, "j", gpusPerNode=8, queue="team", queuePriorityClass="urgent")
    assert await admissions(operated, "j") == ["WaitingForKueue"]
    job = await operated.get("Job", "j")
    labels = [job["metadata"]["labels"][f"kueue.x-k8s.io/{name}"] for name in ("queue-name", "priority-class")]
    assert (job["spec"]["suspend"], labels) == (True, ["team", "urgent"])

    await operated.patch("Job", "j", {"spec": {"suspend": False}})
    pod = await add_pod(operated, "j", RUNNING)
    assert await story(operated, "j") == ("Running", 1, "Running")
    await operated.patch("Job", "j", {"spec": {"suspend": True}})
    await end(operated, pod)
    assert await story(operated, "j") == ("Queued", 1, "Preempted")
    assert (await operated.get("Job", "j"))["metadata"]["uid"] == job["metadata"]["uid"]


async def test_a_wrong_job_is_refused_with_the_fields_name(operated):
    wrong = [
        ("stage", {"stage": "distill"}),
        ("stage", {"recipe": RECIPE | {"sft": None}}),
        ("nodes", {"nodes": 0}),
        ("nodes", {"nodes": 100, "gpusPerNode": 16}),
        ("sharedMemory", {"sharedMemory": "lots"}),
        ("samplers", {"gpusPerNode": 2, "samplers": {}}),
        ("samplers", {"stage": "rl", "gpusPerNode": 1, "samplers": {}}),
        ("samplers", {"stage": "rl", "nodes": 4, "gpusPerNode": 2, "samplers": {"replicas": 3}}),
        ("queuePriorityClass", {"queuePriorityClass": "urgent"}),
        ("recipe.sft.epochs", {"recipe": RECIPE | {"sft": {"epochs": 0}}}),
    ]
    for field, spec in wrong:
        with pytest.raises(InvalidInput, match=rf"spec\.{field}: "):
            await submit(operated, "j", **spec)

    # It would get round the quota. Nor does it keep its place in the queue.
    operated.configure(gpu_quota=1)
    await submit(operated, "j", gpusPerNode=1, priority=1, resources={"limits": {"nvidia.com/gpu": 8}})
    await submit(operated, "next", gpusPerNode=1)
    assert "spec.gpusPerNode" in condition_of(await operated.turn("TrainingJob", "j"), "Reconciled")[2]
    assert await admissions(operated, "next") == ["Admitted"]
