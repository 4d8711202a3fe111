"""The KL divergence between students and a teacher, by plain transformers and over the whole vocabulary."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from afm.core.tasks import Task
from afm.evaluation.intervals import percentile_interval, resampled_totals, totals_by_cluster
from afm_trainers.training.examples import Example
from afm_trainers.training.packing import PackedRow, micro_batches

ROW_TOKENS = 512

Scores = list[dict[str, list[float]]]
"""Of one reply. For each student, and each token: its `logprobs`, and the `reverse` or `forward` KL at its place."""
Totals = list[tuple[float, float]]
"""For each task, its nats and its tokens."""


def logprobs_in(model: Any, row: PackedRow) -> torch.Tensor:
    """Of the whole vocabulary, at each token of the replies. A prefix that they share is computed once.

    The mask has no sliding window, so the replies must be shorter than any that the model has.
    """
    places = torch.arange(len(row.tokens_T))
    sees = (places <= places[:, None]) & (places[:, None] < torch.from_numpy(row.reach_T))
    logits: torch.Tensor = model(
        torch.from_numpy(row.tokens_T)[None],
        position_ids=torch.from_numpy(row.positions_T)[None],
        attention_mask=torch.where(sees, 0, -torch.inf)[None, None],
        logits_to_keep=torch.from_numpy(row.sources_N),
        use_cache=False,
    ).logits[0]
    return logits.log_softmax(1)


@torch.inference_mode()
def score_replies(teacher: Any, students: Sequence[Any], replies: Sequence[Example], direction: str) -> list[Scores]:
    found: list[Scores] = [[] for _ in replies]
    for indices in micro_batches(replies, ROW_TOKENS):
        row = PackedRow([replies[index] for index in indices])
        lengths, teachers = [replies[index].trained_tokens for index in indices], logprobs_in(teacher, row)
        for student in students:
            own = logprobs_in(student, row)
            of, other = (own, teachers) if direction == "reverse" else (teachers, own)
            kl, drawn = (of - other).mul_(of.exp()).sum(1), own.gather(1, torch.from_numpy(row.targets_N)[:, None])
            for index, nats, logprobs in zip(indices, kl.split(lengths), drawn[:, 0].split(lengths), strict=True):
                found[index].append({direction: nats.tolist(), "logprobs": logprobs.tolist()})
    return found


def plain_totals(writers: Sequence[Sequence[Scores]], student: int, direction: str) -> Totals:
    by_task = ([nats for one in replies for nats in one[student][direction]] for replies in zip(*writers, strict=True))
    return [(sum(values), len(values)) for values in by_task]


def pooled_totals(writers: Sequence[Sequence[Scores]], student: int) -> Totals:
    """Reverse KL on the student's own replies, from the replies of all students, who have written equally many.

    A token counts by the student's share of their probabilities of the reply before it. That estimates the same as
    its own replies do (multiple importance sampling), and students that are alike then share much of their luck.
    """

    def weighed(reply: Scores) -> tuple[float, float]:
        logprobs = np.array([one["logprobs"] for one in reply])
        before = logprobs.cumsum(1) - logprobs
        weights = np.exp(before[student] - np.logaddexp.reduce(before))
        return float(weights @ np.array(reply[student]["reverse"])), float(weights.sum())

    by_task = ([weighed(reply) for reply in replies] for replies in zip(*writers, strict=True))
    return [(sum(nats for nats, _ in parts), sum(tokens for _, tokens in parts)) for parts in by_task]


def per_token(totals: Totals) -> float:
    return sum(nats for nats, _ in totals) / sum(tokens for _, tokens in totals)


def estimate(tasks: Sequence[Task], after: Totals, before: Totals | None = None) -> str:
    """Nats a token, or their change, paired by task."""
    rows = [(*one, *other) for one, other in zip(after, before or [(0, 1)] * len(after), strict=True)]
    totals = totals_by_cluster([task.cluster for task in tasks], rows)
    whole, drawn = totals.sum(axis=0), resampled_totals(totals).T
    low, high = percentile_interval(drawn[0] / drawn[1] - drawn[2] / drawn[3], len(totals))
    return f"{whole[0] / whole[1] - whole[2] / whole[3]:.3f} [{low:.3f}, {high:.3f}]"
