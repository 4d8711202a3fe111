"""Continuous batching: each step advances whatever is running, and admits what there is room for.

Older requests come first. When the cache runs out, the newest gives up its blocks and later computes them
again, so every request that fits the cache alone does finish.

Requests that arrive together with the same tokens are duplicates. One is computed, and the others draw from its
logits for as long as they draw what it does.

A decoding request may bring a draft of its next tokens. Drafts take only room that no request wants in this step.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence

import torch

from afm_services.model.engine.block_pool import BLOCK_TOKENS, BlockPool
from afm_services.model.engine.drafts import Drafts
from afm_services.model.engine.generation import Generation
from afm_services.model.engine.layout import KvCache, StepLayout, TokenSpan
from afm_services.model.engine.networks import Network
from afm_services.model.engine.sampler import sample_through_drafts, score_prompts

STEP_TOKENS = 2048
STEP_SCORED_TOKENS = 512  # Each takes a row of logits as wide as the vocabulary.


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class BatchScheduler:
    def __init__(
        self, network: Network, device: torch.device, cache_blocks: int, batch_size: int, *, drafts: bool
    ) -> None:
        self._network = network
        self._device = device
        self._batch_size = batch_size
        self._pool = BlockPool(cache_blocks)
        self._cache = KvCache(cache_blocks)
        self._drafts = Drafts(device) if drafts else None
        self._waiting: deque[Generation] = deque()
        self._running: list[Generation] = []
        self.computed_tokens = 0

    def add(self, generations: Sequence[Generation]) -> None:
        if self._drafts:
            for generation in generations:
                generation.drafter = self._drafts.drafter_for(generation.request)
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
        if self._drafts:
            self._drafts.forget()
        if wipe:
            self._cache.clear()

    @torch.inference_mode()
    def step(self) -> list[Generation]:
        """Runs the model once, and returns the requests that finished."""
        counts = self._schedule()
        drafts = self._draft(counts)
        tokens: list[int] = []
        rows: list[int] = []
        spans: list[TokenSpan] = []
        ready: dict[Generation, tuple[int, Sequence[int]]] = {}
        scored: dict[Generation, Sequence[int]] = {}
        scored_rows: list[int] = []
        for generation, count in counts.items():
            start, draft = generation.computed, drafts.get(generation, [])
            generation.computed += count
            if places := generation.scored_by(generation.computed):
                scored[generation] = places
                scored_rows += [len(tokens) + place - 1 - start for place in places]
            tokens += generation.tokens[start : generation.computed] + draft
            blocks = generation.blocks[: blocks_for(generation.computed + len(draft))]
            spans.append(TokenSpan(blocks, start, count + len(draft)))
            if generation.computed == len(generation.tokens):
                ready |= dict.fromkeys([generation, *generation.duplicates], (len(rows), draft))
                rows += range(len(tokens) - 1 - len(draft), len(tokens))
        self.computed_tokens += len(tokens)
        tokens_T, rows_R = (
            torch.tensor(values, dtype=torch.long, device=self._device) for values in (tokens, rows + scored_rows)
        )
        logits_RV = self._network.logits(tokens_T, StepLayout(spans, self._cache, self._device), rows_R)
        if scored:
            score_prompts(logits_RV[len(rows) :], scored)

        leaders = [generation for generation in counts if generation in ready]
        for leader in leaders:
            if leader.duplicates or not leader.logprobs:
                self._pool.offer_ending(leader.tokens, leader.blocks, leader.computed - 1)
        sample_through_drafts(logits_RV, ready)
        for leader in leaders:
            self._split_diverged(leader)
            self._offer(leader, len(leader.tokens) - 1)
            leader.computed = len(leader.tokens) - 1
        finished = [generation for generation in ready if generation.finish_reason]
        if finished:
            self._retire(set(finished))
        return finished

    def _draft(self, counts: Mapping[Generation, int]) -> dict[Generation, list[int]]:
        if not self._drafts:
            return {}
        decoding = [generation for generation in counts if generation.computed == len(generation.tokens) - 1]
        proposed = self._drafts.propose([each.drafter for each in decoding], STEP_TOKENS - sum(counts.values()))
        drafts = {}
        for generation, draft in zip(decoding, proposed, strict=True):
            room = (len(generation.blocks) + self._pool.free_blocks) * BLOCK_TOKENS - len(generation.tokens)
            drafts[generation] = draft[:room]
            self._grow(generation, len(generation.tokens) + len(drafts[generation]))
        return drafts

    def _deduplicated(self, generations: Iterable[Generation]) -> list[Generation]:
        """One for each set of duplicates, which carries the others."""
        alike: dict[object, list[Generation]] = defaultdict(list)
        for generation in generations:
            alike[generation if generation.is_scoring else tuple(generation.tokens)].append(generation)
        leaders = []
        for duplicates in alike.values():
            for first in range(0, len(duplicates), self._batch_size):
                duplicates[first].duplicates = duplicates[first + 1 : first + self._batch_size]
                leaders.append(duplicates[first])
        return leaders

    def _split_diverged(self, leader: Generation) -> None:
        """Duplicates that drew another token go on by themselves, from the blocks that they can share."""
        going = [duplicate for duplicate in leader.duplicates if not duplicate.finish_reason]
        drawn = leader.tokens[leader.computed :]
        diverged: list[Generation] = []
        leader.duplicates = []
        for duplicate in going:
            (leader.duplicates if duplicate.tokens[leader.computed :] == drawn else diverged).append(duplicate)
        self._waiting.extendleft(self._deduplicated(diverged))

    def _retire(self, generations: set[Generation]) -> None:
        self._waiting = deque(generation for generation in self._waiting if generation not in generations)
        self._running = [generation for generation in self._running if generation not in generations]
        for generation in generations:
            self._release(generation)
            self._waiting.extendleft(self._deduplicated(generation.duplicates))

    def _schedule(self) -> dict[Generation, int]:
        """How many of its tokens each request computes in this step."""
        scheduled: dict[Generation, int] = {}
        budget, free_scores, free_slots = STEP_TOKENS, STEP_SCORED_TOKENS, self._batch_size
        while budget and free_scores and (len(scheduled) < len(self._running) or self._admit(free_slots)):
            generation = self._running[len(scheduled)]
            count = min(len(generation.tokens) - generation.computed, budget)
            places = generation.scored_by(generation.computed + count)
            if len(places) > free_scores:
                count, places = places[free_scores - 1] - generation.computed, places[:free_scores]
            if blocks_for(generation.computed + count) - len(generation.blocks) > self._pool.free_blocks:
                self._release(self._running[-1])
                self._waiting.appendleft(self._running.pop())
            else:
                self._grow(generation, generation.computed + count)
                self._offer(generation, generation.computed + count)
                scheduled[generation] = count
                budget -= count
                free_scores -= len(places)
                free_slots -= 1 + len(generation.duplicates)
        return scheduled

    def _admit(self, free_slots: int) -> bool:
        if not self._waiting or len(self._waiting[0].duplicates) >= free_slots:
            return False
        generation = self._waiting[0]
        generation.blocks = self._pool.take_shared_prefix(generation.shareable)
        generation.computed = len(generation.blocks) * BLOCK_TOKENS
        # A spare block for each running request keeps the newcomer from being pushed out at once.
        if blocks_for(len(generation.tokens)) - len(generation.blocks) + len(self._running) > self._pool.free_blocks:
            self._release(generation)
            return False
        if ending := self._pool.find_ending(generation.shareable, generation.blocks):
            generation.computed += ending[1]
            self._grow(generation, generation.computed)
            self._cache.copy(ending[0], generation.blocks[-1])
        self._running.append(self._waiting.popleft())
        return True

    def _grow(self, generation: Generation, end: int) -> None:
        while len(generation.blocks) * BLOCK_TOKENS < end:
            generation.blocks.append(self._pool.take_empty())

    def _offer(self, generation: Generation, end: int) -> None:
        """Offers the blocks that fill up between what is computed and `end`."""
        for index in range(generation.computed // BLOCK_TOKENS, end // BLOCK_TOKENS):
            self._pool.offer(generation.tokens, generation.blocks, index)

    def _release(self, generation: Generation) -> None:
        self._pool.offer_ending(generation.tokens, generation.blocks, generation.computed)
        self._pool.release(generation.blocks)
        generation.blocks, generation.computed = [], 0
