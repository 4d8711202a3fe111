"""Gives a run the inference engine that its recipe names, or says before it starts that it cannot have it."""

import os
import pkgutil
from collections.abc import Collection
from contextlib import suppress

from afm.core.concurrency import gather_or_cancel
from afm.core.errors import Conflict, InvalidInput, MissingResource, Outage
from afm.ports.model import Model
from afm.recipe.manifest import PipelineSpec
from afm.runtime.settings import Settings
from afm_trainers.core.run import Run
from afm_trainers.pipeline.memory_estimate import estimate_for
from afm_trainers.rl.samplers import connect_samplers, describe_sampler

_LARGE_MODEL_PARAMETERS = 2e9


def settings_for(spec: PipelineSpec, settings: Settings) -> Settings:
    """For the run's own services. Nobody else uses those, so GPUs that are set aside for vLLM are the policy's."""
    if spec.model_backend:
        settings = settings.model_copy(update={"model_backend": spec.model_backend})
    is_apart = settings.vllm_gpus and set(settings.vllm_gpus).isdisjoint(_training_gpus(spec, settings))
    if settings.backend == "vllm" and is_apart and "dedicated_sampler" not in settings.model_fields_set:
        settings = settings.model_copy(update={"dedicated_sampler": True})
    if spec.rl and spec.rl.teacher and "engine_loaded_models" not in settings.model_fields_set:
        settings = settings.model_copy(update={"engine_loaded_models": 2})
    return settings


async def check_backend(run: Run, stages: Collection[str]) -> None:
    """A service that does not answer may be starting. The stage finds out."""

    async def check(name: str, model: Model) -> None:
        try:
            with suppress(Outage):
                if (backend := (await describe_sampler(model, run.project, "")).backend) != wanted:
                    raise Conflict(f"The back end of {name} is {backend}. Change that, or the recipe")
        except Conflict as conflict:
            raise MissingResource(f"spec.modelBackend is {wanted}: {conflict}") from None

    if not (wanted := run.spec.model_backend):
        return
    for stage, addresses in (("rl", run.settings.samplers), ("evaluate", ())):
        if stage in stages:
            async with connect_samplers(addresses, run.services.model, run.settings, run.project) as models:
                await gather_or_cancel(check(name, model) for name, model in models.items())


async def warn_of_a_slow_sampler(run: Run, stages: Collection[str]) -> None:
    if "rl" not in stages or run.spec.model_backend == "vllm":
        return
    cluster = run.recipe.spec.cluster.rl
    on_the_cluster = cluster.gpus and (run.spec.model_backend or not cluster.samplers)
    if not (on_the_cluster or (run.samples_on_the_embedded_engine and not run.settings.samplers and _has_a_gpu(run))):
        return
    try:
        estimate = await estimate_for(run, "rl")
    except InvalidInput:  # It may be about the `cluster` section, which must not stop a run on this machine.
        return
    if estimate and estimate.sizes.parameters >= _LARGE_MODEL_PARAMETERS:
        run.progress.say(
            f"Warning: RL would sample a model of {estimate.sizes.parameters / 1e9:,.1f} billion parameters on the "
            "embedded engine, which uses one GPU and is not tuned for GPUs. To sample on vLLM, set "
            f"spec.modelBackend: vllm{', and spec.cluster.rl.samplers' if on_the_cluster else ''}."
        )


def _training_gpus(spec: PipelineSpec, settings: Settings) -> list[str]:
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return visible.split(",")
    workers = max((stage.workers for stage in (spec.sft, spec.rl) if stage), default=0)
    return settings.device.split(":")[1:] or [str(gpu) for gpu in range(workers)]


def _has_a_gpu(run: Run) -> bool:
    device = pkgutil.resolve_name("afm_trainers.training.devices:device_for")(run.settings.device)
    return bool(device.type == "cuda")
