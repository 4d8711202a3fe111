"""Collectives among the training ranks, and each rank's micro-batches. With one process, nothing is sent."""

from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch.distributed as dist

from afm_trainers.training.examples import Example
from afm_trainers.training.packing import micro_batches, packed_token_count

ValueT = TypeVar("ValueT")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def broadcast(value: ValueT) -> ValueT:
    """Rank 0's value."""
    values = [value]
    if world_size() > 1:
        dist.broadcast_object_list(values, 0, _messages())
    return values[0]


def all_gather(value: ValueT) -> list[ValueT]:
    """Every rank's value, in their order."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value, _messages())
    return values


@cache
def _messages() -> Any:
    """A group apart from the gradients', whose watchdog would end ranks that wait while rank 0 samples."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=7))


def micro_batches_by_rank(examples: Sequence[Example], max_tokens: int, ranks: int) -> list[list[list[int]]]:
    """Each rank's micro-batches. Ranks wait for one another in each, so all get as many, of like cost or empty."""
    batches = micro_batches(examples, max_tokens)
    if ranks == 1:
        return [batches]
    places = len(batches) + -len(batches) % ranks
    # The smallest budget that needs no further round, to within 2%, spreads the tokens most evenly.
    too_small, enough = 0, max_tokens
    while enough - too_small > 1 + enough // 50:
        budget = (too_small + enough) // 2
        if len(smaller := micro_batches(examples, budget)) <= places:
            batches, enough = smaller, budget
        else:
            too_small = budget
    costed = sorted(
        ((packed_token_count([examples[index] for index in batch]), batch) for batch in batches), reverse=True
    )
    costed += [(0, [])] * (places - len(costed))
    by_rank: list[list[list[int]]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for first in range(0, places, ranks):
        lightest_first = sorted(range(ranks), key=loads.__getitem__)
        for target, (tokens, batch) in zip(lightest_first, costed[first : first + ranks], strict=True):
            by_rank[target].append(batch)
            loads[target] += tokens
    return by_rank
