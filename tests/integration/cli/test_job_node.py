"""The pods' side of a TrainingJob, with processes on loopback for pods."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from afm.core.errors import InvalidInput
from afm.recipe.scheduling import SchedulingSpec
from afm.runtime.settings import Settings
from afm_cli.pod.job_node import variables_for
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
