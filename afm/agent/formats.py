"""What the agent loop and training need of a dialect, once it is bound to a checkpoint and to the tools on offer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from afm.agent.dialects.base import ParsedTurn, Round, ToolResult
from afm.core.messages import Message, ToolCall
from afm.core.trajectory import Author

Escape = Callable[[str], str]
Piece = tuple[Author, str]


@dataclass(frozen=True)
class TurnStart:
    text: str = ""
    """What the model is made to say before it writes."""
    markup: str = ""
    """What of that is read as part of its reply."""
    is_json: bool = False
    """Whether the caller's schema constrains what follows."""
    replaces_turn: bool = False
    """Whether it starts a new branch, in place of the turn that was just sampled."""
    tool_choice: str = "auto"
    """What a provider is told, since it takes no forced text."""
    prefill: str = ""
    """The start of the reply's content, which the caller has written."""
    thinking_tokens: int = 0
    """If set, only the thinking is sampled, in at most so many tokens. The rest of the turn follows it."""


class NextContext(NamedTuple):
    text: str
    is_new_branch: bool = False
    """Then the text is the whole context. Otherwise it is appended."""


class Format(Protocol):
    def prompt(self, messages: Sequence[Message]) -> str:
        """Raises InvalidInput if the chat template refuses them."""

    def read_turn(self, text: str) -> ParsedTurn: ...

    def settle_calls(self, calls: Round, earlier: Sequence[Round], in_a_row: int) -> Round: ...

    def text_of(self, call: ToolCall, result: ToolResult) -> str: ...

    def after_results(self, messages: Sequence[Message], results: Sequence[str]) -> NextContext:
        """The messages end with the turn that made the calls."""

    def after_reply(self, messages: Sequence[Message], said: Message) -> NextContext:
        """The messages end with the reply that the user has answered."""

    def appended(self, messages: Sequence[Message], said: Sequence[Message], unclosed: str | None) -> str | None:
        """What follows the last message when these are said, or None if that would rewrite what came before.

        If the model never closed its turn, `unclosed` is what the caller has added to it.
        """

    def replies(self, messages: Sequence[Message], first: int) -> Iterator[tuple[str, list[Piece]]]:
        """Each of the assistant's replies from the message `first` on: the prompt before it, and its own text."""
