"""The policy, which writes an episode's turns: a checkpoint, weights in training, a chat model or a teacher."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from afm.core.habits import Habits
from afm.core.messages import Conversation, Message, ToolCall
from afm.core.trajectory import Author, Sampling, Segment
from afm.ports.model import GenerateResponse

NAMED_TOOL = "function:"  # Leads the name of a tool in a `tool_choice`.


@dataclass(frozen=True)
class TurnRequest:
    context: Sequence[Segment]
    max_tokens: int
    sampling: Sampling
    stop: tuple[str, ...]
    seed: int | None
    on_text: Callable[[str], None] | None = None
    """May be given the start of the turn's text, piece by piece."""
    json_schema: str = ""
    """If set, the turn is JSON that fits this schema."""
    top_logprobs: int = 0
    conversation: Conversation | None = None
    """With every tool on offer, for a chat model in the native dialect, whose provider renders it."""
    tool_choice: str = "auto"
    opening: Sequence[Message] = ()
    """For a chat model in a tag dialect: the messages that take the place of the context's first segment."""


class ChatReply(GenerateResponse):
    """A chat model's message. It has counts in place of ids, and its end is not the end of the text."""

    input_tokens: int | None
    output_tokens: int
    thinking: str = ""
    """What a reasoning model's server sends beside the message."""
    tool_calls: tuple[ToolCall, ...] = ()
    """Those that the provider read, in the native dialect."""


class Policy(Protocol):
    name: str
    habits: Habits
    tokenizer_fingerprint: str

    def escape(self, text: str) -> str:
        """Makes foreign text unable to act as a tag of the dialect or a control token."""

    def segment(self, author: Author, text: str) -> Segment:
        """With token ids, if the policy has a tokenizer."""

    async def write_turn(self, request: TurnRequest) -> GenerateResponse:
        """Raises Refused if its server will not take the request, and Outage if it fails."""
