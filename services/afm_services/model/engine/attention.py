"""Attention over a paged KV cache, plugged into a Hugging Face model through its attention interface.

One step's new tokens, from all sequences, pass through the model as a single row with no padding.

Shapes: T new tokens, B bundles of sequences, Q new tokens of each, L cached tokens, H heads, D head size.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from afm_services.model.engine.layout import StepLayout

PAGED_ATTENTION = "afm_engine"
SCORES_AT_ONCE = 2**24


def attend(
    layout: StepLayout,
    layer: int,
    query_THD: Tensor,
    key_THD: Tensor,
    value_THD: Tensor,
    scaling: float | None,
    window: int | None,
    cap: float | None = None,
    sinks_H: Tensor | None = None,
) -> Tensor:
    keys, values = layout.cache.layer(layer, key_THD, value_THD)
    # All writes come before any read, so a sequence may share blocks that another fills in this same step.
    keys.flatten(0, 1).index_copy_(0, layout.slots_T, key_THD)
    values.flatten(0, 1).index_copy_(0, layout.slots_T, value_THD)

    output_THD = query_THD.new_empty(*query_THD.shape[:2], value_THD.shape[2])
    for group in layout.groups:
        query_BHQD = query_THD.index_select(0, group.row_index).unflatten(0, (group.size, -1)).transpose(1, 2)
        key_BHLD, value_BHLD = group.gather(keys), group.gather(values)
        if cap is None and sinks_H is None:
            # When decoding, the heads that share a key go in as that key's queries, and the cache is read once for all.
            folds = query_BHQD.shape[1] // key_THD.shape[1] if group.new_tokens_each == 1 else 1
            attended_BHQD = torch.nn.functional.scaled_dot_product_attention(
                query_BHQD.unflatten(1, (-1, folds)).flatten(2, 3),
                key_BHLD,
                value_BHLD,
                group.mask(window, folds, query_THD.dtype),
                scale=scaling,
                enable_gqa=group.new_tokens_each > 1,
            ).reshape(*query_BHQD.shape[:3], -1)
        else:
            query_BHQD = query_BHQD * (scaling or query_THD.shape[2] ** -0.5)
            mask_B1QL = group.mask(window, 1, query_THD.dtype)
            attended_BHQD = _attend_unfused(query_BHQD, key_BHLD, value_BHLD, mask_B1QL, cap, sinks_H)
        output_THD.index_copy_(0, group.row_index, attended_BHQD.transpose(1, 2).flatten(0, 1))
    return output_THD


def _attend_unfused(
    query_BHQD: Tensor,
    key_BHLD: Tensor,
    value_BHLD: Tensor,
    mask_B1QL: Tensor,
    cap: float | None,
    sinks_H: Tensor | None,
) -> Tensor:
    """torch's kernel can neither cap the scores, as Gemma 2 does, nor give a share to gpt-oss's sinks."""
    bundles, heads, _, head_size = query_BHQD.shape
    key_heads, cached = key_BHLD.shape[1:3]
    at_once = max(1, SCORES_AT_ONCE // (bundles * heads * cached))
    pieces = []
    for queries, mask in zip(query_BHQD.split(at_once, 2), mask_B1QL.split(at_once, 2), strict=True):
        scores = (queries.reshape(bundles, key_heads, -1, head_size) @ key_BHLD.mT).float()
        scores_BHQL = scores.view(bundles, heads, -1, cached)
        if cap is not None:
            scores_BHQL.div_(cap).tanh_().mul_(cap)
        totals_BHQ1 = scores_BHQL.add_(mask).logsumexp(3, keepdim=True)
        if sinks_H is not None:
            totals_BHQ1 = totals_BHQ1.logaddexp(sinks_H[:, None, None].float())
        shares = scores_BHQL.sub_(totals_BHQ1).exp_().view_as(scores).to(value_BHLD.dtype)
        pieces.append((shares @ value_BHLD).view(*queries.shape[:3], -1))
    return torch.cat(pieces, 2)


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
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query_THD, key_THD, value_THD = (states[0].transpose(0, 1) for states in (query_1HTD, key_1HTD, value_1HTD))
    output_THD = attend(
        step_layout, module.layer_idx, query_THD, key_THD, value_THD, scaling, sliding_window, softcap, s_aux
    )
    return output_THD[None], None


AttentionInterface.register(PAGED_ATTENTION, _paged_attention)
