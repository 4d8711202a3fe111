"""Attention over a paged KV cache, plugged into a Hugging Face model through its attention interface.

One step's new tokens, from all sequences, pass through the model as a single row with no padding.

Shapes: T new tokens, B bundles of sequences, Q new tokens of each, H heads, D head size.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from afm.core.errors import InvalidInput
from afm_services.model.engine.layout import StepLayout

PAGED_ATTENTION = "afm_engine"


def attend(
    layout: StepLayout,
    layer: int,
    query_THD: Tensor,
    key_THD: Tensor,
    value_THD: Tensor,
    scaling: float | None,
    window: int | None,
) -> Tensor:
    keys, values = layout.cache.layer(layer, key_THD, value_THD)
    # All writes come before any read, so a sequence may share blocks that another fills in this same step.
    keys.flatten(0, 1).index_copy_(0, layout.slots_T, key_THD)
    values.flatten(0, 1).index_copy_(0, layout.slots_T, value_THD)

    output_THD = query_THD.new_empty(*query_THD.shape[:2], value_THD.shape[2])
    for group in layout.groups:
        query_BHQD = query_THD.index_select(0, group.row_index).unflatten(0, (group.size, -1)).transpose(1, 2)
        # When decoding, the heads that share a key go in as that key's queries, and the cache is read once for all.
        folds = query_BHQD.shape[1] // key_THD.shape[1] if group.new_tokens_each == 1 else 1
        attended_BHQD = torch.nn.functional.scaled_dot_product_attention(
            query_BHQD.unflatten(1, (-1, folds)).flatten(2, 3),
            group.gather(keys),
            group.gather(values),
            group.mask(window, folds, query_THD.dtype),
            scale=scaling,
            enable_gqa=group.new_tokens_each > 1,
        ).reshape(*query_BHQD.shape[:3], -1)
        output_THD.index_copy_(0, group.row_index, attended_BHQD.transpose(1, 2).flatten(0, 1))
    return output_THD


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
    return attend(step_layout, module.layer_idx, query_THD, key_THD, value_THD, scaling, sliding_window)[None], None


AttentionInterface.register(PAGED_ATTENTION, _paged_attention)
