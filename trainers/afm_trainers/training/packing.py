"""Packs examples into micro-batches, and a micro-batch into one row that holds each shared prefix once.

Sorted by their tokens, examples walk their prefix tree depth first: each adds only what it does not share with the
one before. An example's last token predicts nothing, and is left out.

Shapes: T tokens in the row, N trained tokens.
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from operator import eq
from typing import NamedTuple

import numpy as np

from afm_trainers.training.examples import Example

_PASS_TOKENS = 64  # What one more pass over the weights costs, in tokens.


class _Branch(NamedTuple):
    example: int
    shared: int
    added: int


def _branches(examples: Sequence[Example]) -> Iterator[_Branch]:
    before: tuple[int, ...] = ()
    for inputs, index in sorted((example.token_ids[:-1], index) for index, example in enumerate(examples)):
        shared = sum(takewhile(bool, map(eq, before, inputs)))
        yield _Branch(index, shared, len(inputs) - shared)
        before = inputs


def packed_token_count(examples: Sequence[Example]) -> int:
    """How many tokens go through the model when these examples are one micro-batch."""
    return sum(branch.added for branch in _branches(examples))


def micro_batches(examples: Sequence[Example], max_tokens: int) -> list[list[int]]:
    """Indices into the examples. Each micro-batch costs at most `max_tokens`, or is a single example.

    A cut computes the prefix that spans it a second time, so the cuts go where they repeat least.
    """
    branches = list(_branches(examples))
    least_waste, cuts = [0], [0]
    for end in range(1, len(branches) + 1):
        choices, added = [], 0
        for start in reversed(range(end)):
            added += branches[start].added
            if added + branches[start].shared > max_tokens and start < end - 1:
                break
            choices.append((least_waste[start] + branches[start].shared + _PASS_TOKENS, start))
        waste, cut = min(choices)
        least_waste.append(waste)
        cuts.append(cut)
    batches, end = [], len(branches)
    while end:
        batches.append([branch.example for branch in branches[cuts[end] : end]])
        end = cuts[end]
    return batches[::-1]


class PackedRow:
    """The token at place `j` is in the context of the one at `i` just if `j <= i < reach_T[j]`."""

    def __init__(self, examples: Sequence[Example]) -> None:
        if any(example.trained[0] for example in examples if example.trained):
            raise ValueError("An example's first token has nothing to be predicted from")
        branches = list(_branches(examples))
        self.tokens_T, self.positions_T, self.reach_T = np.empty((3, sum(branch.added for branch in branches)), int)
        self.branch_ends: list[int] = []
        predictions, path, end = {}, np.empty(0, int), 0
        for index, shared, added in branches:
            token_ids, trained = np.array(examples[index].token_ids, int), np.array(examples[index].trained[1:], bool)
            start, end = end, end + added
            path = np.concatenate([path[:shared], np.arange(start, end)])
            self.tokens_T[start:end] = token_ids[shared:-1]
            self.positions_T[start:end] = np.arange(shared, shared + added)
            self.reach_T[path] = end
            self.branch_ends += [end] if added else []
            predictions[index] = path[trained], token_ids[1:][trained]
        self.sources_N, self.targets_N = np.concatenate([predictions[index] for index in sorted(predictions)], axis=1)
        """In the examples' order: the place that predicts each trained token, and that token."""
