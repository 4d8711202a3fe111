"""A checkpoint's tokens: which requests it can take, and what its samples say. Every back end goes by this."""

import json
from collections.abc import Sequence
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

from llguidance import LLMatcher

from afm.core.errors import InvalidInput
from afm.core.trajectory import TopLogprobs
from afm.ports.model import FinishReason, GenerateRequest, GenerateResponse
from afm.text.tokenizer import Tokenizer
from afm_services.model.json_schemas import matcher_tokenizer, new_matcher


class Vocabulary:
    def __init__(self, checkpoint: Path) -> None:
        config = json.loads((checkpoint / "config.json").read_bytes())
        generation_file = checkpoint / "generation_config.json"
        generation = json.loads(generation_file.read_bytes()) if generation_file.exists() else {}
        end = (config if generation.get("eos_token_id") is None else generation).get("eos_token_id")
        self.end_tokens = frozenset([end] if isinstance(end, int) else end or [])
        self.decode = decode = Tokenizer.load(checkpoint).decode
        self.piece = cache(lambda token: decode([token]))
        self._size: int = config.get("text_config", config)["vocab_size"]
        self._matcher_tokenizer = cache(partial(matcher_tokenizer, checkpoint, self._size, self.end_tokens))

    def matcher(self, json_schema: str) -> LLMatcher:
        """It can take a second, and releases the GIL."""
        return new_matcher(self._matcher_tokenizer(), json_schema)

    def check(self, request: GenerateRequest, context_length: int) -> None:
        if len(request.token_ids) + request.max_tokens > context_length:
            raise InvalidInput(
                f"{len(request.token_ids)} prompt tokens and {request.max_tokens} more "
                f"do not fit the context of {context_length}"
            )
        if not 0 <= min(request.token_ids) <= max(request.token_ids) < self._size:
            raise InvalidInput(f"token_ids: the model's vocabulary has {self._size} tokens")
        if any(place >= later for place, later in pairwise((0, *request.scored_positions, len(request.token_ids)))):
            raise InvalidInput("scored_positions: they must rise, and lie in the prompt after its first token")

    def response(
        self,
        sampled: Sequence[int],
        logprobs: Sequence[float],
        finish_reason: FinishReason,
        weight_version: int,
        top_logprobs: Sequence[TopLogprobs],
        prompt_logprobs: Sequence[float],
    ) -> GenerateResponse:
        return GenerateResponse(
            token_ids=tuple(sampled),
            logprobs=tuple(logprobs),
            text=self.decode(sampled[:-1] if finish_reason is FinishReason.END_OF_TEXT else sampled),
            finish_reason=finish_reason,
            weight_version=weight_version,
            top_logprobs=tuple(top_logprobs),
            prompt_logprobs=tuple(prompt_logprobs),
        )
