"""Shortens what a model is shown of a long episode. The record stays whole.

These fixed rules are for a model that has no tool with which to write a summary, and are never used in training.
"""

from collections.abc import Sequence

from afm.agent.dialects.base import TagDialect
from afm.core.messages import LEFT_OUT, Message, Role
from afm.core.trajectory import Author, Segment, model_text
from afm.ports.policy import Policy

RESERVED_SHARE = 8  # An eighth of a context is kept free for the next turn, which may be a summary.

_CUT = "\n[The rest is left out.]\n"
_CLOSING_CHARACTERS = 32  # Enough for the tag that closes a tool's results.


def size_of(segments: Sequence[Segment]) -> int:
    return sum(segment.size for segment in segments)


def fullest_context(context_length: int) -> int:
    return context_length - context_length // RESERVED_SHARE


def shortened(record: Sequence[Segment], dialect: TagDialect, policy: Policy, max_tokens: int) -> list[Segment]:
    """The prompt, the plan, the latest reflections, and the newest turns with their results.

    Those turns take half of the room, so that several more can follow before the cached prefix changes again.
    The result is too long only if the prompt, the plan and the last turn are.
    """
    prompt = record[0]
    room = max_tokens - prompt.size
    turns = [index for index, segment in enumerate(record) if segment.author is Author.MODEL]
    if not turns:  # A branch that has only just begun.
        return []
    start = next((index for index in turns if size_of(record[index:]) <= room // 2), turns[-1])
    newest = list(record[start:])

    notes = dialect.notes_in(model_text(record[1:start]))
    kept: list[str] = []
    spare = room // 4
    for note in reversed(notes.optional):
        if (spare := spare - policy.segment(Author.FORCED, note).size) < 0:
            break
        kept.insert(0, note)
    carried = policy.segment(Author.FORCED, "".join(f"{note}\n" for note in [*notes.essential, *kept]))

    if newest[-1].author is Author.TOOL:
        newest[-1] = _cut(newest[-1], policy, room - carried.size - size_of(newest[:-1]))
    return [prompt, carried, *newest] if carried.text else [prompt, *newest]


def without_older_results(messages: Sequence[Message]) -> list[Message]:
    """For the native dialect: only the results of the newest calls stay."""
    newest = max(index for index, message in enumerate(messages) if message.role is Role.ASSISTANT)
    return [
        message.model_copy(update={"content": LEFT_OUT}) if message.role is Role.TOOL and index < newest else message
        for index, message in enumerate(messages)
    ]


def _cut(results: Segment, policy: Policy, max_tokens: int) -> Segment:
    text, cut = results.text, results
    length = len(text) - _CLOSING_CHARACTERS
    while cut.size > max_tokens and length > _CLOSING_CHARACTERS:
        length = max(_CLOSING_CHARACTERS, min(length * max_tokens // cut.size, length * 9 // 10))
        cut = policy.segment(Author.TOOL, text[:length] + _CUT + text[-_CLOSING_CHARACTERS:])
    return cut
