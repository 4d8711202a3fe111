"""Serves checkpoints from the store, and trainers' policies, on the embedded engine."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from afm.client.artifacts import Artifacts
from afm.errors import Exhausted, InvalidInput, NotFound
from afm.habits import HABITS_FILE, Habits
from afm.ports.model import (
    ClosePolicyRequest,
    DescribeModelRequest,
    DescribeModelResponse,
    GenerateRequest,
    GenerateResponse,
    OpenPolicyRequest,
    UpdateWeightsRequest,
)
from afm.ports.store import Kind
from afm.runtime.extras import require_extra
from afm.runtime.loading import LoadedCache
from afm.runtime.settings import Settings
from afm.tokenizer import TOKENIZER_FILE

if TYPE_CHECKING:
    from afm_services.model.engine import Engine

MAX_POLICIES = 4
POLICY_IDLE_SECONDS = 3600
_POLICY_PREFIX = "policy-"


@dataclass
class _Loaded:
    engine: "Engine"
    checkpoint: Path
    last_used: float = field(default_factory=time.monotonic)


class EmbeddedModels:
    def __init__(self, artifacts: Artifacts, settings: Settings) -> None:
        self._artifacts = artifacts
        self._settings = settings
        self._checkpoints = LoadedCache(self._load, settings.engine_loaded_models)
        self._policies: dict[tuple[str, str], _Loaded] = {}
        self._one_load_at_a_time = asyncio.Lock()  # transformers changes torch's global defaults while it loads.

    async def describe_model(self, request: DescribeModelRequest) -> DescribeModelResponse:
        checkpoint = (await self._find(request.project, request.model)).checkpoint
        return DescribeModelResponse(
            habits_json=(checkpoint / HABITS_FILE).read_text(encoding="utf-8"),
            tokenizer_json=(checkpoint / TOKENIZER_FILE).read_text(encoding="utf-8"),
        )

    async def generate(self, request: GenerateRequest) -> GenerateResponse:
        return await (await self._find(request.project, request.model)).engine.generate(request)

    async def open_policy(self, request: OpenPolicyRequest) -> str:
        recently = time.monotonic() - POLICY_IDLE_SECONDS
        self._policies = {key: policy for key, policy in self._policies.items() if policy.last_used > recently}
        if len(self._policies) >= MAX_POLICIES:
            raise Exhausted(f"{MAX_POLICIES} policies are open already")
        name = _POLICY_PREFIX + uuid.uuid4().hex
        policy = await self._load(request.project, request.checkpoint)
        self._policies[request.project, name] = policy
        return name

    async def update_weights(self, requests: AsyncIterator[UpdateWeightsRequest]) -> None:
        first = await anext(requests, None)
        if first is None:
            raise InvalidInput("The stream of weights is empty")
        policy = self._policy(first.project, first.policy)
        # Room for float32 weights where the checkpoint has half precision, and for the file's header.
        room = 2 * sum(path.stat().st_size for path in policy.checkpoint.iterdir())
        with self._artifacts.scratch.folder() as folder:
            with (folder / "weights").open("wb") as file:
                file.write(first.data)
                async for request in requests:
                    if file.tell() + len(request.data) > room:
                        raise InvalidInput("The weights are larger than the model")
                    file.write(request.data)
            await policy.engine.update_weights(folder / "weights", first.weight_version)

    async def close_policy(self, request: ClosePolicyRequest) -> None:
        self._policies.pop((request.project, request.policy), None)

    async def _find(self, project: str, model: str) -> _Loaded:
        if model.startswith(_POLICY_PREFIX):
            return self._policy(project, model)
        return await self._checkpoints.get(project, model)

    def _policy(self, project: str, name: str) -> _Loaded:
        if (project, name) not in self._policies:
            raise NotFound(f"No policy {name!r} is open")
        self._policies[project, name].last_used = time.monotonic()
        return self._policies[project, name]

    async def _load(self, project: str, checkpoint_id: str) -> _Loaded:
        artifacts = self._artifacts.of_project(project)
        if (await artifacts.describe(Kind.CHECKPOINT, checkpoint_id)).id != checkpoint_id:
            raise InvalidInput("model: give a checkpoint's id, since a name can move while it is loaded")
        checkpoint = await artifacts.fetch(Kind.CHECKPOINT, checkpoint_id)
        async with self._one_load_at_a_time:
            return _Loaded(await asyncio.to_thread(self._start_engine, checkpoint), checkpoint)

    def _start_engine(self, checkpoint: Path) -> "Engine":
        # Imported here so that the services start quickly, and without torch until a model is asked for.
        require_extra("torch")
        from afm_services.model.engine import Engine, EngineOptions

        options = EngineOptions(
            context_length=Habits.load(checkpoint).limits.context_length,
            cache_mib=self._settings.engine_cache_mib,
            batch_size=self._settings.engine_batch_size,
            device=self._settings.device,
        )
        return Engine(checkpoint, options)
