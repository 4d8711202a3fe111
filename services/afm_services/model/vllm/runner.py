"""Samples one model from its vLLM replicas."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path

from tenacity import retry, retry_if_exception, stop_after_attempt

from afm.client.chat.errors import BadRequest
from afm.core.errors import Outage, Refused
from afm.core.habits import Habits
from afm.core.offload import offloaded
from afm.core.records import digest_of
from afm.ports.model import FinishReason, GenerateRequest, GenerateResponse
from afm.runtime.http.errors import ProviderError, backoff
from afm_services.model.backend import OnTokens
from afm_services.model.json_schemas import with_decoding_options
from afm_services.model.vllm.replica import Replica, Sample
from afm_services.model.vocabulary import Vocabulary

_ROUNDS = 3

Lease = Callable[[], AbstractAsyncContextManager[Sequence[Replica]]]
"""Gives the replicas that are up, and keeps them from being stopped meanwhile."""


class VllmRunner:
    def __init__(self, name: str, checkpoint: Path, lease: Lease) -> None:
        self.weight_version = 0
        self.served_name = name
        self._lease = lease
        self._vocabulary = Vocabulary(checkpoint)
        self._context_length = Habits.load(checkpoint).limits.context_length

    async def generate(self, request: GenerateRequest, on_tokens: OnTokens | None = None) -> GenerateResponse:
        await offloaded(len(request.token_ids), self._vocabulary.check, request, self._context_length)
        sample = await self._sample(request, on_tokens)
        if sample.token_ids[-1] in self._vocabulary.end_tokens:
            reason = FinishReason.END_OF_TEXT
        else:
            reason = FinishReason.LENGTH if sample.finish_reason == "length" else FinishReason.STOP_STRING
        respond = partial(
            self._vocabulary.response,
            sample.token_ids,
            sample.logprobs,
            reason,
            self.weight_version,
            sample.top_logprobs,
            sample.prompt_logprobs,
        )
        return await offloaded(len(sample.token_ids), respond)

    async def _sample(self, request: GenerateRequest, on_tokens: OnTokens | None) -> Sample:
        """A replica that fails is passed over, unless some of its tokens have been reported."""
        reported = False

        def report(tokens: Sequence[int]) -> None:
            nonlocal reported
            reported = True
            if on_tokens:
                on_tokens(tokens)

        extras: dict[str, object] = {
            "model": self.served_name,
            "stop_token_ids": sorted(self._vocabulary.end_tokens),
            "cache_salt": f"v{self.weight_version}",  # vLLM's prefix cache outlives a change of weights.
        }
        if request.json_schema:
            extras["structured_outputs"] = {"json": await asyncio.to_thread(with_decoding_options, request.json_schema)}

        @retry(
            retry=retry_if_exception(lambda error: isinstance(error, ProviderError) and not reported),
            wait=lambda state: backoff(state.attempt_number),
            stop=stop_after_attempt(_ROUNDS),
            reraise=True,
        )
        async def ask_each_replica() -> Sample:
            async with self._lease() as replicas:
                *others, last = in_order_of_affinity(replicas, request)
                for replica in others:
                    try:
                        return await ask(replica)
                    except ProviderError:
                        if reported:
                            raise
                return await ask(last)

        async def ask(replica: Replica) -> Sample:
            try:
                return await replica.sample(request, extras, report if on_tokens else None)
            except (Refused, BadRequest) as refusal:  # It fits the checkpoint, so the server is set up wrongly.
                raise Outage(f"vLLM: {refusal}") from None

        try:
            return await ask_each_replica()
        except ProviderError as error:
            raise Outage(f"vLLM: {error}") from None


def in_order_of_affinity(replicas: Sequence[Replica], request: GenerateRequest) -> list[Replica]:
    """Rendezvous hashing: when a replica comes or goes, only its own share of the episodes moves."""
    key = request.affinity or request.token_ids
    return sorted(replicas, key=lambda replica: digest_of(replica.url, key)) if len(replicas) > 1 else list(replicas)
