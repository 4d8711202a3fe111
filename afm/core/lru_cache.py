"""An LRU cache for values that are slow to load, such as tokenizers."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

LoadedT = TypeVar("LoadedT")


class AsyncLruCache(Generic[LoadedT]):
    """Keeps the most recently used. Callers share one load, which outlives any one of them; a failure is not kept."""

    def __init__(self, load: Callable[[str, str], Coroutine[Any, Any, LoadedT]], capacity: int) -> None:
        self._load = load
        self._capacity = capacity
        self._loading: dict[tuple[str, str], asyncio.Task[LoadedT]] = {}
        self._loaded: OrderedDict[tuple[str, str], LoadedT] = OrderedDict()

    async def get(self, project: str, name: str) -> LoadedT:
        key = (project, name)
        if key in self._loaded:
            self._loaded.move_to_end(key)
            return self._loaded[key]
        if key not in self._loading:
            self._loading[key] = asyncio.create_task(self._load(project, name))
            self._loading[key].add_done_callback(lambda task: self._keep(key, task))
        return await asyncio.shield(self._loading[key])

    def _keep(self, key: tuple[str, str], task: asyncio.Task[LoadedT]) -> None:
        del self._loading[key]
        if not task.cancelled() and task.exception() is None:
            self._loaded[key] = task.result()
            if len(self._loaded) > self._capacity:
                self._loaded.popitem(last=False)
