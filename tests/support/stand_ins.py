"""Local servers in place of the paid APIs. Each handler keeps to its provider's published requests and replies."""

import json
import time
from types import SimpleNamespace

from aiohttp import web

KEY = "sk-a-secret-key"


class StandIn:
    """Notes each request. Replies that are put in `first` are given, one each, before the handler's."""

    def __init__(self, handler, host):
        self.handler, self.host = handler, host
        self.requests, self.first = [], []

    async def start(self):
        self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, self.host, 0).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://{self.host}:{self.port}"
        return self

    async def stop(self):
        await self._runner.cleanup()

    @property
    def paths(self):
        return [request.path for request in self.requests]

    async def _handle(self, request):
        noted = {"path": request.path, "headers": request.headers, "query": request.query, "time": time.monotonic()}
        self.requests.append(SimpleNamespace(**noted, body=await request.read()))
        return self.first.pop(0) if self.first else await self.handler(request)


def reply(status, body=None, **headers):
    return web.json_response(body or {}, status=status, headers={k.replace("_", "-"): v for k, v in headers.items()})


def pages_about(query, count, page=1):
    """No page is about nothing, and every other query finds 65, of which the first is always the same."""
    names = ["first", *(f"{query.replace(' ', '-')}-{number}" for number in range(2, 66))]
    names = names[(page - 1) * count : page * count]
    return [] if query == "nothing" else [(f"https://pages.example/{name}", f"About {query}") for name in names]


async def serper(request):
    key = request.headers.get("X-API-KEY", "")
    if (request.method, request.path) != ("POST", "/search"):
        return reply(404)
    if key == "spent":
        return reply(400, {"message": "Not enough credits", "statusCode": 400})
    if not key.startswith(KEY):
        return reply(403, {"message": f"Unauthorized: {key}", "statusCode": 403})
    asked = await request.json()
    organic = [
        {"title": "Serper", "link": url, "snippet": text, "position": position, "date": "May 1, 2024"}
        for position, (url, text) in enumerate(
            pages_about(asked["q"], min(asked.get("num", 10), 10), asked.get("page", 1)), 1
        )
    ]
    return reply(200, {"searchParameters": {**asked, "engine": "google"}, "organic": organic, "credits": 1})


async def brave(request):
    query, count = request.query["q"], int(request.query.get("count", 20))
    offset = int(request.query.get("offset", 0))
    if (request.method, request.path) != ("GET", "/res/v1/web/search"):
        return reply(404)
    if request.headers.get("X-Subscription-Token") != KEY:
        return reply(422, {"type": "ErrorResponse", "error": {"code": "SUBSCRIPTION_TOKEN_INVALID", "status": 422}})
    if count > 20 or offset > 9 or len(query) > 400 or len(query.split()) > 50:
        return reply(422, {"type": "ErrorResponse", "error": {"code": "VALIDATION", "status": 422}})
    marked = "{}" if request.query.get("text_decorations") == "false" else "<strong>{}</strong>"
    results = [
        {"title": "Brave&#x27;s", "url": url, "description": marked.format(text), "profile": {"name": "Pages"}}
        for url, text in pages_about(query, count, offset + 1)
    ]
    found = {"web": {"type": "search", "results": results}} if results else {}
    return reply(200, {"type": "search", "query": {"original": query}, **found})


async def searxng(request):
    form = {**request.query, **await request.post()}
    if request.path not in ("/", "/search") or form.get("format") != "json":
        return web.Response(text="<html>Results</html>", content_type="text/html")
    if any(word.startswith("!!") for word in form["q"].split()):
        return reply(302, Location="https://elsewhere.example/")
    results = [
        {"url": url, "title": "SearXNG", "content": text, "engine": "one", "publishedDate": None}
        for url, text in pages_about(form["q"], 25, int(form.get("pageno", 1)))
    ]
    return reply(200, {"query": form["q"], "results": results, "answers": [], "unresponsive_engines": []})


async def jina(request):
    url = (await request.json())["url"]
    if request.headers.get("Authorization") != f"Bearer {KEY}":
        return reply(401, {"code": 401, "name": "AuthenticationFailedError"})
    if request.headers["Accept"] != "application/json":
        return web.Response(text=f"Title: Rendered\n\nURL Source: {url}")
    if url.endswith("/slow"):
        return reply(422, {"code": 422, "name": "AssertionFailureError", "message": "Failed to goto"})
    warning = {"warning": "Target URL returned error 404: Not Found"} if url.endswith("/gone") else {}
    data = {"title": "Rendered", "url": url, "content": f"Jina read {url}", "usage": {"tokens": 2000}, **warning}
    return reply(200, {"code": 200, "status": 20000, "data": data})


def completion(text):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
    return reply(200, {"id": "chatcmpl-1", "object": "chat.completion", "choices": [choice], "usage": usage})


def chat_model(write):
    """An OpenAI-style model that answers with `write` of the JSON in the user's message."""

    async def handle(request):
        key = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if request.path != "/v1/chat/completions":
            return reply(404)
        if not key.startswith(KEY):
            return reply(401, {"error": {"message": f"Incorrect API key provided: {key}", "code": "invalid_api_key"}})
        asked = await request.json()
        assert asked["model"]
        return completion(write(json.loads(asked["messages"][-1]["content"])))

    return handle


summariser = chat_model(lambda asked: f"On {asked['query']}: " + " + ".join(page["text"] for page in asked["pages"]))


def serper_settings(server, keys=KEY):
    return {"serper_url": f"{server.url}/search", "serper_keys": keys}


def brave_settings(server, keys=KEY):
    return {"brave_url": f"{server.url}/res/v1/web/search", "brave_keys": keys}


def chat_settings(role, server, keys=KEY):
    return {f"{role}_url": f"{server.url}/v1", f"{role}_model": "a-model", f"{role}_keys": keys}
