"""The client of OpenAI-style chat routes, for chat models, teachers, the judge and the summariser.

Providers refuse different fields, and say which. The client sends what a request holds, gives up what the request can
do without when the server names it, and remembers that once a reply has shown it to help.
"""

import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from yarl import URL

from afm.client.chat.completions import completion_chunks
from afm.client.chat.errors import BadRequest, TooLong
from afm.client.chat.replies import Chunk, Completion
from afm.core.errors import Outage
from afm.core.trajectory import Sampling

CANNOT_FORCE = "its server does not go on with a message of the assistant's, so no mode can be forced"

_FEWEST_USEFUL_TOKENS = 64
_PREFILL = "prefill"  # A last message by the assistant.
_GO_ON = {"role": "user", "content": "Go on from where you stopped."}
_ABOUT_PREFILL = re.compile(
    r"prefill|(last|final) (role|message|assistant)|end(s|ing)? with an? (user|model|assistant)", re.IGNORECASE
)
_ABOUT_THE_CAP = re.compile(r"max.?(completion.|output.|new.)?tokens", re.IGNORECASE)
_WANTS_NEWER_CAP = re.compile(r"use \W?max_completion_tokens", re.IGNORECASE)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChatRequest:
    messages: Sequence[Mapping[str, Any]]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    """What it has set is honoured or refused. Its other values are defaults of ours, which a server may decline."""
    stop: Sequence[str] = ()
    seed: int | None = None
    on_text: Callable[[str], None] | None = None
    is_cap_the_context: bool = False
    """Then the server, which knows what fits, may be left to cap the reply."""
    is_forced: bool = False
    """The model must go on with the last message, which is the assistant's."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Further fields, such as the tools. They are never given up."""


@dataclass
class ChatClient:
    name: str
    url: str
    model: str
    seconds: float
    omit: Collection[str] = ()
    extra: Mapping[str, Any] = field(default_factory=dict)
    stream: bool = False
    _declined: set[str] = field(default_factory=set, init=False)

    async def complete(self, session: aiohttp.ClientSession, key: str, request: ChatRequest) -> Completion:
        """Raises Refused if the question is the cause, and ProviderError if the provider is.

        Raises Outage if a mode is forced and the server takes no prefill.
        """
        declined = set(self._declined)
        cap: int | None = request.max_tokens
        while True:
            if request.is_forced and _PREFILL in declined:
                self._declined.add(_PREFILL)
                raise Outage(f"{self.name}: {CANNOT_FORCE}")
            body = self._body(request, cap, declined)
            try:
                completion = await self._send(session, key, body, request)
            except (BadRequest, TooLong) as refusal:
                if isinstance(refusal, BadRequest) and (name := self._field_to_drop(str(refusal), body, request)):
                    declined.add(name)
                elif not (cap and (isinstance(refusal, TooLong) or _ABOUT_THE_CAP.search(str(refusal)))):
                    raise
                elif request.is_cap_the_context:
                    cap = None
                elif (cap := cap // 2) < _FEWEST_USEFUL_TOKENS:  # A caller's cap may be lowered, but never dropped.
                    raise
            else:
                for name in sorted((declined - self._declined) & {*Sampling.model_fields, "seed"}):
                    logger.warning("%s does not take %s, and is asked without it.", self.name, name)
                self._declined |= declined
                return completion

    async def _send(
        self, session: aiohttp.ClientSession, key: str, body: dict[str, Any], request: ChatRequest
    ) -> Completion:
        url = URL(self.url)
        route = url.with_path(base_url_of(url.path) + "/chat/completions", keep_query=True)
        completion = Completion(request.max_tokens, request.stop, request.on_text)
        async with aclosing(completion_chunks(session, str(route), key, body, Chunk, self.seconds)) as chunks:
            async for chunk in chunks:
                if not completion.take(chunk):
                    break
        completion.require_end()
        return completion

    def _body(self, request: ChatRequest, cap: int | None, declined: set[str]) -> dict[str, Any]:
        is_open = request.messages[-1]["role"] == "assistant"
        sampling = request.sampling
        fields = {
            **sampling.model_dump(exclude_unset=True),
            **sampling.model_dump(exclude_defaults=True),
            "stop": list(request.stop) or None,
            "seed": None if request.seed is None else request.seed % 2**31,
            "stream_options": {"include_usage": True} if self.stream else None,
        }
        if not self.extra.keys() & {"max_tokens", "max_completion_tokens"}:
            fields["max_completion_tokens" if "max_tokens" in {*declined, *self.omit} else "max_tokens"] = cap
        unsent = {*self.omit, *(declined & set(_optional_fields(sampling)))}
        return {
            "model": self.model,
            "messages": [*request.messages, *([_GO_ON] if is_open and _PREFILL in declined else [])],
            **{name: value for name, value in fields.items() if value is not None and name not in unsent},
            **({"stream": True} if self.stream else {}),
            **self.extra,
            **request.fields,
        }

    def _field_to_drop(self, refusal: str, body: Mapping[str, Any], request: ChatRequest) -> str:
        """One thing at a time, since a server may name two fields that it would take apart."""
        ours = body.keys() - self.extra.keys()
        if "max_tokens" in ours and _WANTS_NEWER_CAP.search(refusal):
            return "max_tokens"
        for name in _optional_fields(request.sampling):
            if name in ours and re.search(rf"\b{name.replace('_', '_?')}(_?sequences)?\b", refusal, re.IGNORECASE):
                return name
        return _PREFILL if body["messages"][-1]["role"] == "assistant" and _ABOUT_PREFILL.search(refusal) else ""


def _optional_fields(sampling: Sampling) -> list[str]:
    """The fields that a request can do without, those that matter least first."""
    changed = sampling.model_dump(exclude_defaults=True)
    neutral = [name for name in reversed(Sampling.model_fields) if name not in changed]
    our_defaults = [name for name in reversed(changed) if name not in sampling.model_fields_set]
    return ["stream_options", "stop", "seed", *neutral, *our_defaults]


def with_defaults_marked_unset(sampling: Sampling, defaults: Sampling) -> Sampling:
    """The same values, in which what only repeats these defaults of ours no longer counts as set."""
    ours = {name for name in defaults.model_fields_set if getattr(sampling, name) == getattr(defaults, name)}
    return Sampling.model_construct(sampling.model_fields_set - ours, **dict(sampling))


def base_url_of(url: str) -> str:
    return url.rstrip("/").removesuffix("/chat/completions")
