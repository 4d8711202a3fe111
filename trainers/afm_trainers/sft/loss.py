"""The mean loss of the teacher's tokens."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from afm_trainers.training.examples import Example
from afm_trainers.training.learner import Objective
from afm_trainers.training.logprobs import TokenLogProbs


def token_mean_loss(batch: Sequence[Example]) -> Objective:
    """Divided by the whole batch's tokens, so that its split among micro-batches and ranks does not matter."""
    return partial(_part_of_mean, sum(example.trained_tokens for example in batch))


def _part_of_mean(tokens: int, indices: Sequence[int], scores: TokenLogProbs) -> tuple[Tensor, dict[str, Tensor]]:
    return -scores.logprobs_N.sum() / tokens, {}
