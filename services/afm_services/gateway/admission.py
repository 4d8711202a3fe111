"""Middleware that checks each request's origin, the number of requests in flight, and the API key.

The key is checked here only to refuse a bad one before the body is read. The services do the authorising.
"""

import re
from collections import Counter

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from afm.client.credentials import FORWARDED_KEY, FORWARDED_PROJECT
from afm.core.errors import AfmError, Exhausted, Forbidden, Outage, Unauthenticated
from afm.core.lru_cache import AsyncLruCache
from afm.core.records import Request as Scoped
from afm.core.records import validated
from afm.ports.access import WhoAmIRequest
from afm.ports.agent import ListModelsRequest
from afm.ports.rollouts import FailureKind
from afm.ports.services import Services
from afm.runtime.access.caller import PROJECT_HEADER
from afm.runtime.access.key_cache import FoundKey, KeyCache, bearer_of
from afm.runtime.access.rollout_keys import NO_SUCH_ROLLOUT, ROLLOUT_KEY_PREFIX, rollout_named_by
from afm.runtime.settings import Settings
from afm_services.gateway.endpoints import PROJECT, error_reply
from afm_services.gateway.rollouts import ROLLOUT, RolloutAgent

MAX_REQUESTS = 4096
MAX_PUBLIC_REQUESTS = 256
"""Public routes have a limit of their own, so a full gateway still answers its probes."""

_KNOWN_ROLLOUTS = 16_384
_ROLLOUT = re.compile(r"/rollouts/([^/]+)")
_RETRIES = re.compile(r"[0-9]{1,9}")
_PUBLIC = re.compile(r"/|/health|/console(/(?!api/).*)?")
_LOOPBACK = re.compile(r"(localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]+)?")


class AdmissionMiddleware:
    def __init__(self, app: ASGIApp, services: Services, settings: Settings) -> None:
        self._app = app
        self._services = services
        self._needs_keys, self._is_local = settings.needs_keys, settings.is_on_loopback
        self._key_cache = KeyCache(self._describe)
        self._known_rollouts = AsyncLruCache(self._check_rollout, _KNOWN_ROLLOUTS)
        self._running: Counter[bool] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_public = scope["method"] in ("GET", "HEAD") and bool(_PUBLIC.fullmatch(scope["path"]))
        self._running[is_public] += 1
        try:
            try:
                await self._admit(scope["path"], Headers(scope=scope), is_public)
            except AfmError as error:
                await (await error_reply(Request(scope), error))(scope, receive, send)
            else:
                await self._app(scope, receive, send)
        except Exception as error:
            if rollout := ROLLOUT.get():
                await rollout.report(FailureKind.OUTAGE, f"The gateway failed with {type(error).__name__}: see its log")
            raise
        finally:
            self._running[is_public] -= 1

    async def _admit(self, path: str, headers: Headers, is_public: bool) -> None:
        # Anthropic's clients send the key in a header of their own.
        secret = bearer_of(headers.get("authorization") or f"Bearer {headers.get('x-api-key', '')}")
        FORWARDED_KEY.set(secret)
        ROLLOUT.set(None)
        if is_rollout := path.startswith("/rollouts/") or secret.startswith(ROLLOUT_KEY_PREFIX):
            ROLLOUT.set(self._rollout_of(path, secret, headers))
        if self._running[is_public] > (room := MAX_PUBLIC_REQUESTS if is_public else MAX_REQUESTS):
            raise Exhausted(f"{room:,} requests are in flight")
        project = ""
        if named := headers.get(PROJECT_HEADER):
            project = validated(Scoped, {"project": named}, "AFM-Project").project
        FORWARDED_PROJECT.set(project)
        if is_rollout:
            await self._known_rollouts.get("", secret)
        elif not self._needs_keys:
            self._refuse_cross_site(headers)
        elif not is_public:
            key = (await self._key_cache.usage_of_key(secret, project)).key
            project = project or key.project
        PROJECT.set(project)

    def _rollout_of(self, path: str, secret: str, headers: Headers) -> RolloutAgent:
        if not (named := _ROLLOUT.match(path)) or named[1] != rollout_named_by(secret):
            raise Unauthenticated(NO_SUCH_ROLLOUT)
        # OpenAI's and Anthropic's clients count their retries in this header.
        retries = _RETRIES.fullmatch(headers.get("x-stainless-retry-count", ""))
        return RolloutAgent(self._services.rollouts, secret, int(retries[0]) if retries else None)

    async def _check_rollout(self, _: str, secret: str) -> None:
        await RolloutAgent(self._services.rollouts, secret, None).list_models(ListModelsRequest())

    def _refuse_cross_site(self, headers: Headers) -> None:
        """Without keys, any site that the user visits could otherwise run code here, or read what is stored."""
        host = headers.get("host", "").lower()
        # A site can point its own name at loopback, and is then its own origin.
        if self._is_local and not _LOOPBACK.fullmatch(host):
            raise Forbidden("With no keys, the host must be localhost or a loopback address")
        is_link = headers.get("sec-fetch-mode") == "navigate"
        is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_link
        if is_foreign or headers.get("origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}"):
            raise Forbidden("Requests from other sites' pages are refused")

    async def _describe(self, secret: str, project: str) -> FoundKey:
        key = await self._services.access.who_am_i(WhoAmIRequest())  # Its task forwards both from the request.
        if not key.id:
            raise Outage("The gateway needs keys, and its services check none: give them AFM_SERVICE_KEY")
        return FoundKey(key)
