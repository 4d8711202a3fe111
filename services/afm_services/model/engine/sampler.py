"""Draws tokens. Shapes: B sequences, R rows of logits, V vocabulary, C chunks of it, S tokens of a chunk."""

from collections.abc import Mapping, Sequence
from itertools import islice

import torch
from llguidance import LLMatcher
from torch import Tensor

from afm.core.errors import Outage
from afm.core.trajectory import Sampling, TopLogprobs
from afm_services.model.engine.generation import Generation

_LOWEST_TEMPERATURE = 1e-5
_CHUNK_TOKENS = 256
_NOT_FINITE = "The model's logits are not finite: its weights are broken"


def sample_through_drafts(logits_RV: Tensor, drafts: Mapping[Generation, tuple[int, Sequence[int]]]) -> None:
    """Each sequence has a row of logits, which is followed by a row for each of its drafted tokens.

    It goes on to the next row only if it drew the drafted token, since that row is then what the next step would
    compute. So it draws just as it would without a draft: once for each token, from the same distribution.
    """
    going, depth = list(drafts), 0
    while going:
        rows_B = torch.tensor([drafts[generation][0] + depth for generation in going], device=logits_RV.device)
        sample_next_tokens(logits_RV.index_select(0, rows_B), going)
        going = [
            generation
            for generation in going
            if not generation.finish_reason and generation.tokens[-1] in drafts[generation][1][depth : depth + 1]
        ]
        depth += 1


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


def score_prompts(logits_RV: Tensor, positions: Mapping[Generation, Sequence[int]]) -> None:
    """Has a row of logits for each of the positions, in their order, and records those tokens' log-probs."""
    tokens = [generation.tokens[place] for generation, places in positions.items() for place in places]
    logprobs_R = -torch.nn.functional.cross_entropy(
        logits_RV.float(), torch.tensor(tokens, device=logits_RV.device), reduction="none"
    )
    if not logprobs_R.isfinite().all():
        raise Outage(_NOT_FINITE)
    logprobs = iter(logprobs_R.tolist())
    for generation, places in positions.items():
        generation.prompt_logprobs += islice(logprobs, len(places))


def sample_tokens(
    logits_BV: Tensor, settings: Sequence[Sampling], draws: Sequence[float]
) -> tuple[list[int], list[float]]:
    """Each sequence brings its own uniform draw, so its tokens do not depend on the rest of the batch.

    Log-probs are those of the distribution drawn from. A greedy sequence reports them at temperature 1.
    """
    shares_BV = _adjusted(logits_BV, settings).softmax(dim=-1)
    # Running sums are slow, so the draw finds its chunk of the vocabulary first, and then its token there.
    padding = -shares_BV.shape[1] % _CHUNK_TOKENS
    shares_BCS = (torch.constant_pad_nd(shares_BV, (0, padding)) if padding else shares_BV).unflatten(
        1, (-1, _CHUNK_TOKENS)
    )
    chunks_BC = shares_BCS.sum(2).cpu()  # A GPU's running sum may rise, by rounding, where nothing is added.
    if not chunks_BC.isfinite().all():
        raise Outage(_NOT_FINITE)
    rows_B = torch.arange(len(draws))
    chunk_B, within_B = _locate(chunks_BC, torch.tensor([1 - draw for draw in draws]))
    tokens_B = chunk_B * _CHUNK_TOKENS + _locate(shares_BCS[rows_B, chunk_B].cpu(), within_B)[0]
    if greedy := [row for row, sampling in enumerate(settings) if sampling.temperature < _LOWEST_TEMPERATURE]:
        tokens_B[greedy] = logits_BV[greedy].argmax(dim=-1).cpu()
    return tokens_B.tolist(), shares_BV[rows_B, tokens_B].log().tolist()


def _locate(shares: Tensor, fractions_B: Tensor) -> tuple[Tensor, Tensor]:
    """The share of each row in which a fraction of the row's total ends, and at what fraction of that share.

    Fractions lie in (0, 1], so a share of zero is never the first to reach one.
    """
    sums = torch.constant_pad_nd(shares, (1, 0)).cumsum(1)
    targets_B1 = (fractions_B[:, None] * sums[:, -1:]).clamp_(min=torch.finfo(sums.dtype).tiny)
    after_B1 = torch.searchsorted(sums, targets_B1)
    below_B1, above_B1 = sums.gather(1, after_B1 - 1), sums.gather(1, after_B1)
    return after_B1[:, 0] - 1, ((targets_B1 - below_B1) / (above_B1 - below_B1))[:, 0]


def penalise(logits_V: Tensor, sampled: Sequence[int], sampling: Sampling) -> None:
    tokens, counts = torch.tensor(sampled, dtype=torch.long, device=logits_V.device).unique(return_counts=True)
    logits_V[tokens] -= sampling.presence_penalty + sampling.frequency_penalty * counts


def _constrain(logits_V: Tensor, matcher: LLMatcher) -> None:
    allowed_V = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)
    logits_V.masked_fill_((allowed_V == 0).to(logits_V.device), -torch.inf)


def _adjusted(logits_BV: Tensor, settings: Sequence[Sampling]) -> Tensor:
    """The logits of what is drawn from: after the temperature, and with nothing outside the nucleus."""
    logits_BV = logits_BV.float()
    temperatures = [1 if each.temperature < _LOWEST_TEMPERATURE else each.temperature for each in settings]
    truncated = [row for row, sampling in enumerate(settings) if sampling.top_p < 1 and sampling.temperature]
    if truncated or set(temperatures) != {1}:
        logits_BV = logits_BV / logits_BV.new_tensor(temperatures)[:, None]
    if truncated:
        top_p_B = logits_BV.new_tensor([settings[row].top_p for row in truncated])
        logits_BV[truncated] = _keep_nucleus(logits_BV[truncated], top_p_B[:, None])
    return logits_BV


def _likeliest(logits_V: Tensor, sampling: Sampling, count: int) -> TopLogprobs:
    logprobs, tokens = _adjusted(logits_V[None], [sampling])[0].log_softmax(0).topk(min(count, len(logits_V)))
    possible = logprobs.isfinite()
    return TopLogprobs(token_ids=tuple(tokens[possible].tolist()), logprobs=tuple(logprobs[possible].tolist()))


def _keep_nucleus(logits_BV: Tensor, top_p_B1: Tensor) -> Tensor:
    shares_BV = logits_BV.softmax(1)
    # The tokens under this bound add up to less than what is cut off, so only the others need sorting.
    candidates = int((shares_BV > (1 - top_p_B1) / (2 * shares_BV.shape[1])).sum(1).max())
    ordered, order = shares_BV.topk(candidates)
    kept = logits_BV.gather(1, order).masked_fill_(ordered.cumsum(1) - ordered > top_p_B1, -torch.inf)
    return torch.full_like(logits_BV, -torch.inf).scatter_(1, order, kept)
