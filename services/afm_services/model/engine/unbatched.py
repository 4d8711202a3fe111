"""Samples from models with recurrent layers, by transformers' own forward pass and cache.

Each request has a cache of its own and goes through the model alone, so no state can pass from one to another.
Requests take turns, a token or a piece of a prompt at a time.
"""

from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from torch import Tensor

from afm_services.model.engine.generation import Generation
from afm_services.model.engine.sampler import sample_next_tokens, score_prompts
from afm_services.model.engine.scheduler import blocks_for

MAX_RUNNING = 16  # Each holds a state in every recurrent layer, and more at once would be no faster.
PIECE_TOKENS = 512


class UnbatchedScheduler:
    def __init__(self, model: Any, cache_blocks: int, batch_size: int) -> None:
        self._model = model
        self._cache_blocks = cache_blocks
        self._max_running = min(batch_size, MAX_RUNNING)
        self._waiting: deque[Generation] = deque()
        self._caches: dict[Generation, transformers.Cache] = {}
        self.computed_tokens = 0

    def add(self, generations: Iterable[Generation]) -> None:
        self._waiting.extend(generations)

    def remove(self, generations: set[Generation]) -> None:
        self._waiting = deque(generation for generation in self._waiting if generation not in generations)
        for generation in generations:
            self._caches.pop(generation, None)

    def reset(self, *, wipe: bool = False) -> None:
        """Drops every request. Their caches go with them, so there is nothing more to wipe."""
        self._waiting.clear()
        self._caches.clear()

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        """Runs the model once for each running request, and returns those that finished."""
        while self._waiting and self._has_room_for(self._waiting[0]):
            self._caches[self._waiting.popleft()] = transformers.DynamicCache(config=self._model.config)
        logits = {generation: self._advance(generation) for generation in self._caches}
        ready = [generation for generation in logits if generation.computed == len(generation.tokens)]
        if ready:
            sample_next_tokens(torch.stack([logits[generation] for generation in ready]), ready)
        finished = [generation for generation in ready if generation.finish_reason]
        for generation in finished:
            del self._caches[generation]
        return finished

    def _has_room_for(self, newcomer: Generation) -> bool:
        """Room is kept for a request's longest reply, since a recurrent state cannot be given up in part."""
        requests = [generation.request for generation in (*self._caches, newcomer)]
        blocks = sum(blocks_for(len(request.token_ids) + request.max_tokens) for request in requests)
        return len(requests) <= self._max_running and blocks <= self._cache_blocks

    def _advance(self, generation: Generation) -> Tensor:
        """Computes the request's next tokens, and returns the logits after the last of them."""
        start = generation.computed
        tokens = generation.tokens[start : start + PIECE_TOKENS]
        generation.computed += len(tokens)
        self.computed_tokens += len(tokens)
        places = generation.scored_by(generation.computed)
        rows = [*(place - 1 - start for place in places), len(tokens) - 1]
        logits_RV: Tensor = self._model(
            input_ids=torch.tensor([tokens], device=self._model.device),
            position_ids=torch.arange(start, generation.computed, device=self._model.device)[None],
            cache=self._caches[generation],
            use_cache=True,
            logits_to_keep=torch.tensor(rows, device=self._model.device),
        ).logits[0]
        if places:
            score_prompts(logits_RV[:-1], {generation: places})
        return logits_RV[-1]
