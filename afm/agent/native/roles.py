"""Fits a conversation's roles to those that a chat template takes."""

from collections.abc import Sequence
from itertools import groupby

from afm.agent.native.template_traits import RoleTraits
from afm.core.messages import Message, Role


def fitted_roles(messages: Sequence[Message], traits: RoleTraits) -> list[Message]:
    """Nothing is dropped: a message that the template would refuse or skip is joined to another.

    Where the user must speak first, an empty message of theirs comes before the assistant's greeting.
    """
    fitted = list(messages)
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
    joined = []
    for is_user, group in groupby(fitted, lambda message: message.role is Role.USER):
        alike = list(group)
        joined += [_joined(Role.USER, alike)] if is_user else alike
    return joined


def _joined(role: Role, messages: Sequence[Message]) -> Message:
    return Message(role=role, content="\n\n".join(message.content for message in messages))
