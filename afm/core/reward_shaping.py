"""The papers' composed rewards: a verifier's score with terms for format, repetition and length."""

from pydantic import Field

from afm.core.records import Record, Share


class Shaping(Record):
    require_format: bool = False
    format_weight: Share = 0.0
    bad_format_reward: float | None = Field(default=None, ge=-100, le=1)
    repetition_penalty: float = Field(default=0.0, ge=0, le=100)
    max_tokens: int = Field(default=0, ge=0, lt=2**32)
    """0 leaves the overlong term out."""
    overlong_share: float = Field(default=1 / 8, gt=0, le=1)


class Conduct(Record):
    bad_format: bool = False
    repeated: bool = False
    tokens: int = Field(default=0, ge=0, lt=2**32)


def shaped_reward(score: float, conduct: Conduct, shaping: Shaping) -> float:
    if conduct.bad_format and shaping.bad_format_reward is not None:
        return shaping.bad_format_reward
    form = 0.0 if conduct.bad_format else 1.0
    answer = score * form if shaping.require_format else score
    earned = (1 - shaping.format_weight) * answer + shaping.format_weight * form
    return earned + _overlong_term(conduct.tokens, shaping) - shaping.repetition_penalty * conduct.repeated


def _overlong_term(tokens: int, shaping: Shaping) -> float:
    if not shaping.max_tokens:
        return 0.0
    buffer = shaping.overlong_share * shaping.max_tokens
    return max(-1.0, min(0.0, (shaping.max_tokens - buffer - tokens) / buffer))
