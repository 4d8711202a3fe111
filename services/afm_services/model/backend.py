"""The interfaces that an inference back end implements for the model service."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from afm.ports.model import Adapter, GenerateRequest, GenerateResponse

OnTokens = Callable[[Sequence[int]], None]


class Runner(Protocol):
    async def generate(self, request: GenerateRequest, on_tokens: OnTokens | None = None) -> GenerateResponse:
        """`on_tokens` is given tokens as they come, but never the last."""

    async def update_weights(self, safetensors_file: Path, weight_version: int) -> None:
        """Lets running samples finish first, so that each comes from one version."""

    async def aclose(self) -> None: ...


class Backend(Protocol):
    loads_adapters: bool

    async def open(self, name: str, checkpoint: Path, *, trainable: bool, adapter: Adapter | None = None) -> Runner:
        """Only a trainable runner needs closing."""

    async def aclose(self) -> None: ...
