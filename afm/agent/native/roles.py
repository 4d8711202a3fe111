"""Fits a conversation's roles to those that a chat template takes."""

from collections.abc import Sequence
from itertools import groupby

from afm.agent.native.template_traits import RoleTraits
from afm.core.messages import Message, Role


def fitted_roles(messages: Sequence[Message], traits: RoleTraits) -> list[Message]:
    """Nothing is dropped: a message that the template would refuse or skip is joined to another.

    Where the template demands a turn that the conversation lacks, an empty one is put in.
    """
    silence = Message(role=Role.ASSISTANT, content="" if traits.takes_empty_reply else "...")
    fitted = [silence if one.role is Role.ASSISTANT and not one.characters else one for one in messages]
    opening = next(index for index, message in enumerate(fitted) if message.role is not Role.SYSTEM)
    if fitted[opening].role is Role.ASSISTANT and not traits.takes_greeting:
        fitted.insert(opening, Message(role=Role.USER))
    if not (traits.takes_system and traits.takes_later_system):
        system = [message for message in fitted if message.role is Role.SYSTEM]
        fitted = [message for message in fitted if message.role is not Role.SYSTEM]
        if system and traits.takes_system:
            fitted.insert(0, _joined(Role.SYSTEM, system))
        elif system:
            first = next(index for index, message in enumerate(fitted) if message.role is Role.USER)
            fitted[first] = _joined(Role.USER, [*system, fitted[first]])
    if traits.takes_repeated_roles:
        return fitted
    joined: list[Message] = []
    for role, group in groupby(fitted, lambda message: message.role):
        alike = list(group)
        if role is Role.USER and joined and joined[-1].role is Role.TOOL:
            joined.append(silence)
        joined += [_joined(role, alike)] if role in (Role.USER, Role.ASSISTANT) else alike
    return [*joined, Message(role=Role.USER)] if joined[-1].is_answer else joined


def _joined(role: Role, messages: Sequence[Message]) -> Message:
    """Only the last can have calls, since results follow those."""
    content = "\n\n".join(filter(None, (message.content for message in messages)))
    reasoning = "\n\n".join(filter(None, (message.reasoning for message in messages)))
    return Message(role=role, content=content, reasoning=reasoning, tool_calls=messages[-1].tool_calls)
