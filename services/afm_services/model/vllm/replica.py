"""An HTTP client for one vLLM server."""

import re
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Annotated, Any

import aiohttp
from pydantic import BaseModel, Field

from afm.client.chat.completions import completion_chunks
from afm.core.errors import Outage
from afm.core.trajectory import TopLogprobs
from afm.ports.model import GenerateRequest, WeightBucket, WeightGroup
from afm.runtime.grpc.contracts import LONG_CALL_SECONDS
from afm.runtime.http.errors import ProviderError
from afm.runtime.http.session import as_provider_error, read_whole
from afm_services.model.backend import OnTokens

_LISTING_SECONDS = 5
_SIZE_SECONDS = 60
_CACHE_TOKENS = re.compile(rb'^vllm:cache_config_info\{.*\bkv_cache_size_tokens="([0-9]+)"', re.MULTILINE)
_LOWEST_LOGPROB = -9999.0  # What vLLM reports for a token that could not have been drawn.
_TOKEN_PREFIX = "token_id:"

_TokenName = Annotated[str, Field(pattern=rf"^{_TOKEN_PREFIX}[0-9]{{1,9}}$")]


class _Logprobs(BaseModel):
    token_logprobs: list[float]
    top_logprobs: list[dict[_TokenName, float]] | None = None


class _PromptLogprob(BaseModel):
    logprob: float = Field(allow_inf_nan=False)


class _CompletionChoice(BaseModel):
    prompt_logprobs: list[dict[int, _PromptLogprob] | None] | None = None
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _Chunk(BaseModel):
    choices: list[_CompletionChoice]


class _ListedModel(BaseModel):
    id: str
    parent: str | None = None
    """An adapter's model."""


class _ModelList(BaseModel):
    data: list[_ListedModel]


class _WorldSize(BaseModel):
    world_size: int = Field(ge=1)


@dataclass(frozen=True)
class ServerSize:
    ranks: int
    cache_tokens: int


class Sample(BaseModel):
    token_ids: list[int] = Field(default_factory=list)
    logprobs: list[float] = Field(default_factory=list)
    top_logprobs: list[TopLogprobs] = Field(default_factory=list)
    prompt_logprobs: list[float] = Field(default_factory=list)
    finish_reason: str | None = None


def _scored(request: GenerateRequest, prompt: Sequence[dict[int, _PromptLogprob] | None]) -> list[float]:
    try:
        return [(prompt[place] or {})[request.token_ids[place]].logprob for place in request.scored_positions]
    except LookupError:
        raise ProviderError("the reply lacks the prompt's log-probs") from None


def _likeliest(position: dict[str, float], count: int) -> TopLogprobs:
    """vLLM adds the sampled token where it is not among the likeliest."""
    possible = (name for name, logprob in position.items() if logprob > _LOWEST_LOGPROB)
    names = sorted(possible, key=position.__getitem__, reverse=True)[:count]
    return TopLogprobs(
        token_ids=tuple(int(name.removeprefix(_TOKEN_PREFIX)) for name in names),
        logprobs=tuple(position[name] for name in names),
    )


