"""Serves checkpoints from the store, and trainers' policies, on the embedded engine or on vLLM."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from pathlib import Path

from afm.client.artifacts import ArtifactClient
from afm.core.concurrency import as_stream
from afm.core.errors import Exhausted, InvalidInput, NotFound
from afm.core.habits import HABITS_FILE
from afm.core.lru_cache import AsyncLruCache
from afm.ports.model import (
    Adapter,
    ClosePolicyRequest,
    DescribeModelRequest,
    DescribeModelResponse,
    GenerateRequest,
    GenerateResponse,
    GenerateStreamRequest,
    GenerateStreamResponse,
    OpenPolicyRequest,
    UpdateWeightsRequest,
)
from afm.ports.store import Kind
from afm.runtime.settings import Settings
from afm.text.chat_template import read_template_json
from afm.text.tokenizer import TOKENIZER_FILE
from afm_services.model.backend import Backend, OnTokens, Runner
from afm_services.model.embedded import EmbeddedBackend
from afm_services.model.json_schemas import require_json
from afm_services.model.vllm.backend import VllmBackend

MAX_POLICIES = 4
POLICY_IDLE_SECONDS = 3600
_POLICY_PREFIX = "policy-"


@dataclass
class _Loaded:
    runner: Runner
    checkpoint: Path
    takes_adapters: bool
    owner: str = ""
    last_used: float = field(default_factory=time.monotonic)


class ModelService:
    def __init__(self, artifacts: ArtifactClient, settings: Settings) -> None:
        self._artifacts = artifacts
        self._shared_scratch = settings.home / "scratch"
        on_vllm = settings.model_backend == "vllm" or settings.vllm_urls
        self._backend: Backend = VllmBackend(settings, artifacts.scratch) if on_vllm else EmbeddedBackend(settings)
        self._checkpoints = AsyncLruCache(self._load, settings.engine_loaded_models)
        self._policies: dict[tuple[str, str], _Loaded] = {}

    async def describe_model(self, request: DescribeModelRequest) -> DescribeModelResponse:
        loaded = await self._find(request.project, request.model)
        return DescribeModelResponse(
            habits_json=(loaded.checkpoint / HABITS_FILE).read_text(encoding="utf-8"),
            tokenizer_json=await asyncio.to_thread((loaded.checkpoint / TOKENIZER_FILE).read_text, encoding="utf-8"),
            takes_adapters=loaded.takes_adapters,
            chat_template_json=await asyncio.to_thread(read_template_json, loaded.checkpoint),
        )

    async def generate(self, request: GenerateRequest) -> GenerateResponse:
        return await self._generate(request, None)

    def generate_stream(self, request: GenerateStreamRequest) -> AsyncIterator[GenerateStreamResponse]:
        async def generate(send: Callable[[GenerateStreamResponse], None]) -> GenerateStreamResponse:
            result = await self._generate(
                request.generate, lambda tokens: send(GenerateStreamResponse(token_ids=tuple(tokens)))
            )
            return GenerateStreamResponse(result=result)

        return as_stream(generate)

    async def open_policy(self, request: OpenPolicyRequest) -> str:
        recently = time.monotonic() - POLICY_IDLE_SECONDS
        for key, policy in list(self._policies.items()):
            replaced = request.owner and (key[0], policy.owner) == (request.project, request.owner)
            if replaced or policy.last_used < recently:
                await self._close(key)
        if len(self._policies) >= MAX_POLICIES:
            raise Exhausted(f"{MAX_POLICIES} policies are open already")
        name = _POLICY_PREFIX + uuid.uuid4().hex
        adapter = request.adapter if self._backend.loads_adapters else None
        policy = await self._load(request.project, request.checkpoint, name, adapter)
        policy.owner = request.owner
        self._policies[request.project, name] = policy
        return name

    async def update_weights(self, requests: AsyncIterator[UpdateWeightsRequest]) -> None:
        first = await anext(requests, None)
        if first is None:
            raise InvalidInput("The stream of weights is empty")
        policy = self._policy(first.project, first.policy)
        if first.scratch_file:
            if not (shared := self._shared_scratch / first.scratch_file).is_file():
                raise NotFound("scratch_file: this service does not see it, so send the weights as data")
            await policy.runner.update_weights(shared, first.weight_version)
            return
        # Room for float32 weights where the checkpoint has half precision, and for the file's header.
        room = 2 * sum(path.stat().st_size for path in policy.checkpoint.iterdir())
        with self._artifacts.scratch.folder() as folder:
            with (folder / "weights").open("wb") as file:
                file.write(first.data)
                async for request in requests:
                    if file.tell() + len(request.data) > room:
                        raise InvalidInput("The weights are larger than the model")
                    await asyncio.to_thread(file.write, request.data)
            await policy.runner.update_weights(folder / "weights", first.weight_version)

    async def close_policy(self, request: ClosePolicyRequest) -> None:
        await self._close((request.project, request.policy))

    async def aclose(self) -> None:
        for key in list(self._policies):
            await self._close(key)
        await self._backend.aclose()

    async def _generate(self, request: GenerateRequest, on_tokens: OnTokens | None) -> GenerateResponse:
        response = await (await self._find(request.project, request.model)).runner.generate(request, on_tokens)
        if request.json_schema:
            require_json(response, on_vllm=isinstance(self._backend, VllmBackend))
        return response

    async def _close(self, key: tuple[str, str]) -> None:
        if policy := self._policies.pop(key, None):
            await policy.runner.aclose()

    async def _find(self, project: str, model: str) -> _Loaded:
        if model.startswith(_POLICY_PREFIX):
            return self._policy(project, model)
        return await self._checkpoints.get(project, model)

    def _policy(self, project: str, name: str) -> _Loaded:
        if (project, name) not in self._policies:
            raise NotFound(f"No policy {name!r} is open. One lives in one process, so RL cannot use a set of replicas")
        self._policies[project, name].last_used = time.monotonic()
        return self._policies[project, name]

    async def _load(
        self, project: str, checkpoint_id: str, policy: str = "", adapter: Adapter | None = None
    ) -> _Loaded:
        artifacts = self._artifacts.of_project(project)
        if (await artifacts.describe(Kind.CHECKPOINT, checkpoint_id)).id != checkpoint_id:
            raise InvalidInput("model: give a checkpoint's id, since a name can move while it is loaded")
        checkpoint = await artifacts.fetch(Kind.CHECKPOINT, checkpoint_id)
        runner = await self._backend.open(policy or checkpoint_id, checkpoint, trainable=bool(policy), adapter=adapter)
        return _Loaded(runner, checkpoint, takes_adapters=adapter is not None)
