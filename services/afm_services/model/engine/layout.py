"""Where a step's tokens sit in the model's one row and in the KV cache, and which of them attend together.

Shapes: T new tokens, B bundles, M sequences of each, Q new tokens of a bundle, W blocks, L cached tokens, H heads,
D head size.
"""

import math
import mmap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from afm_services.model.engine.block_pool import BLOCK_TOKENS

BUNDLE_SEQUENCES = 3  # Each pays for the scores of the others' own tokens, which larger bundles do not earn back.

_SHORT_CONTEXT_BLOCKS = 8
_UNSEEN = 2**40  # The place of a block that a sequence does not hold: later than any token.


@dataclass(frozen=True, slots=True)
class TokenSpan:
    """The tokens of one sequence that a step computes: `count` of them, from position `start`."""

    blocks: Sequence[int]
    start: int
    count: int


class KvCache:
    def __init__(self, blocks: int) -> None:
        self._blocks = blocks
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def layer(self, index: int, key_THD: Tensor, value_THD: Tensor) -> tuple[Tensor, Tensor]:
        """Zeroed, since masked places are still multiplied in, and a stray NaN there would spread."""
        if index not in self._layers:
            keys, values = (_zeros((self._blocks, BLOCK_TOKENS, *new.shape[1:]), new) for new in (key_THD, value_THD))
            self._layers[index] = keys, values
        return self._layers[index]

    def clear(self) -> None:
        self._layers.clear()


def _zeros(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """On a CPU, fresh pages from the system, which take no memory until they are used."""
    if not like.is_cpu:
        return like.new_zeros(shape)
    pages = mmap.mmap(-1, math.prod(shape) * like.itemsize, mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=like.dtype).view(shape)


class _AttentionGroup:
    """Bundles with equally many new tokens and contexts of a like length, which attend in one call."""

    def __init__(self, bundles: Sequence[Sequence[tuple[int, TokenSpan]]], device: torch.device) -> None:
        self.size, self.new_tokens_each = len(bundles), bundles[0][0][1].count
        held = [list(dict.fromkeys(block for _, span in bundle for block in span.blocks)) for bundle in bundles]
        width = max(map(len, held))
        # Padding repeats a bundle's own block, so nothing of another bundle enters its arithmetic.
        table_BW = np.array([[*blocks, *[blocks[0]] * (width - len(blocks))] for blocks in held])
        places_BMW = np.full((self.size, len(bundles[0]), width), _UNSEEN)
        for places_MW, blocks, bundle in zip(places_BMW, held, bundles, strict=True):
            for places_W, (_, span) in zip(places_MW, bundle, strict=True):
                places = dict(zip(span.blocks, range(len(span.blocks)), strict=True))
                places_W[: len(blocks)] = [places.get(block, _UNSEEN) for block in blocks]
        offsets = np.arange(self.new_tokens_each)
        rows = np.array([first_row for bundle in bundles for first_row, _ in bundle])[:, None] + offsets
        positions = np.array([[span.start for _, span in bundle] for bundle in bundles])[:, :, None] + offsets
        cached_positions = (places_BMW[..., None] * BLOCK_TOKENS + np.arange(BLOCK_TOKENS)).reshape(
            self.size, 1, -1, width * BLOCK_TOKENS
        )

        self.row_index = torch.from_numpy(rows.ravel()).to(device)
        self._block_index = torch.from_numpy(table_BW.ravel()).to(device)
        self._positions_B1Q1 = torch.from_numpy(positions).to(device).view(self.size, 1, -1, 1)
        self._cached_positions_B1ML = torch.from_numpy(cached_positions).to(device)
        self._masks: dict[tuple[int | None, int, torch.dtype], Tensor] = {}

    def mask(self, window: int | None, copies: int, dtype: torch.dtype) -> Tensor:
        """[B, 1, copies * Q, L], to be added to the scores. Layers share it."""
        if (window, copies, dtype) not in self._masks:
            hidden = self._cached_positions_B1ML > self._positions_B1Q1
            if window is not None:
                hidden |= self._cached_positions_B1ML <= self._positions_B1Q1 - window
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._masks[window, copies, dtype] = mask.repeat(1, 1, copies, 1) if copies > 1 else mask
        return self._masks[window, copies, dtype]

    def gather(self, cached: Tensor) -> Tensor:
        """[B, H, L, D] from a layer's blocks."""
        return cached.index_select(0, self._block_index).view(self.size, -1, *cached.shape[2:]).transpose(1, 2)


class StepLayout:
    def __init__(self, spans: Sequence[TokenSpan], cache: KvCache, device: torch.device) -> None:
        self.cache = cache
        first_rows = accumulate((span.count for span in spans), initial=0)
        alike: dict[tuple[int, int, int], list[list[tuple[int, TokenSpan]]]] = defaultdict(list)
        for bundle in _bundles(list(zip(first_rows, spans, strict=False))):
            span = bundle[0][1]
            alike[span.count, len(bundle), max(len(span.blocks), _SHORT_CONTEXT_BLOCKS).bit_length()].append(bundle)
        self.groups = [_AttentionGroup(bundles, device) for bundles in alike.values()]
        places = [(span.blocks, at) for span in spans for at in range(span.start, span.start + span.count)]
        slots = [blocks[at // BLOCK_TOKENS] * BLOCK_TOKENS + at % BLOCK_TOKENS for blocks, at in places]
        self.positions_T = torch.tensor([at for _, at in places], device=device)
        self.slots_T = torch.tensor(slots, device=device)


def _bundles(placed: Sequence[tuple[int, TokenSpan]]) -> Iterator[list[tuple[int, TokenSpan]]]:
    """Decoding sequences that share over a quarter of their blocks go together, to read those once."""
    by_start: dict[int, list[tuple[int, TokenSpan]]] = defaultdict(list)
    for first_row, span in placed:
        if span.count > 1 or len(span.blocks) < _SHORT_CONTEXT_BLOCKS:
            yield [(first_row, span)]
            continue
        last_shared = span.blocks[2 ** (len(span.blocks).bit_length() - 2) - 1]
        by_start[last_shared].append((first_row, span))
        if len(by_start[last_shared]) == BUNDLE_SEQUENCES:
            yield by_start.pop(last_shared)
    yield from ([member] for unfilled in by_start.values() for member in unfilled)
