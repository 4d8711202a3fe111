"""Attention over a paged KV cache, plugged into a Hugging Face model through its attention interface.

One step's new tokens, from all sequences, pass through the model as a single row with no padding.

Shapes: T new tokens, B sequences, Q new tokens of each, L cached tokens, H heads, D head size.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from afm.errors import InvalidInput
from afm_services.model.blocks import BLOCK_TOKENS

PAGED_ATTENTION = "afm_engine"

_SHORT_CONTEXT_BLOCKS = 8


@dataclass(frozen=True, slots=True)
class Span:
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
            keys, values = (new.new_zeros(self._blocks, BLOCK_TOKENS, *new.shape[1:]) for new in (key_THD, value_THD))
            self._layers[index] = keys, values
        return self._layers[index]

    def clear(self) -> None:
        self._layers.clear()


class _Group:
    """Sequences with equally many new tokens and contexts of a like length, which attend in one call."""

    def __init__(self, spans: Sequence[Span], first_rows: Sequence[int], device: torch.device) -> None:
        self.size, self.count = len(spans), spans[0].count
        width = max(len(span.blocks) for span in spans)
        # Padding repeats a sequence's own block, so nothing of another request enters its arithmetic.
        table = np.array([[*span.blocks, *[span.blocks[0]] * (width - len(span.blocks))] for span in spans])
        positions_BQ = np.array([span.start for span in spans])[:, None] + np.arange(self.count)
        self.rows = (np.array(first_rows)[:, None] + np.arange(self.count)).ravel()
        self.positions = positions_BQ.ravel()
        self.slots = np.take_along_axis(table, positions_BQ // BLOCK_TOKENS, 1).ravel() * BLOCK_TOKENS
        self.slots += self.positions % BLOCK_TOKENS

        self.row_index = torch.from_numpy(self.rows).to(device)
        self.block_index = torch.from_numpy(table.ravel()).to(device)
        self._positions_B1Q1 = torch.from_numpy(positions_BQ).to(device)[:, None, :, None]
        self._cached_positions_L = torch.arange(width * BLOCK_TOKENS, device=device)
        self._masks: dict[int | None, Tensor] = {}

    def mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            visible = self._cached_positions_L <= self._positions_B1Q1
            if window is not None:
                visible &= self._cached_positions_L > self._positions_B1Q1 - window
            self._masks[window] = visible
        return self._masks[window]

    def gather(self, cached: Tensor) -> Tensor:
        """[B, H, L, D] from a layer's blocks."""
        return cached.index_select(0, self.block_index).view(self.size, -1, *cached.shape[2:]).transpose(1, 2)


class StepLayout:
    """Where each of a step's tokens sits, in the row and in the cache."""

    def __init__(self, spans: Sequence[Span], cache: KvCache, device: torch.device) -> None:
        self.cache = cache
        self.first_rows = list(accumulate((span.count for span in spans), initial=0))
        members: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index, span in enumerate(spans):
            members[span.count, max(len(span.blocks), _SHORT_CONTEXT_BLOCKS).bit_length()].append(index)
        self.groups = [
            _Group([spans[index] for index in indices], [self.first_rows[index] for index in indices], device)
            for indices in members.values()
        ]
        positions, slots = np.empty((2, self.first_rows[-1]), dtype=np.int64)
        for group in self.groups:
            positions[group.rows], slots[group.rows] = group.positions, group.slots
        self.positions_T = torch.from_numpy(positions).to(device)
        self.slots_T = torch.from_numpy(slots).to(device)


def _paged_attention(
    module: Any,
    query_1HTD: Tensor,
    key_1HTD: Tensor,
    value_1HTD: Tensor,
    attention_mask: Tensor | None,
    *,
    step_layout: StepLayout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if options.get("softcap") is not None or options.get("s_aux") is not None:
        raise InvalidInput("The embedded engine does not run models with capped attention scores or attention sinks")
    query_THD, key_THD, value_THD = (states[0].transpose(0, 1) for states in (query_1HTD, key_1HTD, value_1HTD))
    keys, values = step_layout.cache.layer(module.layer_idx, key_THD, value_THD)
    # All writes come before any read, so a sequence may share blocks that another fills in this same step.
    keys.flatten(0, 1).index_copy_(0, step_layout.slots_T, key_THD)
    values.flatten(0, 1).index_copy_(0, step_layout.slots_T, value_THD)

    output_THD = query_THD.new_empty(*query_THD.shape[:2], value_THD.shape[2])
    for group in step_layout.groups:
        query_BQHD = query_THD.index_select(0, group.row_index).unflatten(0, (group.size, group.count))
        attended_BHQD = _attend(
            query_BQHD.transpose(1, 2), group.gather(keys), group.gather(values), group.mask(sliding_window), scaling
        )
        output_THD.index_copy_(0, group.row_index, attended_BHQD.transpose(1, 2).flatten(0, 1))
    return output_THD[None], None


def _attend(query_BHQD: Tensor, key_BHLD: Tensor, value_BHLD: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    attention = torch.nn.functional.scaled_dot_product_attention
    if query_BHQD.shape[2] > 1:
        return attention(query_BHQD, key_BHLD, value_BHLD, mask, scale=scale, enable_gqa=True)
    # With one new token, the heads that share a key go in as that key's queries, and the cache is read once for all.
    folded = query_BHQD.squeeze(2).unflatten(1, (key_BHLD.shape[1], -1))
    return attention(folded, key_BHLD, value_BHLD, mask, scale=scale).flatten(1, 2).unsqueeze(2)


AttentionInterface.register(PAGED_ATTENTION, _paged_attention)
