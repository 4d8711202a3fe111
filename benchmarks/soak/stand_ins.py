"""Local stand-ins for a search provider, web pages, and a model that is right if its tools are."""

import asyncio
import json
import random
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from afm.agent.dialects.blocks import block
from afm.core.tasks import Task
from afm.runtime.settings import Settings
from tests.support.chat import chat_entry, chat_server, instant, last_result, question_of, using
from tests.support.stand_ins import StandIn, serper, serper_settings

TURN_SECONDS = 0.5
TOOLS = ("web_search", "crawl_page", "code_execute", "stock")
_LARGEST_PAGE = "<p>a.</p>" * (Settings.model_fields["crawl_page_mib"].default * 2**20 // 9)
_TOPICS = 2000  # So that the cache has both hits and misses.


@dataclass(frozen=True)
class StandIns:
    variables: dict[str, str]
    chat_models: dict[str, Any]
    pages_url: str
    searched: deque[str]
    """The latest queries that reached the provider."""

    def task(self, rng: random.Random, tool: str | None = None) -> Task:
        """Its question tells the model which tool to call, and its answer is the last word of that tool's result."""
        number = rng.randrange(_TOPICS)
        calls = {
            "web_search": ({"query": f"topic{number}"}, f"topic{number}"),
            "crawl_page": ({"url": f"{self.pages_url}/page{number}"}, f"page{number}"),
            "code_execute": ({"code": f"print({number} * 7)"}, str(number * 7)),
            "stock": ({"item": "nails"}, "nails"),
            "none": ({}, "Oban"),
        }
        tool = tool or rng.choice(list(calls))
        arguments, answer = calls[tool]
        return Task(id=f"{tool}{number}", question=json.dumps([tool, arguments]), answers=(answer,))


async def _write(asked: Any) -> str:
    await asyncio.sleep(TURN_SECONDS)
    if result := last_result(asked):
        return block("answer", result.split()[-1])
    tool, arguments = json.loads(question_of(asked))
    return str(instant("Oban") if tool == "none" else using(tool, **arguments))


async def _page(request: web.BaseRequest) -> web.Response:
    if request.path.startswith("/largest"):
        return web.Response(text=_LARGEST_PAGE, content_type="text/html")
    return web.Response(text="" if request.path == "/robots.txt" else f"This is {request.path[1:]}")


@asynccontextmanager
async def running_stand_ins() -> AsyncIterator[StandIns]:
    searched: deque[str] = deque(maxlen=1000)

    async def search(request: web.BaseRequest) -> Any:
        searched.append((await request.json())["q"])
        return await serper(request)

    async with AsyncExitStack() as stack:
        servers = [await StandIn(handler, "127.0.0.1").start() for handler in (chat_server(_write), search, _page)]
        for server in servers:
            stack.push_async_callback(server.stop)
            server.requests = deque(maxlen=0)
        model, provider, pages = servers
        chat_models = {"m": chat_entry(model)}
        variables = {f"AFM_{name.upper()}": value for name, value in serper_settings(provider).items()}
        variables |= {"AFM_CHAT_MODELS": json.dumps(chat_models), "AFM_CRAWL_ALLOWED_HOSTS": "127.0.0.1"}
        yield StandIns(variables, chat_models, pages.url, searched)
