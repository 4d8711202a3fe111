"""Runs examples through a model as one row with no padding, in which none attends to another.

Shapes: T tokens in the row, N trained tokens, B examples of one length L, H heads, D head size, V vocabulary.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from afm.errors import InvalidInput
from afm_trainers.training.examples import Example

PACKED_ATTENTION = "afm_packed"


def micro_batches(examples: Sequence[Example], max_tokens: int) -> Iterator[list[int]]:
    """Indices into the examples, by length, so that equal lengths lie side by side and attend in one call."""
    batch: list[int] = []
    tokens = 0
    for index in sorted(range(len(examples)), key=lambda index: len(examples[index].token_ids)):
        length = len(examples[index].token_ids)
        if batch and tokens + length > max_tokens:
            yield batch
            batch, tokens = [], 0
        batch.append(index)
        tokens += length
    if batch:
        yield batch


def trained_logprobs(model: Any, examples: Sequence[Example], temperature: float = 1.0) -> Tensor:
    """[N]: the log-prob of each trained token, in order. No logits are computed for the other positions."""
    if any(example.trained[0] for example in examples):
        raise ValueError("An example's first token has nothing to be predicted from")
    lengths = [len(example.token_ids) for example in examples]
    tokens_T = torch.tensor(list(chain.from_iterable(example.token_ids for example in examples)), device=model.device)
    trained_T = torch.tensor(list(chain.from_iterable(example.trained for example in examples)), device=model.device)
    targets_N = trained_T.nonzero()[:, 0]
    logits_NV = (
        model(
            input_ids=tokens_T[None],
            position_ids=torch.cat([torch.arange(length, device=model.device) for length in lengths])[None],
            logits_to_keep=targets_N - 1,
            use_cache=False,
            packed_runs=[(len(list(run)), length) for length, run in groupby(lengths)],
        )
        .logits[0]
        .float()
    )
    if temperature != 1:
        logits_NV = logits_NV / temperature
    return -torch.nn.functional.cross_entropy(logits_NV, tokens_T[targets_N], reduction="none")


def _packed_attention(
    module: Any,
    query_1HTD: Tensor,
    key_1HTD: Tensor,
    value_1HTD: Tensor,
    attention_mask: Tensor | None,
    *,
    packed_runs: Sequence[tuple[int, int]],
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Each example is its own batch entry, so the cost is the sum of the squared lengths and no mask is needed."""
    if options.get("softcap") is not None or options.get("s_aux") is not None:
        raise InvalidInput("The trainers do not run models with capped attention scores or attention sinks")
    sizes = [count * length for count, length in packed_runs]
    pieces = (states.squeeze(0).transpose(0, 1).split(sizes) for states in (query_1HTD, key_1HTD, value_1HTD))
    outputs = []
    for (count, length), *states in zip(packed_runs, *pieces, strict=True):
        query_BHLD, key_BHLD, value_BHLD = (state.unflatten(0, (count, length)).transpose(1, 2) for state in states)
        window_LL = None
        if sliding_window is not None and length > sliding_window:
            window_LL = query_BHLD.new_ones(length, length, dtype=torch.bool).tril().triu(1 - sliding_window)
        attended_BHLD = torch.nn.functional.scaled_dot_product_attention(
            query_BHLD, key_BHLD, value_BHLD, window_LL, is_causal=window_LL is None, scale=scaling, enable_gqa=True
        )
        outputs.append(attended_BHLD.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)[None], None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
