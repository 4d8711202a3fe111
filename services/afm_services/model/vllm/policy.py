"""Weights in training, on vLLM servers of their own."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

from afm.errors import Conflict, InvalidInput
from afm.ports.model import GenerateRequest, GenerateResponse
from afm_services.model.backend import OnTokens
from afm_services.model.vllm.runner import VllmRunner

Step = Callable[[], Awaitable[None]]


class VllmPolicy:
    """Its folder always holds its present weights, so a server that restarts comes back with them."""

    def __init__(self, runner: VllmRunner, folder: Path, reload: Step, close: Step) -> None:
        self._runner = runner
        self._folder = folder
        self._reload = reload
        self._close = close
        self._entrance = asyncio.Lock()
        self._running: set[asyncio.Task[GenerateResponse]] = set()

    async def generate(self, request: GenerateRequest, on_tokens: OnTokens | None = None) -> GenerateResponse:
        async with self._entrance:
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
        async with self._entrance:
            if weight_version <= (present := self._runner.weight_version):
                raise Conflict(f"Weight version {weight_version} is not above the present {present}")
            if misfits := _shapes([safetensors_file]) ^ _shapes(self._folder.glob("*.safetensors")):
                name = min(misfits)[0]
                raise InvalidInput(f"The weights do not fit the model: {name} is missing, unknown or misshapen")
            if self._running:
                await asyncio.wait(self._running)
            safetensors_file.replace(weights := self._folder / "model.safetensors")
            for shard in set(self._folder.glob("*.safetensors*")) - {weights}:
                shard.unlink()
            await self._reload()
            self._runner.weight_version = weight_version


def _shapes(files: Iterable[Path]) -> set[tuple[str, tuple[int, ...]]]:
    from safetensors import SafetensorError, safe_open

    shapes = set()
    try:
        for file in files:
            with safe_open(file, "numpy") as tensors:
                shapes |= {(name, tuple(tensors.get_slice(name).get_shape())) for name in tensors.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InvalidInput(f"The weights are not a whole safetensors file: {error}") from None
    return shapes
