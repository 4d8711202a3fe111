"""Draws one token for each sequence. Shapes: B sequences, V vocabulary."""

from collections.abc import Sequence

import torch
from llguidance import LLMatcher
from torch import Tensor

from afm.core.errors import Outage
from afm.core.trajectory import Sampling, TopLogprobs
from afm_services.model.engine.generation import Generation

_LOWEST_TEMPERATURE = 1e-5


def sample_next_tokens(logits_BV: Tensor, generations: Sequence[Generation]) -> None:
    """Appends a token to each. A row's penalties and schema change only that row."""
    settings = [generation.request.sampling for generation in generations]
    for row, (generation, sampling) in enumerate(zip(generations, settings, strict=True)):
        if sampling.presence_penalty or sampling.frequency_penalty:
            logits_BV = logits_BV.float()
            penalise(logits_BV[row], generation.sampled, sampling)
        if generation.matcher:
            _constrain(logits_BV[row], generation.matcher)
    drawn = sample_tokens(logits_BV, settings, [generation.random.random() for generation in generations])
    for row, (generation, token, logprob) in enumerate(zip(generations, *drawn, strict=True)):
        if count := generation.request.top_logprobs:
            generation.top_logprobs.append(_likeliest(logits_BV[row], settings[row], count))
        generation.append(token, logprob)


def sample_tokens(
    logits_BV: Tensor, settings: Sequence[Sampling], draws: Sequence[float]
) -> tuple[list[int], list[float]]:
    """Each sequence brings its own uniform draw, so its tokens do not depend on the rest of the batch.

    Log-probs are those of the distribution drawn from. A greedy sequence reports them at temperature 1.
    """
    device = logits_BV.device
    logprobs_BV, greedy_B = _distributions(logits_BV, settings)
    cumulative_BV = logprobs_BV.exp().cumsum_(dim=-1)
    if not cumulative_BV[:, -1].isfinite().all():
        raise Outage("The model's logits are not finite: its weights are broken")
    # Targets lie in (0, total], so a token of probability zero is never the first to reach one.
    targets_B1 = torch.tensor([1 - draw for draw in draws], device=device)[:, None] * cumulative_BV[:, -1:]
    tokens_B = torch.searchsorted(cumulative_BV, targets_B1)[:, 0]
    if greedy_B.any():
        tokens_B = torch.where(greedy_B, logits_BV.argmax(dim=-1), tokens_B)
    return tokens_B.tolist(), logprobs_BV.gather(1, tokens_B[:, None])[:, 0].tolist()


def penalise(logits_V: Tensor, sampled: Sequence[int], sampling: Sampling) -> None:
    tokens, counts = torch.tensor(sampled, dtype=torch.long, device=logits_V.device).unique(return_counts=True)
    logits_V[tokens] -= sampling.presence_penalty + sampling.frequency_penalty * counts


def _constrain(logits_V: Tensor, matcher: LLMatcher) -> None:
    allowed_V = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)
    logits_V.masked_fill_((allowed_V == 0).to(logits_V.device), -torch.inf)


def _distributions(logits_BV: Tensor, settings: Sequence[Sampling]) -> tuple[Tensor, Tensor]:
    """Each row's log-probs, and whether the row is greedy."""
    device = logits_BV.device
    temperatures_B = torch.tensor([sampling.temperature for sampling in settings], device=device)
    greedy_B = temperatures_B < _LOWEST_TEMPERATURE
    logprobs_BV = torch.log_softmax(logits_BV.float() / temperatures_B.masked_fill(greedy_B, 1)[:, None], dim=-1)
    if truncated := [row for row, sampling in enumerate(settings) if sampling.top_p < 1 and sampling.temperature]:
        top_p = torch.tensor([settings[row].top_p for row in truncated], device=device)
        logprobs_BV[truncated] = _keep_nucleus(logprobs_BV[truncated], top_p)
    return logprobs_BV, greedy_B


def _likeliest(logits_V: Tensor, sampling: Sampling, count: int) -> TopLogprobs:
    logprobs_1V, _ = _distributions(logits_V[None], [sampling])
    logprobs, tokens = logprobs_1V[0].topk(min(count, len(logits_V)))
    possible = logprobs.isfinite()
    return TopLogprobs(token_ids=tuple(tokens[possible].tolist()), logprobs=tuple(logprobs[possible].tolist()))


def _keep_nucleus(logprobs_BV: Tensor, top_p_B: Tensor) -> Tensor:
    ordered_BV, order_BV = logprobs_BV.exp().sort(dim=-1, descending=True)
    outside_BV = ordered_BV.cumsum(dim=-1) - ordered_BV > top_p_B[:, None]
    return torch.log_softmax(logprobs_BV.masked_fill(outside_BV.scatter(1, order_BV, outside_BV), -torch.inf), dim=-1)
