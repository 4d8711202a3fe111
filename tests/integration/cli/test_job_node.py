"""The pods' side of a TrainingJob, with processes on loopback for pods."""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from afm.core.errors import InvalidInput, Outage, Stopped
from afm.recipe.scheduling import SchedulingSpec
from afm.runtime.settings import Settings
from afm_cli.pod.job_node import variables_for
from afm_cli.pod.sampler_pool import SamplerPool
from afm_trainers.training.ray.pod_cluster import PodCluster, follow

POD = """
import asyncio, signal, sys, ray
from afm.core.errors import Stopped
from afm.runtime.settings import Settings
from afm_trainers.training.ray.pod_cluster import PodCluster, follow, lead

async def work():
    asked = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asked.set)
    print("Working on", sorted(node["Resources"].get("CPU", 0) for node in ray.nodes()))
    await asked.wait()
    print("Saved with", sum(node["Alive"] for node in ray.nodes()))

index, port = map(int, sys.argv[1:])
cluster = PodCluster("127.0.0.1", port, pods=2, ranks=1, own_ranks=index, join_seconds=300, say=print)
try:
    follow(cluster, Settings()) if index else asyncio.run(lead(cluster, Settings(), work))
except Stopped as stop:
    print(stop)
"""


def test_pods_begin_together_and_one_that_must_stop_stays_until_the_leader_has_saved():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | {"RAY_AUTH_TOKEN": "shared"}}
    with ExitStack() as stack:
        leader, follower = (
            stack.enter_context(subprocess.Popen([sys.executable, "-uc", POD, index, str(port)], **options))
            for index in "01"
        )
        stack.callback(leader.kill)
        stack.callback(follower.kill)
        assert leader.stdout.readline().startswith("2 pods have joined")
        assert leader.stdout.readline() == "Working on [0, 1.0]\n"
        follower.terminate()
        assert (leader.stdout.read(), leader.wait()) == ("Saved with 2\n", 0)
        assert follower.stdout.read().endswith("Stopped on request.\n")


def test_no_node_starts_without_a_token(monkeypatch):
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    with pytest.raises(InvalidInput, match="RAY_AUTH_TOKEN"):
        follow(PodCluster("127.0.0.1", 0, pods=2, ranks=2, own_ranks=1, join_seconds=0, say=print), Settings())


def test_samplers_and_ranks_share_out_a_pods_gpus_and_cores():
    shape = SchedulingSpec(nodes=2, gpus_per_node=6, samplers={"replicas": 2, "gpus_each": 2})
    first = variables_for(shape, 0, {"AFM_VLLM_ARGUMENTS": "--enforce-eager"}, cores=12)
    assert (first["CUDA_VISIBLE_DEVICES"], first["AFM_VLLM_GPUS"], first["OMP_NUM_THREADS"]) == ("0,1", "2,3,4,5", "6")
    assert first["AFM_VLLM_ARGUMENTS"] == "--tensor-parallel-size 2 --enforce-eager"
    assert variables_for(shape, 0, {"CUDA_VISIBLE_DEVICES": "a,b,c,d,e,f"}, cores=1)["AFM_VLLM_GPUS"] == "c,d,e,f"
    assert variables_for(shape, 1, {"OMP_WAIT_POLICY": "ACTIVE"}, cores=12) == {"OMP_NUM_THREADS": "2"}


def test_a_pools_pods_give_all_their_gpus_to_samplers_and_the_trainers_keep_theirs():
    shape = SchedulingSpec(nodes=2, gpus_per_node=4, samplers={"nodes": 3, "replicas": 2, "gpus_each": 2})
    assert (shape.pods, shape.gpus, shape.ranks) == (5, 20, 8)
    assert variables_for(shape, 0, {}, cores=8) == {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE"}
    told = variables_for(shape, 2, {}, cores=8)
    assert (told["CUDA_VISIBLE_DEVICES"], told["AFM_VLLM_GPUS"], told["OMP_NUM_THREADS"]) == ("0,1,2,3", "0,1,2,3", "2")
    assert (told["AFM_VLLM_REPLICAS"], told["AFM_DEDICATED_SAMPLER"]) == ("2", "true")
    assert [variables_for(shape, 2, {}, 8, models)["AFM_ENGINE_LOADED_MODELS"] for models in (1, 2)] == ["1", "2"]
    assert SamplerPool("run-0-0.run-0", range(2, 4), 1).addresses == ["run-0-2.run-0:50051", "run-0-3.run-0:50051"]


def test_on_the_nodes_network_the_ranks_use_the_interface_of_the_pods_address():
    def interfaces(host_network, **given):
        told = variables_for(
            SchedulingSpec(nodes=2, host_network=host_network), 1, {"AFM_HOST": "127.0.0.1"} | given, 1
        )
        return told.get("GLOO_SOCKET_IFNAME"), told.get("NCCL_SOCKET_IFNAME")

    assert interfaces(True) == ("lo", "=lo")
    assert interfaces(True, NCCL_SOCKET_IFNAME="ib0") == ("lo", None)
    assert interfaces(False) == (None, None)


def local_pool(join_seconds):
    with socket.create_server(("127.0.0.1", 0)) as free:
        return SamplerPool("127.0.0.1", range(1, 3), join_seconds, free.getsockname()[1])


async def test_the_stage_begins_when_every_sampler_has_joined_and_they_end_with_it():
    pool, serving, seen = local_pool(60), [], []

    async def serve():
        serving.append(True)
        await asyncio.Event().wait()

    async def work():
        seen.append((len(serving), first.done()))

    first = asyncio.create_task(pool.follow(1, serve))
    leading = asyncio.create_task(pool.lead("127.0.0.1", work))
    assert not (await asyncio.wait([leading], timeout=1))[0]
    await asyncio.gather(first, leading, pool.follow(2, serve))
    assert seen == [(2, False)]


async def test_a_sampler_that_is_stopped_or_alone_fails_its_pod_and_a_missing_one_is_named():
    with pytest.raises(Stopped):
        await local_pool(60).follow(1, lambda: asyncio.sleep(0))
    with pytest.raises(Outage, match="first pod did not answer"):
        await local_pool(0).follow(1, asyncio.Event().wait)
    with pytest.raises(Outage, match="2 of 2 sampler pods did not join"):
        await local_pool(0.01).lead("127.0.0.1", asyncio.Event().wait)
