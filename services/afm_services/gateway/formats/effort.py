"""The reasoning effort and the verbosity of OpenAI's two formats."""

import re
from typing import NamedTuple

from afm.core.errors import InvalidInput

_OPENAIS_MODEL = re.compile(r"gpt-[0-9]")


class Effort(NamedTuple):
    max_thinking_tokens: int | None = None
    ignored: tuple[str, ...] = ()


def read_effort(model: str, effort: object, verbosity: object, names: tuple[str, str]) -> Effort:
    """`names` are those of the two fields. `medium`, which is OpenAI's default for both, leaves the model to choose.

    The Agents SDK adds both unasked if an agent names one of OpenAI's models, as it may in a rollout. It adds neither
    once the agent names the served model, so to honour them would train another behaviour than the one that is served.
    """
    if _OPENAIS_MODEL.match(model) and verbosity == "low" and effort in (None, "none", "low", "medium"):
        return Effort(ignored=names if effort else names[1:])
    if effort not in (None, "none", "medium"):
        raise InvalidInput(f"{names[0]}: Only none and medium are supported. To make the model think, use afm.mode")
    if verbosity not in (None, "medium"):
        raise InvalidInput(f"{names[1]}: It would change the reply, and is not supported. Ask for it in a message")
    return Effort(max_thinking_tokens=0 if effort == "none" else None)
