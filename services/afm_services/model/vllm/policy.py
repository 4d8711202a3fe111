"""Serves a policy that is being trained, on vLLM servers of its own, and updates their weights."""

import asyncio
import json
import re
import shutil
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

from afm.core.errors import Conflict, InvalidInput
from afm.ports.model import Adapter, GenerateRequest, GenerateResponse
from afm_services.model.backend import OnTokens
from afm_services.model.vllm.launch import LaunchConfig
from afm_services.model.vllm.managed_servers import ReplicaUpdate
from afm_services.model.vllm.runner import VllmRunner

_ADAPTER_TENSOR = re.compile(r"^base_model\.model\.|\.lora_[AB]\.weight$")

Shapes = dict[str, tuple[int, ...]]


class VllmPolicy:
    """Its folder always holds its present weights or adapter, so a server that restarts comes back with them."""

    def __init__(
        self,
        runner: VllmRunner,
        launch: LaunchConfig,
        update_servers: Callable[[ReplicaUpdate], Awaitable[None]],
        close: Callable[[], Awaitable[None]],
    ) -> None:
        self._runner = runner
        self._launch = launch
        self._update_servers = update_servers
        self._close = close
        self._admission = asyncio.Lock()
        self._running: set[asyncio.Task[GenerateResponse]] = set()

    async def generate(self, request: GenerateRequest, on_tokens: OnTokens | None = None) -> GenerateResponse:
        async with self._admission:
            sampling = asyncio.create_task(self._runner.generate(request, on_tokens))
            self._running.add(sampling)
            sampling.add_done_callback(self._running.discard)
        return await sampling

    async def update_weights(self, safetensors_file: Path, weight_version: int) -> None:
        # Once begun it ends, or the servers could be left on different weights.
        await asyncio.shield(self._update(safetensors_file, weight_version))

    async def aclose(self) -> None:
        await self._close()

    async def _update(self, safetensors_file: Path, weight_version: int) -> None:
        async with self._admission:
            if weight_version <= (present := self._runner.weight_version):
                raise Conflict(f"Weight version {weight_version} is not above the present {present}")
            adapter = self._launch.adapter
            given, model = _shapes([safetensors_file]), _shapes(self._launch.checkpoint.glob("*.safetensors"))
            expected = _adapter_shapes(given, model, adapter.rank) if adapter else model
            if mismatches := given.items() ^ expected.items():
                name = min(mismatches)[0]
                raise InvalidInput(f"The weights do not fit the model: {name} is missing, unknown or misshapen")
            if not given:
                raise InvalidInput("The adapter is empty")
            if self._running:
                await asyncio.wait(self._running)
            if adapter:
                await self._swap_adapter(safetensors_file, f"{self._launch.name}-v{weight_version}", adapter, given)
            else:
                await self._reload(safetensors_file)
            self._runner.weight_version = weight_version

    async def _reload(self, safetensors_file: Path) -> None:
        folder, seconds = self._launch.checkpoint, self._launch.settings.vllm_start_seconds
        safetensors_file.replace(weights := folder / "model.safetensors")
        for shard in set(folder.glob("*.safetensors*")) - {weights}:
            shard.unlink()
        await self._update_servers(lambda replica: replica.reload_weights(str(folder), seconds))

    async def _swap_adapter(self, safetensors_file: Path, name: str, adapter: Adapter, tensors: Iterable[str]) -> None:
        """vLLM keys its cache by an adapter's name and path, so each version has its own."""
        folder, seconds = self._launch.adapters / name, self._launch.settings.vllm_start_seconds
        shutil.rmtree(self._launch.adapters, ignore_errors=True)
        folder.mkdir(parents=True)
        safetensors_file.replace(folder / "adapter_model.safetensors")
        targets = sorted({tensor.split(".")[-3] for tensor in tensors})
        config = {"peft_type": "LORA", "r": adapter.rank, "lora_alpha": adapter.alpha, "target_modules": targets}
        (folder / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")
        await self._update_servers(lambda replica: replica.swap_adapter(name, str(folder), seconds))
        self._runner.served_name = name


def _adapter_shapes(tensors: Iterable[str], model: Shapes, rank: int) -> Shapes:
    """What peft saves for those of the model's matrices that the tensors name."""
    shapes: Shapes = {}
    for module in {_ADAPTER_TENSOR.sub("", tensor) for tensor in tensors}:
        if len(matrix := model.get(f"{module}.weight", ())) == 2:
            shapes[f"base_model.model.{module}.lora_A.weight"] = (rank, matrix[1])
            shapes[f"base_model.model.{module}.lora_B.weight"] = (matrix[0], rank)
    return shapes


def _shapes(files: Iterable[Path]) -> Shapes:
    from safetensors import SafetensorError, safe_open

    shapes: Shapes = {}
    try:
        for file in files:
            with safe_open(file, "numpy") as tensors:
                shapes |= {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InvalidInput(f"The weights are not a whole safetensors file: {error}") from None
    return shapes
