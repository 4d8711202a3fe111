"""One pod of a TrainingJob. The first runs the stage, and any others lend it their GPUs through Ray, or sample."""

import asyncio
import logging
import math
import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from afm.core.errors import InvalidInput
from afm.core.extras import require_extra
from afm.core.records import DEFAULT_PROJECT
from afm.recipe.manifest import Recipe
from afm.recipe.scheduling import SchedulingSpec
from afm.runtime.settings import load_settings
from afm_cli.host.sigterm import exit_on_sigterm, until_sigterm
from afm_cli.output.terminal import print_stderr
from afm_cli.pod.rdma import require_rdma
from afm_cli.pod.sampler_pool import MODEL_PORT, SamplerPool

_JOIN_MARGIN_SECONDS = 60  # Pods that do not start are the operator's to report, so its limit comes first.


def run_node(
    recipe: Recipe, stage: str, scheduling: SchedulingSpec, index: int, leader: str, port: int, token: str = ""
) -> None:
    if index >= scheduling.pods or (scheduling.pods > 1 and not leader):
        raise InvalidInput("Each of several pods needs --leader, and an index below their number")
    exit_on_sigterm()
    if scheduling.rdma:
        require_rdma(scheduling.rdma)
    elif scheduling.pods > 1 and scheduling.gpus and not index and "NCCL_NET" not in os.environ:
        print_stderr("NCCL may use TCP between this job's pods, which is slow. Set rdma to forbid it.", logging.WARNING)
    seconds = scheduling.start_seconds + _JOIN_MARGIN_SECONDS
    pool = SamplerPool(leader, range(scheduling.nodes, scheduling.pods), seconds)
    models = 2 if recipe.spec.rl and recipe.spec.rl.teacher else 1
    os.environ.update(variables_for(scheduling, index, os.environ, _cores(), models))  # Before torch or Ray reads them.
    if scheduling.sampler_pods and index < scheduling.nodes:
        os.environ["AFM_SAMPLERS"] = ",".join(pool.addresses)
    settings = load_settings().model_copy(update={"ray_address": ""})
    if index in pool.indexes:
        from afm_cli.host.serving import serve_one

        settings = settings.model_copy(update={"model_backend": recipe.spec.model_backend or settings.model_backend})
        asyncio.run(pool.follow(index, partial(serve_one, settings, "model", MODEL_PORT, DEFAULT_PROJECT, (), None)))
        return
    if scheduling.nodes > 1:
        require_extra("ray")
        from afm_trainers.training.ray.pod_cluster import PodCluster, follow, lead

        cluster = PodCluster(
            leader, port, scheduling.nodes, scheduling.ranks, scheduling.ranks_on(index), seconds, print_stderr
        )
        if index:
            follow(cluster, settings)
            return
        settings = settings.model_copy(update={"ray_address": cluster.address})
    from afm_cli.pod.job import run_job

    work: Callable[[], Awaitable[None]]
    work = partial(run_job, _with_workers(recipe, stage, scheduling.ranks), settings, ["distill", stage], token)
    if scheduling.sampler_pods:
        work = partial(pool.lead, settings.host, work)
    asyncio.run(until_sigterm(partial(lead, cluster, settings, work) if scheduling.nodes > 1 else work))


def variables_for(
    scheduling: SchedulingSpec, index: int, environment: Mapping[str, str], cores: int, models: int = 1
) -> dict[str, str]:
    """Shares the pod's cores among its ranks, and its GPUs between them and the samplers, and names its network."""
    # Cores that a pod does not reserve may be busy. Threads that spin while they wait would then slow everyone.
    processes = scheduling.ranks_on(index) or scheduling.sampler_gpus
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // processes)), "OMP_WAIT_POLICY": "PASSIVE"}
    if scheduling.host_network:
        # Else gloo takes the address of the node's name, which is often a loopback one, and NCCL may take a bridge.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(one.address == environment.get("AFM_HOST") for one in addresses):
                defaults |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    variables = {name: value for name, value in defaults.items() if name not in environment}
    if not (scheduling.samplers and scheduling.samples_on(index)):
        return variables
    # It holds only the policy and any teacher, which so get all of its GPUs' memory.
    variables |= {"AFM_DEDICATED_SAMPLER": "true", "AFM_ENGINE_LOADED_MODELS": str(models)}
    if not scheduling.gpus:
        return variables
    gpus = [gpu for gpu in environment.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu]
    gpus = gpus or [str(gpu) for gpu in range(scheduling.gpus_per_node)]
    splitting = f"--tensor-parallel-size {scheduling.samplers.gpus_each}"
    return variables | {
        "CUDA_VISIBLE_DEVICES": ",".join(gpus if scheduling.sampler_pods else gpus[: -scheduling.sampler_gpus]),
        "AFM_VLLM_GPUS": ",".join(gpus[-scheduling.sampler_gpus :]),
        "AFM_VLLM_REPLICAS": str(scheduling.samplers.replicas),
        "AFM_VLLM_ARGUMENTS": f"{splitting} {environment.get('AFM_VLLM_ARGUMENTS', '')}".strip(),
    }


def _cores() -> int:
    """The machine's, or the pod's CPU limit. Its request is no bound."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text(encoding="ascii").split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def _with_workers(recipe: Recipe, stage: str, workers: int) -> Recipe:
    if (section := getattr(recipe.spec, stage)) is None:
        raise InvalidInput(f"spec.{stage}: the recipe has no such stage")
    spec = recipe.spec.model_copy(update={stage: section.model_copy(update={"workers": workers})})
    return recipe.model_copy(update={"spec": spec})
