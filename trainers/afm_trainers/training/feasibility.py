"""Refuses a model that a recipe cannot run, or that will not fit, from its configuration alone."""

from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from afm.core.architectures import is_recurrent, require_sampling, require_training
from afm.core.errors import InvalidInput
from afm.ports.store import Kind
from afm.recipe.training import OptimiserSpec
from afm_trainers.core.run import Run
from afm_trainers.training.context_parallel import require_splittable
from afm_trainers.training.devices import device_for, dtype_for, memory_of
from afm_trainers.training.loading import causal_model_class, quantization_of
from afm_trainers.training.memory import GIB, MemoryEstimate, require_whole_groups
from afm_trainers.training.model_sizes import ModelSizes
from afm_trainers.training.rank_worker import in_compute_thread

_TEXT_FILES = (".json", ".jinja", ".txt")


def check_device(run: Run) -> None:
    device = device_for(run.settings.device)
    if device.type == "cuda" and not run.settings.ray_address and (device.index or 0) >= torch.cuda.device_count():
        raise InvalidInput(f"AFM_DEVICE: torch finds no {device} on this machine")


async def check_architecture(run: Run) -> None:
    """Also says where the model will be slower, or trained less, than the recipe suggests."""
    model = run.spec.model
    assert model is not None
    if model.scratch:
        _check_context_groups(
            run, transformers.LlamaConfig(hidden_size=model.scratch.width, num_attention_heads=model.scratch.heads)
        )
        return
    config = await _config_of(run)
    training = [spec for stage in ("sft", "rl") if stage not in run.results and (spec := getattr(run.spec, stage))]
    try:
        model_class = await in_compute_thread(lambda: causal_model_class(config))
        text = config.get_text_config()
        if training:
            require_training(text, model_class)
            if (method := quantization_of(config)) not in ("", "mxfp4"):
                raise InvalidInput(f"Weights that are quantized by {method} cannot be trained. Name the original model")
        elif run.samples_on_the_embedded_engine:
            require_sampling(text, model_class)
    except InvalidInput as error:
        raise InvalidInput(f"spec.model.{'registered' if model.registered else 'pretrained'}: {error}") from None
    _check_context_groups(run, text)
    if is_recurrent(text):
        run.progress.say(
            "This model has recurrent layers, so training and the embedded engine use transformers' own forward pass, "
            "one sequence at a time. That is slower: no prompt is shared, and microBatchTokens joins no examples."
        )
    sizes = ModelSizes.of(text.to_dict())
    if sizes and sizes.experts > 1 and any(spec.lora for spec in training):
        run.progress.say("This model is a mixture of experts. LoRA leaves its routed experts as they are.")


def _check_context_groups(run: Run, config: Any) -> None:
    for stage in ("sft", "rl"):
        if stage in run.results or not (spec := getattr(run.spec, stage)):
            continue
        try:
            require_splittable(config, spec.context_parallel_size)
        except InvalidInput as error:
            raise InvalidInput(f"spec.{stage}.contextParallelSize: {error}") from None


async def check_memory(run: Run, stages: Collection[str]) -> None:
    """Refuses only what the stage itself is sure to refuse: the length of SFT's examples is not known yet."""
    model, settings = run.spec.model, run.settings
    assert model is not None
    for stage in stages:
        spec: OptimiserSpec = getattr(run.spec, stage)
        require_whole_groups(spec.workers, spec.context_parallel_size, stage)
    if settings.ray_address and not settings.trainer_memory_gib:
        return  # The workers' devices are not this machine's.
    sizes = ModelSizes.of_scratch(model.scratch) if model.scratch else ModelSizes.of((await _config_of(run)).to_dict())
    if sizes is None:
        return
    precision = dtype_for(model.precision, settings.device)
    device = device_for(settings.device)
    # A given size may be that of another machine's GPUs.
    on_gpu = device.type == "cuda" or (bool(settings.trainer_memory_gib) and not settings.device)
    for stage in stages:
        spec = getattr(run.spec, stage)
        capacity = (settings.trainer_memory_gib or 0) * GIB or memory_of(device, spec.workers)
        longest_example = run.habits().limits.context_length if stage == "rl" else 1
        teacher = await _teacher_bytes_here(run, precision) / spec.workers if stage == "rl" else 0
        estimate = MemoryEstimate(sizes, spec, precision.itemsize, on_gpu)
        try:
            estimate.require_fit(max(0, capacity - teacher), longest_example, stage)
        except InvalidInput as error:
            if not teacher:
                raise
            raise InvalidInput(f"{error}. That is after {teacher / GIB:.3g} GiB for the teacher's weights") from None


@asynccontextmanager
async def files_without_weights(run: Run, checkpoint: str) -> AsyncIterator[Path]:
    """A Ray cluster's head may have no room for the weights."""
    stored = await run.artifacts.describe(Kind.CHECKPOINT, checkpoint)
    with run.artifacts.scratch.folder() as folder:
        for name in (file.name for file in stored.manifest.files if file.name.endswith(_TEXT_FILES)):
            (folder / name).write_bytes(b"".join([part async for part in run.artifacts.read_file(stored, name)]))
        yield folder


async def _teacher_bytes_here(run: Run, precision: torch.dtype) -> float:
    """Those of its weights, if they are sure to share the trainer's device. A given size is the trainer's alone."""
    teacher, settings = run.spec.rl and run.spec.rl.teacher, run.settings
    if not teacher or settings.samplers or settings.trainer_memory_gib or not run.samples_on_the_embedded_engine:
        return 0
    if teacher.registered:
        stored = await run.artifacts.describe(Kind.CHECKPOINT, (await run.resolve(teacher.registered)).checkpoint)
        return sum(file.size for file in stored.manifest.files)
    sizes = ModelSizes.of((await _read_config(teacher.pretrained or "")).to_dict())
    return sizes.parameters * precision.itemsize if sizes else 0


async def _config_of(run: Run) -> Any:
    model = run.spec.model
    assert model is not None
    checkpoint = run.artifact("base", "checkpoint")
    if model.registered and not checkpoint:
        checkpoint = (await run.resolve(model.registered)).checkpoint
    if not checkpoint:
        return await _read_config(str(model.folder or model.pretrained))
    async with files_without_weights(run, checkpoint) as folder:
        return await _read_config(str(folder))


async def _read_config(source: str) -> Any:
    try:
        return await in_compute_thread(lambda: transformers.AutoConfig.from_pretrained(source, trust_remote_code=False))
    except ValueError as error:
        raise InvalidInput(f"spec.model: cannot read its configuration: {str(error).splitlines()[0]}") from None
