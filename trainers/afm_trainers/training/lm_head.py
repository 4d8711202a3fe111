"""From hidden states to log-probs, a chunk of places at a time, so that all the logits never exist at once.

Shapes: P places that predict a trained token, C of them in a chunk, N trained tokens, E hidden size, V vocabulary.
"""

from typing import Any

import torch
from torch import Tensor

CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**28}
_CACHED_LOGITS = 2**18  # What a CPU's cache holds through the several passes of a softmax.


def logprobs_and_entropy(
    hidden_PE: Tensor, head: Any, places_N: Tensor, targets_N: Tensor, temperature: float, cap: float | None = None
) -> tuple[Tensor, Tensor]:
    """The log-prob of each target at its place, and that place's entropy.

    A `cap` bounds the logits softly, as Gemma's does, before the temperature divides them.
    """
    device = hidden_PE.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
    bias_V = None if head.bias is None else head.bias / temperature
    with torch.autocast(device, enabled=False):
        scores: tuple[Tensor, Tensor] = _TokenScores.apply(  # type: ignore[no-untyped-call]
            (hidden_PE / temperature).to(dtype), head.weight, bias_V, places_N, targets_N, cap and cap / temperature
        )
    return scores


class _TokenScores(torch.autograd.Function):
    """The last chunk's probabilities are kept for the backward pass, and the others' are computed again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden_PE: Tensor,
        weight_VE: Tensor,
        bias_V: Tensor | None,
        places_N: Tensor,
        targets_N: Tensor,
        cap: float | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.cap = cap
        ctx.save_for_backward(hidden_PE, weight_VE, bias_V, places_N, targets_N)
        weight_VE = weight_VE.to(hidden_PE.dtype)
        logprobs_N = hidden_PE.new_empty(len(places_N), dtype=torch.float32)
        entropies_P = logprobs_N.new_empty(len(hidden_PE))
        for chunk, own, rows in _chunks(hidden_PE, weight_VE, places_N):
            ctx.kept_CV = None
            ctx.kept_CV = logits_CV = _logits(hidden_PE[chunk], weight_VE, bias_V, cap)
            chosen = logits_CV[rows, targets_N[own]]
            normalisers_C, entropies_P[chunk] = _softmax_in_place(logits_CV)
            logprobs_N[own] = chosen - normalisers_C[rows]
            del logits_CV
        entropies_N = entropies_P[places_N]
        ctx.mark_non_differentiable(entropies_N)
        return logprobs_N, entropies_N

    @staticmethod
    def backward(ctx: Any, by_logprob_N: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden_PE, weight_VE, bias_V, places_N, targets_N = ctx.saved_tensors
        by_hidden_PE, by_weight_VE = torch.empty_like(hidden_PE), None
        by_bias_V = torch.zeros_like(bias_V) if ctx.needs_input_grad[2] else None
        weight_dtype, weight_VE = weight_VE.dtype, weight_VE.to(hidden_PE.dtype)
        totals_P = by_logprob_N.new_zeros(len(hidden_PE)).index_add_(0, places_N, by_logprob_N)
        for chunk, own, rows in reversed(_chunks(hidden_PE, weight_VE, places_N)):
            by_logit_CV, ctx.kept_CV = ctx.kept_CV, None
            slopes_CV = None
            if by_logit_CV is None or ctx.cap:
                by_logit_CV = _logits(hidden_PE[chunk], weight_VE, bias_V, ctx.cap)
                slopes_CV = (by_logit_CV / ctx.cap).square_().neg_().add_(1) if ctx.cap else None
                _softmax_in_place(by_logit_CV)
            by_logit_CV.mul_(-totals_P[chunk, None])
            by_logit_CV.index_put_((rows, targets_N[own]), by_logprob_N[own], accumulate=True)
            if slopes_CV is not None:
                by_logit_CV.mul_(slopes_CV)
            if by_bias_V is not None:
                by_bias_V += by_logit_CV.sum(dim=0)
            by_logit_CV = by_logit_CV.to(hidden_PE.dtype)
            by_hidden_PE[chunk] = by_logit_CV @ weight_VE
            if ctx.needs_input_grad[1]:
                by_weight_VE = _add_product(by_weight_VE, by_logit_CV.T, hidden_PE[chunk])
        by_weight_VE = None if by_weight_VE is None else by_weight_VE.to(weight_dtype)
        return by_hidden_PE, by_weight_VE, by_bias_V, None, None, None


def _chunks(hidden_PE: Tensor, weight_VE: Tensor, places_N: Tensor) -> list[tuple[slice, Tensor, Tensor]]:
    """Each chunk's places, the trained tokens that they predict, and those tokens' rows in it. The last is full."""
    size = max(1, CHUNK_LOGITS.get(hidden_PE.device.type, 2**25) // len(weight_VE))
    chunks = []
    for end in reversed(range(len(hidden_PE), 0, -size) or [0]):
        start = max(0, end - size)
        own = ((start <= places_N) & (places_N < end)).nonzero()[:, 0]
        chunks.append((slice(start, end), own, places_N[own] - start))
    return chunks


def _logits(hidden_CE: Tensor, weight_VE: Tensor, bias_V: Tensor | None, cap: float | None) -> Tensor:
    logits_CV = (hidden_CE @ weight_VE.T).float()
    if bias_V is not None:
        logits_CV.add_(bias_V)
    return logits_CV.div_(cap).tanh_().mul_(cap) if cap else logits_CV


def _softmax_in_place(logits_CV: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each row's log-sum-exp and entropy."""
    normalisers, entropies = [], []
    at_once = _CACHED_LOGITS // logits_CV.shape[1] if logits_CV.is_cpu else len(logits_CV)
    for logits in logits_CV.split(max(at_once, 2)):
        logprobs = torch.log_softmax(logits, dim=1)
        normalisers.append(logits[:, 0] - logprobs[:, 0])
        entropies.append(-logprobs.mul_(torch.exp(logprobs, out=logits)).sum(dim=1))
    return torch.cat(normalisers), torch.cat(entropies)


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """The sum is kept in float32."""
    if total is None:
        return (left @ right).float()
    return total.addmm_(left, right) if left.dtype is torch.float32 else total.add_(left @ right)