@dataclass(frozen=True, eq=False)
class Replica:
    """Its calls raise ProviderError. A server that has restarted is another, even on the same port."""

    session: aiohttp.ClientSession
    url: str
    key: str

    async def served_names(self) -> set[str]:
        return {model.id for model in await self._listing()}

    async def size(self, *, with_ranks: bool) -> ServerSize:
        """Raises Outage. Each engine of a data-parallel server reports its own cache."""
        ranks = 1
        try:
            metrics = await self._send("GET", "/metrics", None, _SIZE_SECONDS)
            if with_ranks:
                reply = await self._send("GET", "/get_world_size", None, _SIZE_SECONDS)
                with as_provider_error(_SIZE_SECONDS):
                    ranks = _WorldSize.model_validate_json(reply).world_size
        except ProviderError as error:
            raise Outage(f"vLLM: {error}") from None
        return ServerSize(ranks, sum(map(int, _CACHE_TOKENS.findall(metrics))))

    async def join(self, group: WeightGroup, first_rank: int, seconds: float) -> None:
        """Leaves any earlier group. It returns when every rank of this one has joined."""
        await self._send("POST", "/shutdown_weight_transfer_engine", None, seconds)
        info = {"nccl_unique_id_b64": group.rendezvous, "rank_offset": first_rank, "world_size": group.size}
        await self._send("POST", "/init_weight_transfer_engine", {"init_info": info | {"packed": False}}, seconds)

    async def receive_weights(self, buckets: Sequence[WeightBucket], seconds: float) -> None:
        await self._send("POST", "/start_weight_update", None, seconds)
        for bucket in buckets:
            info = {
                "names": [tensor.name for tensor in bucket.tensors],
                "dtype_names": [tensor.dtype for tensor in bucket.tensors],
                "shapes": [tensor.shape for tensor in bucket.tensors],
            }
            await self._send("POST", "/update_weights", {"update_info": info}, seconds)
        await self._send("POST", "/finish_weight_update", {}, seconds)
        await self._forget_cache(seconds)

    async def reload_weights(self, folder: str, seconds: float) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
        await self._send("POST", "/collective_rpc", body, seconds)
        await self._forget_cache(seconds)

    async def swap_adapter(self, name: str, folder: str, seconds: float) -> None:
        """Afterwards it serves this adapter and no earlier one."""
        await self._send("POST", "/v1/load_lora_adapter", {"lora_name": name, "lora_path": folder}, seconds)
        listed = await self._listing()
        if name not in (model.id for model in listed):
            raise ProviderError(f"it does not list the adapter {name}")
        for earlier in (model.id for model in listed if model.parent and model.id != name):
            await self._send("POST", "/v1/unload_lora_adapter", {"lora_name": earlier}, seconds)

    async def sample(self, request: GenerateRequest, extras: dict[str, Any], on_tokens: OnTokens | None) -> Sample:
        body = {
            "prompt": request.token_ids,
            "max_tokens": request.max_tokens,
            # A field that is left out takes the server's default, which the model's own files can set.
            **request.sampling.model_dump(),
            "top_k": 0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "seed": None if request.seed is None else request.seed % 2**63,
            "stop": request.stop,
            "skip_special_tokens": False,  # Or a tag that is a special token could not stop it.
            "logprobs": request.top_logprobs,
            "return_tokens_as_token_ids": True,
            "return_token_ids": True,
            # A stream has no log-probs of the prompt.
            **({"prompt_logprobs": 0, "stream": False} if request.scored_positions else {"stream": bool(on_tokens)}),
            **extras,
        }
        sample = Sample()
        chunks = completion_chunks(
            self.session, f"{self.url}/v1/completions", self.key, body, _Chunk, LONG_CALL_SECONDS
        )
        async with aclosing(chunks):
            async for chunk in chunks:
                for choice in chunk.choices:
                    sample.token_ids += choice.token_ids or []
                    sample.logprobs += choice.logprobs.token_logprobs if choice.logprobs else []
                    if request.top_logprobs and choice.logprobs:
                        positions = choice.logprobs.top_logprobs or []
                        sample.top_logprobs += [_likeliest(position, request.top_logprobs) for position in positions]
                    sample.prompt_logprobs = _scored(request, choice.prompt_logprobs or [])
                    sample.finish_reason = choice.finish_reason
                    if on_tokens and choice.token_ids and not choice.finish_reason:
                        on_tokens(choice.token_ids)
        if sample.finish_reason not in ("stop", "length"):
            raise ProviderError(f"the sample ended with {sample.finish_reason or 'no reason'}")
        # vLLM ignores fields that it does not know, so an old one would answer without ids.
        if not 0 < len(sample.token_ids) == len(sample.logprobs):
            raise ProviderError("the reply lacks token ids or their log-probs: is vLLM older than 0.32?")
        if request.top_logprobs and len(sample.top_logprobs) != len(sample.token_ids):
            raise ProviderError("the reply lacks the likeliest tokens' log-probs")
        return sample

    async def _forget_cache(self, seconds: float) -> None:
        # It declines while an aborted request still holds blocks. Those are salted by version, so none is read again.
        await self._send("POST", "/reset_prefix_cache", None, seconds)

    async def _listing(self) -> list[_ListedModel]:
        reply = await self._send("GET", "/v1/models", None, _LISTING_SECONDS)
        with as_provider_error(_LISTING_SECONDS):
            return _ModelList.model_validate_json(reply).data

    async def _send(self, method: str, route: str, body: object, seconds: float) -> bytes:
        options: dict[str, Any] = {"timeout": aiohttp.ClientTimeout(seconds), "allow_redirects": False, "json": body}
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        with as_provider_error(seconds):
            async with self.session.request(method, self.url + route, headers=headers, **options) as response:
                if not response.ok:
                    raise ProviderError(f"HTTP {response.status} from {route}")
                return await read_whole(response)
