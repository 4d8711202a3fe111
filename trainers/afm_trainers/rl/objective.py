"""The clipped policy objective of GRPO, DAPO, APO and on-policy distillation. Shapes: N trained tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from afm.recipe.rl import ObjectiveSpec
from afm_trainers.rl.loss_rows import LossRow
from afm_trainers.training.logprobs import TokenLogProbs

_MAX_LOG_RATIO = 20.0  # An overflow would give NaN even where the token is clipped.


def ratio(logprobs_N: Tensor, other_N: Tensor) -> Tensor:
    return torch.exp((logprobs_N - other_N).clamp(max=_MAX_LOG_RATIO))


def clipped_ratios(ratio_N: Tensor, spec: ObjectiveSpec) -> tuple[Tensor, Tensor]:
    """What `min(ratio × A, clip(ratio) × A)` and the dual clip multiply A by, for a positive A and a negative one."""
    return ratio_N.clamp(max=1 + spec.clip_high), ratio_N.clamp(min=1 - spec.clip_low, max=spec.dual_clip)


def kl_estimate(logprobs_N: Tensor, reference_N: Tensor) -> Tensor:
    """The low-variance estimate of KL, which is never negative."""
    log_ratio_N = (reference_N - logprobs_N).clamp(max=_MAX_LOG_RATIO)
    return log_ratio_N.exp() - log_ratio_N - 1


@dataclass(frozen=True)
class PolicyObjective:
    rows: Sequence[LossRow]
    spec: ObjectiveSpec
    teacher_weight: float = 0.0

    def __call__(self, indices: Sequence[int], scores: TokenLogProbs) -> tuple[Tensor, dict[str, Tensor | float]]:
        """These rows' part of the loss, and sums over their tokens."""
        rows, logprobs_N = [self.rows[index] for index in indices], scores.logprobs_N

        def joined(parts: Sequence[Sequence[float] | None]) -> Tensor:
            return logprobs_N.new_tensor([value for part in parts for value in part or ()])

        lengths = torch.tensor([len(row.sampler_logprobs) for row in rows], device=logprobs_N.device)
        by_row_N4 = logprobs_N.new_tensor(
            [(row.share, row.positive_weight, row.negative_weight, row.teacher_baseline) for row in rows]
        ).repeat_interleave(lengths, dim=0)
        share_N, positive_N, negative_N, baseline_N = by_row_N4.unbind(1)
        sampler_N = joined([row.sampler_logprobs for row in rows])
        old_N = joined([row.old_logprobs for row in rows]) if rows[0].old_logprobs else logprobs_N.detach()
        if self.teacher_weight:
            # As an advantage, this has the gradient of the reverse KL at the token's place, in expectation.
            advantage_N = self.teacher_weight * (joined([row.teacher_logprobs for row in rows]) - old_N - baseline_N)
            positive_N = positive_N + share_N * advantage_N.clamp(min=0)
            negative_N = negative_N + share_N * advantage_N.clamp(max=0)

        importance_N = ratio(old_N, sampler_N).clamp(max=self.spec.max_importance_weight)
        ratio_N = ratio(logprobs_N, old_N)
        positive_ratio_N, negative_ratio_N = clipped_ratios(ratio_N, self.spec)
        total = -(importance_N * (positive_N * positive_ratio_N + negative_N * negative_ratio_N)).sum()
        clipped_N = ((positive_N > 0) & (positive_ratio_N != ratio_N)) | (
            (negative_N < 0) & (negative_ratio_N != ratio_N)
        )
        sums: dict[str, Tensor | float] = {
            "tokens": len(logprobs_N),
            "clipped_share": clipped_N.sum(),
            "sampler_gap": (old_N - sampler_N).abs().sum(),
        }
        if self.spec.kl_weight:
            kl_N = kl_estimate(logprobs_N, joined([row.reference_logprobs for row in rows]))
            total = total + self.spec.kl_weight * (share_N * kl_N).sum()
            sums["kl"] = kl_N.detach().sum()
        return total, sums
