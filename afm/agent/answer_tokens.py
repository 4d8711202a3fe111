"""Finds the sampled tokens that spell a reply, and gives them and their alternatives as text."""

from afm.core.concurrency import until_cancelled
from afm.core.trajectory import Author, Segment, Trajectory
from afm.ports.agent import AnswerToken, TokenLogprob
from afm.text.tokenizer import Tokenizer


def answer_tokens(trajectory: Trajectory, content: str, tokenizer: Tokenizer) -> tuple[AnswerToken, ...]:
    """Those of the last turn that overlap the content, so the first and the last may reach past it."""
    turns = [segment for segment in trajectory.segments if segment.author is Author.MODEL]
    if not (turns and content):
        return ()
    turn, decode = turns[-1], tokenizer.piecewise_decoder()
    texts = [decode([token]) for token in until_cancelled(turn.token_ids)]
    # Thinking comes first, and may quote the content. An end-of-text token is no part of the turn's text.
    start = "".join(texts).rfind(content, 0, len(turn.text))
    start, end = (start, start + len(content)) if start >= 0 else (0, len(turn.text))
    tokens, place = [], 0
    for index, text in enumerate(until_cancelled(texts)):
        if place < end and place + max(1, len(text)) > start:
            likeliest = _likeliest(turn, index, tokenizer) if turn.top_logprobs else ()
            tokens.append(AnswerToken(text=text, logprob=turn.logprobs[index], likeliest=likeliest))
        place += len(text)
    return tuple(tokens)


def without_top_logprobs(trajectory: Trajectory) -> Trajectory:
    """They can take twenty times the room of all the rest, and are of no use once the reply is made."""

    def plain(segments: tuple[Segment, ...]) -> tuple[Segment, ...]:
        return tuple(segment.model_copy(update={"top_logprobs": ()}) for segment in segments)

    earlier = tuple(one.model_copy(update={"segments": plain(one.segments)}) for one in trajectory.earlier_branches)
    return trajectory.model_copy(update={"segments": plain(trajectory.segments), "earlier_branches": earlier})


def _likeliest(turn: Segment, index: int, tokenizer: Tokenizer) -> tuple[TokenLogprob, ...]:
    """Each is decoded after the token before it, since some decoders drop a lone token's space."""
    top, before = turn.top_logprobs[index], turn.token_ids[max(0, index - 1) : index]
    lead = tokenizer.decode(before)

    def text_of(token: int) -> str:
        both = tokenizer.decode([*before, token])
        return both.removeprefix(lead) if both.startswith(lead) else tokenizer.decode([token])

    pairs = zip(top.token_ids, top.logprobs, strict=True)
    return tuple(TokenLogprob(text=text_of(token), logprob=logprob) for token, logprob in pairs)
