"""When a model must summarise its context, and how room is kept for it to do so. A summary starts a new branch."""

from collections.abc import Callable, Sequence

from afm.agent.context_shortening import RESERVED_SHARE, fullest_context, size_of
from afm.agent.episode_log import EpisodeLog
from afm.agent.turns import Turns
from afm.core.errors import InvalidInput, Refused
from afm.core.habits import Habits
from afm.core.messages import SUMMARISE, Conversation, Message, kept_by_summary, last_summary
from afm.core.trajectory import Author, Mode, Segment
from afm.ports.policy import Policy
from afm.text.passages import without_middle

_DUE_SHARE = 2 / 3
_SHORTEST_RESULT_CHARACTERS = 200


class Summaries:
    """Those of one episode."""

    def __init__(
        self, conversation: Conversation, policy: Policy, habits: Habits, turns: Turns, log: EpisodeLog
    ) -> None:
        is_replaced = any(tool.name == SUMMARISE for tool in conversation.tools)
        self.are_offered = habits.tools.can_summarise and not is_replaced
        self._policy, self._turns, self._log = policy, turns, log
        self._context_length = habits.limits.context_length
        self._interrupts = False

    def are_possible_in(self, mode: Mode | None) -> bool:
        return self.are_offered and mode in (None, Mode.AGENTIC)

    def is_one_due(self) -> bool:
        """Not if the context is mostly what no summary replaces."""
        size, messages = size_of(self._log.context), self._turns.messages
        if size <= self._context_length * _DUE_SHARE or last_summary(messages[-2:]) is not None:
            return False
        try:
            kept = self._turns.format.prompt(kept_by_summary(messages))
        except InvalidInput as error:
            raise Refused(str(error)) from None
        return size - self._policy.segment(Author.PROMPT, kept).size > self._context_length // RESERVED_SHARE

    def begin_turn(self, required_call: str | None, is_first: bool) -> None:
        self._interrupts = required_call == SUMMARISE and not is_first

    def cut_to_fit(self, results: Sequence[str], size_with: Callable[[Sequence[str]], int]) -> Sequence[str]:
        """The longest results lose their middles, until the context with them leaves room for a summary."""
        cut, length, most = results, max(map(len, results)), fullest_context(self._context_length)
        while length > _SHORTEST_RESULT_CHARACTERS and (size := size_with(cut)) > most:
            length = max(_SHORTEST_RESULT_CHARACTERS, min(length * most // size, length * 3 // 4))
            cut = [without_middle(text, length) for text in results]
        return cut

    def is_one_answered_by(self, results: Sequence[Message]) -> bool:
        """Whether the turn that these results answer has summarised the context."""
        return last_summary([self._turns.messages[-1], *results]) is not None

    def reply_so_far(self) -> list[Segment]:
        """A dialect's order of steps has no place for an interruption, so a forced summary is not judged with it."""
        return self._log.segments[: -2 if self._interrupts else None]
