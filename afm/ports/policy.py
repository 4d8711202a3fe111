"""Whoever writes an episode's turns: a checkpoint, weights in training, or a teacher."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from afm.habits import Habits
from afm.ports.model import GenerateResponse
from afm.trajectory import Sampling, Segment


@dataclass(frozen=True)
class TurnRequest:
    context: Sequence[Segment]
    max_tokens: int
    sampling: Sampling
    stop: tuple[str, ...]
    seed: int | None


class Policy(Protocol):
    name: str
    habits: Habits
    tokenizer_fingerprint: str

    def escape(self, text: str) -> str:
        """Makes foreign text unable to act as a tag of the dialect or a control token."""

    def encode(self, text: str) -> tuple[int, ...]:
        """Empty for a policy that has no tokenizer."""

    async def write_turn(self, request: TurnRequest) -> GenerateResponse: ...
