"""Attention within a packed row: each token sees its own example's earlier tokens, shared or not, and no others.

The row is cut into tiles of neighbouring queries. Each attends, in one fused call, to just the keys that some of its
queries see. Shapes: T tokens in the row, Q queries and K keys of a tile, H heads, D head size.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

from afm.core.errors import InvalidInput
from afm_trainers.training.packing import PackedRow

PACKED_ATTENTION = "afm_packed"

# Short branches share a tile, and pay for one another's scores. On a GPU a call costs more than those do.
TILE_QUERIES = {"cpu": 128, "cuda": 1024}
# Where the kernel skips what is causally hidden by itself, a long branch needs neither cutting nor a mask.
CAUSAL_KERNELS = {"cuda"}


class _Tiles:
    def __init__(self, row: PackedRow, window: int | None, like: Tensor) -> None:
        causal_kernel = like.device.type in CAUSAL_KERNELS and window is None
        edges = [0, *_tile_ends(row, TILE_QUERIES.get(like.device.type, 128), window, cut_branches=not causal_kernel)]
        self.masks: list[Tensor] = []
        keys = []
        for start, end in pairwise(edges):
            keys_K = np.flatnonzero(row.reach_T[:end] > start)
            if window is not None:
                keys_K = keys_K[row.positions_T[keys_K] > row.positions_T[start:end].min() - window]
            keys.append(keys_K)
            if causal_kernel and row.reach_T[keys_K].min() >= end:
                self.masks.append(causal_lower_right(end - start, len(keys_K)))
                continue
            queries_Q1 = np.arange(start, end)[:, None]
            hidden_QK = (keys_K > queries_Q1) | (row.reach_T[keys_K] <= queries_Q1)
            if window is not None:
                hidden_QK |= row.positions_T[keys_K] <= row.positions_T[queries_Q1] - window
            hidden = torch.from_numpy(hidden_QK).to(like.device)
            self.masks.append(like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf))
        self.query_counts = [end - start for start, end in pairwise(edges)]
        self.key_counts = [len(keys_K) for keys_K in keys]
        self.key_index = torch.from_numpy(np.concatenate(keys)).to(like.device)


def _tile_ends(row: PackedRow, queries: int, window: int | None, *, cut_branches: bool) -> Iterator[int]:
    """Tiles grow with their context, which keeps the copies of their keys to a few for each token."""
    start = 0
    for branch_start, branch_end in pairwise([0, *row.branch_ends]):
        if start < branch_start and branch_end - start > queries:
            yield (start := branch_start)
        while cut_branches:
            size = max(queries, min(int(row.positions_T[start]), window or len(row.tokens_T)) // 4)
            if branch_end - start <= size * 3 // 2:
                break
            yield (start := start + size)
    yield len(row.tokens_T)


class RowLayout:
    """What the layers need to know of a row. They share its tiles."""

    def __init__(self, row: PackedRow, wanted: Tensor) -> None:
        self.wanted = wanted
        """The places whose output is used."""
        self._row = row
        self._longest = int(row.positions_T.max()) + 1
        self._tiles: dict[int | None, _Tiles] = {}

    def tiles(self, window: int | None, like: Tensor) -> _Tiles:
        window = window if window is not None and window < self._longest else None
        if window not in self._tiles:
            self._tiles[window] = _Tiles(self._row, window, like)
        return self._tiles[window]


def _packed_attention(
    module: Any,
    query_1HTD: Tensor,
    key_1HTD: Tensor,
    value_1HTD: Tensor,
    attention_mask: Tensor | None,
    *,
    row_layout: RowLayout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if options.get("softcap") is not None or options.get("s_aux") is not None:
        raise InvalidInput("The trainers do not run models with capped attention scores or attention sinks")
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query_1HTD, key_1HTD, value_1HTD))
    return attend(row_layout, query, key, value, scaling, sliding_window)[None], None


def attend(
    layout: RowLayout, query_THD: Tensor, key_THD: Tensor, value_THD: Tensor, scaling: float | None, window: int | None
) -> Tensor:
    tiles = layout.tiles(window, value_THD)
    queries = query_THD.to(value_THD.dtype).split(tiles.query_counts)
    keys, values = (
        states.to(value_THD.dtype).index_select(0, tiles.key_index).split(tiles.key_counts)
        for states in (key_THD, value_THD)
    )
    return torch.cat([_attend_tile(*tile, scaling) for tile in zip(queries, keys, values, tiles.masks, strict=True)])


def _attend_tile(
    query_QHD: Tensor, key_KHD: Tensor, value_KHD: Tensor, mask_QK: Tensor, scaling: float | None
) -> Tensor:
    if query_QHD.is_cuda and (type(mask_QK) is Tensor or query_QHD.dtype is torch.float32):
        # The fused kernel that takes masks and float32 wants a key for every head.
        copies = query_QHD.shape[1] // key_KHD.shape[1]
        key_KHD, value_KHD = key_KHD.repeat_interleave(copies, dim=1), value_KHD.repeat_interleave(copies, dim=1)
    query, key, value = (states[None].transpose(1, 2) for states in (query_QHD, key_KHD, value_KHD))
    attended_1HQD = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask_QK, scale=scaling, enable_gqa=query.shape[1] != key.shape[1]
    )
    return attended_1HQD.transpose(1, 2).squeeze(0)


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
