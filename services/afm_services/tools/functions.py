"""Tools that are Python functions, named by entry points."""

import asyncio
import inspect
import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from pydantic import TypeAdapter, ValidationError, validate_call
from pydantic_core import to_json

from afm.errors import Conflict, Outage
from afm.habits import ToolDescription
from afm.ports.tools import CallToolResponse
from afm.records import checked, describe_problems

PLUGINS = "afm.tools"
MAX_THREADS = 64


class FunctionTool:
    """Its docstring and annotations describe it. A ValueError is a word to the model; any other error is an outage."""

    def __init__(self, plugin: EntryPoint) -> None:
        try:
            function = plugin.load()
            schema = TypeAdapter(function).json_schema()
            self._function: Callable[..., Any] = validate_call(function)
        except Exception as error:  # noqa: BLE001  A team's module can raise anything.
            raise Conflict(f"The tool {plugin.name} ({plugin.value}) cannot be loaded: {error!r}") from None
        self._is_async = inspect.iscoroutinefunction(function)
        self._threads = asyncio.Semaphore(MAX_THREADS)
        fields = {"description": inspect.getdoc(function) or "", "parameters_json": json.dumps(schema)}
        self.description = checked(ToolDescription, {"name": plugin.name, **fields}, f"The tool {plugin.name}")

    async def call(self, arguments: dict[str, Any]) -> CallToolResponse:
        try:
            result = await (self._function(**arguments) if self._is_async else self._in_thread(arguments))
        except ValidationError as error:
            return CallToolResponse(text=describe_problems(error), is_error=True)
        except ValueError as error:
            return CallToolResponse(text=str(error), is_error=True)
        except (Exception, SystemExit) as error:  # noqa: BLE001  The text is left out: it may hold a secret.
            raise Outage(f"The tool raised {type(error).__name__}") from None
        try:
            return CallToolResponse(text=result if isinstance(result, str) else to_json(result, fallback=str).decode())
        except ValueError:
            raise Outage(f"The tool returned a {type(result).__name__} that cannot be written as JSON") from None

    async def _in_thread(self, arguments: dict[str, Any]) -> Any:
        """A call that hangs keeps one of this tool's own threads, and holds up neither other work nor the exit."""
        outcome: Future[Any] = Future()

        def run() -> None:
            try:
                outcome.set_result(self._function(**arguments))
            except BaseException as error:  # noqa: BLE001  It is raised again in the caller.
                outcome.set_exception(error)

        await self._threads.acquire()
        finished = asyncio.wrap_future(outcome)
        finished.add_done_callback(lambda _: self._threads.release())
        threading.Thread(target=run, daemon=True).start()
        return await asyncio.shield(finished)


def installed_functions() -> dict[str, EntryPoint]:
    return {plugin.name: plugin for plugin in entry_points(group=PLUGINS)}
