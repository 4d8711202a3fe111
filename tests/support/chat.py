"""An OpenAI-style chat server that replies with scripted A²FM turns. Like OpenAI's, it omits the stop string."""

import asyncio
import json
import re

from aiohttp import web

from afm.agent.dialects.a2fm import call_block
from afm.agent.dialects.blocks import block
from afm.core.trajectory import Mode
from tests.support.models import OPEN, PLAN
from tests.support.stand_ins import reply


def instant(answer):
    return OPEN[Mode.INSTANT] + block("answer", answer)


def using(tool, **arguments):
    return PLAN + call_block(tool, **arguments)


def question_of(asked):
    return asked["messages"][0]["content"].rpartition("\n\n")[2]


def last_result(asked):
    results = re.findall(r"call 1:\n(.*?)\n</tool_response>", asked["messages"][-1]["content"], re.DOTALL)
    return results[-1] if results else None


def calling(tool, **arguments):
    """Makes one call, and answers with its result."""
    return lambda asked: block("answer", result) if (result := last_result(asked)) else using(tool, **arguments)


def chat_server(write, usage=None):
    """`write` gives the text for a request's body, or a whole response, and may be a coroutine function."""

    async def handle(request):
        if request.path != "/v1/chat/completions":
            return reply(404, {"error": {"message": "No such route"}})
        asked = await request.json()
        assert len(asked.get("stop", ())) <= 4
        text = await written if asyncio.iscoroutine(written := write(asked)) else written
        if not isinstance(text, str):
            return text
        for stop in asked.get("stop", ()):
            text = text.partition(stop)[0]
        counts = {"usage": usage} if usage else {}
        if not asked.get("stream"):
            return reply(200, {"choices": [{"message": {"content": text}, "finish_reason": "stop"}], **counts})
        chunks = [{"choices": [{"delta": {"content": text[at : at + 7]}}]} for at in range(0, len(text), 7)]
        chunks += [{"choices": [{"delta": {}, "finish_reason": "stop"}]}, {"choices": [], **counts}]
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        return web.Response(text=f": a comment\n\n{events}data: [DONE]\n\n", content_type="text/event-stream")

    return handle


def chat_entry(server, **more):
    return {"url": f"{server.url}/v1", "model": "a-model"} | more


def bodies_at(server):
    return [json.loads(request.body) for request in server.requests]
