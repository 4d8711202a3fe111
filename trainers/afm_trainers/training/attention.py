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
from torch.utils.checkpoint import checkpoint as recomputed
from transformers import AttentionInterface

from afm_trainers.training.packing import PackedRow

PACKED_ATTENTION = "afm_packed"

# Short branches share a tile, and pay for one another's scores. On a GPU a call costs more than those do.
TILE_QUERIES = {"cpu": 128, "cuda": 1024}
# Where the kernel skips what is causally hidden by itself, a long branch needs neither cutting nor a mask.
CAUSAL_KERNELS = {"cuda"}
SCORES_AT_ONCE = 2**24


class _Tiles:
    def __init__(self, row: PackedRow, window: int | None, like: Tensor, fused: bool) -> None:
        causal_kernel = fused and like.device.type in CAUSAL_KERNELS and window is None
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
        self._tiles: dict[tuple[int | None, bool], _Tiles] = {}

    def tiles(self, window: int | None, like: Tensor, *, fused: bool = True) -> _Tiles:
        window = window if window is not None and window < self._longest else None
        if (window, fused) not in self._tiles:
            self._tiles[window, fused] = _Tiles(self._row, window, like, fused)
        return self._tiles[window, fused]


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
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query_1HTD, key_1HTD, value_1HTD))
    return attend(row_layout, query, key, value, scaling, sliding_window, softcap, s_aux)[None], None


def attend(
    layout: RowLayout,
    query_THD: Tensor,
    key_THD: Tensor,
    value_THD: Tensor,
    scaling: float | None,
    window: int | None,
    cap: float | None = None,
    sinks_H: Tensor | None = None,
) -> Tensor:
    fused = cap is None and sinks_H is None
    tiles = layout.tiles(window, value_THD, fused=fused)
    queries = query_THD.to(value_THD.dtype).split(tiles.query_counts)
    keys, values = (
        states.to(value_THD.dtype).index_select(0, tiles.key_index).split(tiles.key_counts)
        for states in (key_THD, value_THD)
    )
    each_tile = zip(queries, keys, values, tiles.masks, strict=True)
    if fused:
        return torch.cat([_attend_tile(*tile, scaling) for tile in each_tile])
    # The scores are computed again in the backward pass: kept, they would grow with the square of the length.
    pieces = []
    for query_QHD, key_KHD, value_KHD, mask_QK in each_tile:
        at_once = max(1, SCORES_AT_ONCE // (query_QHD.shape[1] * len(key_KHD)))
        scaled_QHD = query_QHD * (scaling or query_QHD.shape[2] ** -0.5)
        pieces += [
            recomputed(_attend_unfused, query, key_KHD, value_KHD, mask, cap, sinks_H, use_reentrant=False)
            for query, mask in zip(scaled_QHD.split(at_once), mask_QK.split(at_once), strict=True)
        ]
    return torch.cat(pieces)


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


def _attend_unfused(
    query_QHD: Tensor, key_KHD: Tensor, value_KHD: Tensor, mask_QK: Tensor, cap: float | None, sinks_H: Tensor | None
) -> Tensor:
    """torch's kernel can neither cap the scores, as Gemma 2 does, nor give a share to gpt-oss's sinks."""
    key_heads = key_KHD.shape[1]
    scores_HQK = torch.einsum("qhgd,khd->hgqk", query_QHD.unflatten(1, (key_heads, -1)), key_KHD).flatten(0, 1).float()
    if cap is not None:
        scores_HQK = torch.tanh(scores_HQK / cap) * cap
    scores_HQK = scores_HQK + mask_QK
    totals_HQ1 = scores_HQK.logsumexp(2, keepdim=True)
    if sinks_H is not None:
        totals_HQ1 = totals_HQ1.logaddexp(sinks_H[:, None, None].float())
    shares_HQK = (scores_HQK - totals_HQ1).exp().to(value_KHD.dtype)
    return torch.einsum("hgqk,khd->qhgd", shares_HQK.unflatten(0, (key_heads, -1)), value_KHD).flatten(1, 2)


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
