"""Runs checkpoints in this process."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from afm.core.errors import AfmError, RetriesExhausted
from afm.core.extras import require_extra
from afm.core.habits import Habits
from afm.ports.model import Adapter
from afm.runtime.settings import Settings
from afm_services.model.backend import Runner


class EmbeddedBackend:
    loads_adapters = False  # Merged weights cost it nothing more for each token.

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._one_load_at_a_time = asyncio.Lock()  # transformers changes torch's global defaults while it loads.

    async def open(self, name: str, checkpoint: Path, *, trainable: bool, adapter: Adapter | None = None) -> Runner:
        async with self._one_load_at_a_time:
            # A thread that has used torch keeps its OpenMP team until it ends. With more of those threads than cores,
            # OpenMP sleeps between operations and sampling is a third slower, so the loader's thread is not kept.
            loader = ThreadPoolExecutor(max_workers=1)
            loading = loader.submit(self._start_engine, checkpoint)
            loader.shutdown(wait=False)
            try:
                return await asyncio.wrap_future(loading)
            except AfmError:
                raise
            except Exception as error:  # Each library that reads a part of it has errors of its own.
                raise RetriesExhausted(f"The checkpoint cannot be loaded: {type(error).__name__}: {error}") from error

    async def aclose(self) -> None:
        """Engines hold nothing but memory."""

    def _start_engine(self, checkpoint: Path) -> Runner:
        # Imported here so that the services start quickly, and without torch until a model is asked for.
        require_extra("torch")
        from afm_services.model.engine.engine import Engine, EngineOptions

        options = EngineOptions(
            context_length=Habits.load(checkpoint).limits.context_length,
            cache_mib=self._settings.engine_cache_mib,
            batch_size=self._settings.engine_batch_size,
            device=self._settings.device,
        )
        return Engine(checkpoint, options)
