"""Continuous batching: each step advances whatever is running, and admits what there is room for.

Older requests come first. When the cache runs out, the newest gives up its blocks and later computes them
again, so every request that fits the cache alone does finish.

Requests that arrive together with the same tokens are duplicates. One is computed, and the others draw from its
logits for as long as they draw what it does.
"""

from collections import defaultdict, deque
from collections.abc import Iterable

import torch

from afm_services.model.engine.block_pool import BLOCK_TOKENS, BlockPool
from afm_services.model.engine.generation import Generation
from afm_services.model.engine.layout import KvCache, StepLayout, TokenSpan
from afm_services.model.engine.networks import Network
from afm_services.model.engine.sampler import sample_next_tokens

STEP_TOKENS = 2048


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class BatchScheduler:
    def __init__(self, network: Network, device: torch.device, cache_blocks: int, batch_size: int) -> None:
        self._network = network
        self._device = device
        self._batch_size = batch_size
        self._pool = BlockPool(cache_blocks)
        self._cache = KvCache(cache_blocks)
        self._waiting: deque[Generation] = deque()
        self._running: list[Generation] = []
        self.computed_tokens = 0

    def add(self, generations: Iterable[Generation]) -> None:
        self._waiting.extend(self._deduplicated(generations))

    def remove(self, generations: set[Generation]) -> None:
        for generation in [*self._running, *self._waiting]:
            generation.duplicates = [duplicate for duplicate in generation.duplicates if duplicate not in generations]
        self._retire(generations)

    def reset(self, *, wipe: bool = False) -> None:
        """Drops every request and forgets what is cached. Wiping also removes any NaN that a failure left."""
        self._waiting.clear()
        self._running.clear()
        self._pool = BlockPool(self._pool.capacity)
        if wipe:
            self._cache.clear()

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        """Runs the model once, and returns the requests that finished."""
        scheduled = self._schedule()
        layout = StepLayout([span for _, span in scheduled], self._cache, self._device)
        tokens: list[int] = []
        leaders, last_rows = [], []
        for generation, span in scheduled:
            generation.computed = span.start + span.count
            tokens += generation.tokens[span.start : generation.computed]
            if generation.computed == len(generation.tokens):
                leaders.append(generation)
                last_rows.append(len(tokens) - 1)
        self.computed_tokens += len(tokens)
        tokens_T, rows_R = (
            torch.tensor(values, dtype=torch.long, device=self._device) for values in (tokens, last_rows)
        )
        logits = self._network.logits(tokens_T, layout, rows_R)
        if not leaders:
            return []

        ready = [generation for leader in leaders for generation in (leader, *leader.duplicates)]
        if len(ready) > len(leaders):
            logits = logits[[row for row, leader in enumerate(leaders) for _ in (leader, *leader.duplicates)]]
        sample_next_tokens(logits, ready)
        for leader in leaders:
            if leader.duplicates:
                self._split_diverged(leader)
        finished = [generation for generation in ready if generation.finish_reason]
        if finished:
            self._retire(set(finished))
        return finished

    def _deduplicated(self, generations: Iterable[Generation]) -> list[Generation]:
        """One for each set of duplicates, which carries the others."""
        alike: dict[tuple[int, ...], list[Generation]] = defaultdict(list)
        for generation in generations:
            alike[tuple(generation.tokens)].append(generation)
        leaders = []
        for duplicates in alike.values():
            for first in range(0, len(duplicates), self._batch_size):
                duplicates[first].duplicates = duplicates[first + 1 : first + self._batch_size]
                leaders.append(duplicates[first])
        return leaders

    def _split_diverged(self, leader: Generation) -> None:
        """Duplicates that drew another token go on by themselves, from the blocks that they can share."""
        going = [duplicate for duplicate in leader.duplicates if not duplicate.finish_reason]
        leader.duplicates = [duplicate for duplicate in going if duplicate.tokens[-1] == leader.tokens[-1]]
        self._waiting.extendleft(
            self._deduplicated(duplicate for duplicate in going if duplicate.tokens[-1] != leader.tokens[-1])
        )

    def _retire(self, generations: set[Generation]) -> None:
        self._waiting = deque(generation for generation in self._waiting if generation not in generations)
        self._running = [generation for generation in self._running if generation not in generations]
        for generation in generations:
            self._release(generation)
            self._waiting.extendleft(self._deduplicated(generation.duplicates))

    def _schedule(self) -> list[tuple[Generation, TokenSpan]]:
        scheduled: list[tuple[Generation, TokenSpan]] = []
        budget, free_slots = STEP_TOKENS, self._batch_size
        while budget and (len(scheduled) < len(self._running) or self._admit(free_slots)):
            generation = self._running[len(scheduled)]
            count = min(len(generation.tokens) - generation.computed, budget)
            if blocks_for(generation.computed + count) - len(generation.blocks) > self._pool.free_blocks:
                self._release(self._running[-1])
                self._waiting.appendleft(self._running.pop())
            else:
                scheduled.append((generation, self._extend(generation, count)))
                budget -= count
                free_slots -= 1 + len(generation.duplicates)
        return scheduled

    def _admit(self, free_slots: int) -> bool:
        if not self._waiting or len(self._waiting[0].duplicates) >= free_slots:
            return False
        generation = self._waiting[0]
        generation.blocks = self._pool.take_shared_prefix(generation.tokens)
        generation.computed = len(generation.blocks) * BLOCK_TOKENS
        # A spare block for each running request keeps the newcomer from being pushed out at once.
        if blocks_for(len(generation.tokens)) - len(generation.blocks) + len(self._running) > self._pool.free_blocks:
            self._release(generation)
            return False
        self._running.append(self._waiting.popleft())
        return True

    def _extend(self, generation: Generation, count: int) -> TokenSpan:
        end = generation.computed + count
        while len(generation.blocks) * BLOCK_TOKENS < end:
            generation.blocks.append(self._pool.take_empty())
        for index in range(generation.computed // BLOCK_TOKENS, end // BLOCK_TOKENS):
            self._pool.offer(generation.tokens, generation.blocks, index)
        return TokenSpan(generation.blocks, generation.computed, count)

    def _release(self, generation: Generation) -> None:
        self._pool.release(generation.blocks)
        generation.blocks, generation.computed = [], 0
