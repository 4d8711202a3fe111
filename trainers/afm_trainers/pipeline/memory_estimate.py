"""The estimate of training's memory that a dry run prints. Nothing is downloaded for it."""

import json
import re
from contextlib import suppress
from pathlib import Path

from afm.core.errors import NotFound
from afm.ports.store import Kind
from afm.recipe.stages import ModelSpec
from afm.recipe.training import OptimiserSpec
from afm_trainers.core.run import Run
from afm_trainers.training.memory import GIB, MemoryEstimate, ModelSizes

_SIZE_IN_NAME = re.compile(r"(?<![a-z0-9.])(\d{1,4}(?:\.\d{1,2})?)([bm])(?![a-z0-9])", re.IGNORECASE)
_MAX_CONFIG_BYTES = 2**20


async def describe_memory(run: Run, stage: str) -> str:
    model = run.spec.model
    assert model is not None
    spec: OptimiserSpec = getattr(run.spec, stage)
    sizes, source = await _sizes_of(run, model), ""
    if not sizes and (named := _SIZE_IN_NAME.search((model.pretrained or "").rpartition("/")[2])):
        sizes = ModelSizes.typical(float(named[1]) * {"b": 1e9, "m": 1e6}[named[2].lower()])
        source = " The model's size is taken from its name."
    if not sizes:
        return f"{stage}: no estimate of memory, because the model's sizes are not known here."
    estimate = MemoryEstimate(sizes, spec, 4 if model.precision == "float32" else 2)
    tokens = max(run.habits().limits.context_length, spec.micro_batch_tokens)
    plain, recomputed = (estimate.total(tokens, recomputed) / GIB for recomputed in (False, True))
    gpus = "on one GPU" if spec.workers == 1 else f"per GPU on {spec.workers} GPUs"
    return (
        f"{stage}: training would take about {plain:,.1f} GiB {gpus}, or {min(plain, recomputed):,.1f} GiB with "
        f"activation checkpointing, for micro-batches of up to {tokens:,} tokens. "
        f"Weights and optimiser take {estimate.state / GIB:,.1f} GiB of that.{source}"
    )


async def _sizes_of(run: Run, model: ModelSpec) -> ModelSizes | None:
    if scratch := model.scratch:
        return ModelSizes.of_scratch(scratch)
    with suppress(OSError, ValueError, RecursionError, NotFound), (await _config_file(run, model)).open("rb") as file:
        config = json.loads(file.read(_MAX_CONFIG_BYTES))
        return ModelSizes.of(config) if isinstance(config, dict) else None
    return None


async def _config_file(run: Run, model: ModelSpec) -> Path:
    if model.registered:
        version = await run.resolve(model.registered)
        return await run.artifacts.fetch(Kind.CHECKPOINT, version.checkpoint) / "config.json"
    if model.folder:
        return model.folder / "config.json"
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model.pretrained or "", "config.json", local_files_only=True))
