"""The estimate of training's memory that a dry run prints. Nothing is downloaded for it."""

import json
import re
from contextlib import suppress
from pathlib import Path

from afm.core.errors import NotFound
from afm.ports.store import Kind
from afm.recipe.rl import TeacherSpec
from afm.recipe.stages import ModelSpec
from afm.recipe.training import OptimiserSpec
from afm_trainers.core.run import Run
from afm_trainers.training.memory import GIB, MemoryEstimate, Saving, require_whole_groups
from afm_trainers.training.model_sizes import ModelSizes

_SIZE_IN_NAME = re.compile(r"(?<![a-z0-9.])(\d{1,4}(?:\.\d{1,2})?)([bm])(?![a-z0-9])", re.IGNORECASE)
_MAX_CONFIG_BYTES = 2**20
_USABLE_GIB_OF_80_GB = 67
_SAVINGS = {
    Saving.NONE: "with all activations kept",
    Saving.RECOMPUTE: "with activation checkpointing",
    Saving.OFFLOAD: "with activation checkpointing, and the layers' inputs offloaded to the host",
}


async def estimate_for(run: Run, stage: str) -> MemoryEstimate | None:
    """On GPUs: as many as the stage's `workers` or, if those are not given, as its `cluster` section has."""
    model = run.spec.model
    assert model is not None
    spec: OptimiserSpec = getattr(run.spec, stage)
    if (ranks := getattr(run.recipe.spec.cluster, stage).ranks) > 1:
        require_whole_groups(ranks, spec.context_parallel_size, stage)
        spec = spec if "workers" in spec.model_fields_set else spec.model_copy(update={"workers": ranks})
    require_whole_groups(spec.workers, spec.context_parallel_size, stage)
    sizes = await _sizes_of(run, model) or _sizes_in_name(model)
    return MemoryEstimate(sizes, spec, 4 if model.precision == "float32" else 2) if sizes else None


async def describe_memory(run: Run, stage: str) -> str:
    assert run.spec.model is not None
    if not (estimate := await estimate_for(run, stage)):
        return f"{stage}: no estimate of memory, because the model's sizes are not known here."
    spec, given = estimate.spec, run.settings.trainer_memory_gib
    capacity = (given or _USABLE_GIB_OF_80_GB) * GIB
    tokens = max(run.habits().limits.context_length, spec.micro_batch_tokens)
    saving = estimate.saving_for(tokens, capacity)
    total = estimate.total(tokens, saving)
    gpus = "on one GPU" if spec.workers == 1 else f"per GPU on {spec.workers} GPUs"
    room = f"the {given:g} GiB given" if given else f"an 80 GB GPU, of which {_USABLE_GIB_OF_80_GB} GiB are planned for"
    shared = f", each shared by {spec.context_parallel_size} GPUs" if spec.context_parallel_size > 1 else ""
    source = "" if await _sizes_of(run, run.spec.model) else " The model's size is taken from its name."
    return (
        f"{stage}: training would take about {total / GIB:,.1f} GiB {gpus}. "
        f"That {'fits' if total <= capacity else 'does not fit'} {room}.\n"
        f"  This is for micro-batches of up to {tokens:,} tokens{shared}, {_SAVINGS[saving]}.\n"
        f"  Weights and optimiser take {estimate.state / GIB:,.1f} GiB of that.{source} "
        f"Each worker also needs {estimate.host(tokens, saving) / GIB:,.1f} GiB of host memory."
    )


async def describe_teacher(run: Run) -> str:
    """Blank without one."""
    model, teacher = run.spec.model, run.spec.rl and run.spec.rl.teacher
    if not (model and teacher):
        return ""
    known = await _sizes_of(run, teacher)
    if not (sizes := known or _sizes_in_name(teacher)):
        return "rl: no estimate of the teacher's memory, because its sizes are not known here."
    number_bytes: float = 4 if model.precision == "float32" else 2
    if known and teacher.registered:  # It runs as it was stored.
        stored = await run.artifacts.describe(Kind.CHECKPOINT, (await run.resolve(teacher.registered)).checkpoint)
        number_bytes = sum(file.size for file in stored.manifest.files) / sizes.parameters
    context = run.habits().limits.context_length
    cache = 2 * sizes.layers * sizes.key_width * number_bytes * context
    return (
        f"rl: the teacher would take about {sizes.parameters * number_bytes / GIB:,.1f} GiB more on each sampler, "
        f"beside the student, and a cache of at least {cache / GIB:,.2f} GiB for {context:,} tokens."
        + " Its size is taken from its name."
        * (not known)
    )


def _sizes_in_name(model: ModelSpec | TeacherSpec) -> ModelSizes | None:
    named = _SIZE_IN_NAME.search((model.pretrained or "").rpartition("/")[2])
    return ModelSizes.typical(float(named[1]) * {"b": 1e9, "m": 1e6}[named[2].lower()]) if named else None


async def _sizes_of(run: Run, model: ModelSpec | TeacherSpec) -> ModelSizes | None:
    if isinstance(model, ModelSpec) and model.scratch:
        return ModelSizes.of_scratch(model.scratch)
    with suppress(OSError, ValueError, RecursionError, NotFound), (await _config_file(run, model)).open("rb") as file:
        config = json.loads(file.read(_MAX_CONFIG_BYTES))
        return ModelSizes.of(config) if isinstance(config, dict) else None
    return None


async def _config_file(run: Run, model: ModelSpec | TeacherSpec) -> Path:
    if model.registered:
        version = await run.resolve(model.registered)
        return await run.artifacts.fetch(Kind.CHECKPOINT, version.checkpoint) / "config.json"
    if model.folder:
        return model.folder / "config.json"
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model.pretrained or "", "config.json", local_files_only=True))
