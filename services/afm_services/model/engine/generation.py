"""One request's state in the engine: its tokens, its cache blocks and its stop conditions."""

import asyncio
import random
from bisect import bisect_right

from llguidance import LLMatcher

from afm.core.trajectory import TopLogprobs
from afm.ports.model import FinishReason, GenerateRequest, GenerateResponse
from afm_services.model.engine.drafts import Drafter
from afm_services.model.vocabulary import Vocabulary


class Generation:
    def __init__(self, request: GenerateRequest, vocabulary: Vocabulary, matcher: LLMatcher | None = None) -> None:
        self.request = request
        self.matcher = matcher
        self.tokens = list(request.token_ids)
        self.logprobs: list[float] = []
        self.top_logprobs: list[TopLogprobs] = []
        self.prompt_logprobs: list[float] = []
        self.random = random.Random(request.seed)
        self.blocks: list[int] = []
        self.computed = 0
        """How many of the tokens are in the cache."""
        self.duplicates: list[Generation] = []
        """Requests with the same tokens, which this one is computed for."""
        self.drafter: Drafter | None = None
        self.finish_reason: FinishReason | None = None
        self._vocabulary = vocabulary
        self._reported = len(self.tokens)
        # Only a token with a stop string's last character, or with part of a character, can complete one.
        # Decoders may drop a lone token's space, so a stop string that ends in one is looked for every time.
        self._last_characters = {stop[-1].strip(" ") for stop in request.stop} | {"\ufffd"}
        self._longest_stop_bytes = max((len(stop.encode()) for stop in request.stop), default=0)

    @classmethod
    async def start(cls, request: GenerateRequest, vocabulary: Vocabulary) -> "Generation":
        """A schema is compiled here, so that neither its cost nor its errors reach the rest of the batch."""
        matcher = await asyncio.to_thread(vocabulary.matcher, request.json_schema) if request.json_schema else None
        return cls(request, vocabulary, matcher)

    @property
    def sampled(self) -> list[int]:
        return self.tokens[len(self.request.token_ids) :]

    @property
    def is_scoring(self) -> bool:
        return len(self.prompt_logprobs) < len(self.request.scored_positions)

    @property
    def shareable(self) -> list[int]:
        """The tokens up to the first whose logits are needed. The cache has no logits, so it can spare only these."""
        if not self.is_scoring:
            return self.tokens
        return self.tokens[: self.request.scored_positions[len(self.prompt_logprobs)]]

    def scored_by(self, end: int) -> tuple[int, ...]:
        """The positions still to be scored that the logits of the tokens before `end` predict."""
        positions = self.request.scored_positions
        return positions[len(self.prompt_logprobs) : bisect_right(positions, end)]

    def take_unreported(self) -> list[int]:
        tokens, self._reported = self.tokens[self._reported :], len(self.tokens)
        return tokens

    def append(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if self.drafter:
            self.drafter.append(token)
        if self.matcher:
            self.matcher.consume_token(token)
        if token in self._vocabulary.end_tokens:
            self.finish_reason = FinishReason.END_OF_TEXT
        elif self._completes_stop_string(token):
            self.finish_reason = FinishReason.STOP_STRING
        elif len(self.logprobs) == self.request.max_tokens:
            self.finish_reason = FinishReason.LENGTH

    def response(self, weight_version: int) -> GenerateResponse:
        assert self.finish_reason is not None
        return self._vocabulary.response(
            self.sampled, self.logprobs, self.finish_reason, weight_version, self.top_logprobs, self.prompt_logprobs
        )

    def _completes_stop_string(self, token: int) -> bool:
        piece = self._vocabulary.piece(token)
        if not any(character in piece for character in self._last_characters):
            return False
        tail = self._vocabulary.decode(self.tokens[-min(len(self.logprobs), self._longest_stop_bytes + 1) :])
        return any(stop in tail for stop in self.request.stop)
