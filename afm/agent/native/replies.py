"""Splits what a model wrote into its thinking, its content and the text of its calls."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from afm.agent.native.call_syntax import BARE_JSON, CHANNELS, CallSyntax

THINKING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
PREFILL_MARK = "\0"
"""Stands for a prefill while a turn is read, so that nothing in the caller's text is taken for markup."""

_BARE_CALL = re.compile(
    r'<\|python_tag\|>|\{\s*"(name"\s*:\s*"[^"]*"\s*,\s*"(parameters|arguments)"|type"\s*:\s*"function")'
)


class Reply(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: str = ""


def split_reply(text: str, syntax: CallSyntax, has_tools: bool) -> Reply:
    """What stands in the thinking is never a call. Thinking that is never closed takes up the whole reply."""
    if syntax is CHANNELS:
        return _split_channels(text)
    reasoning, text = split_thinking(text)
    if syntax is BARE_JSON:
        is_call = has_tools and _BARE_CALL.match(text.lstrip())
        return Reply(reasoning, calls=text) if is_call else Reply(reasoning, text.strip())
    content, opening, calls = text.partition(syntax.opening)
    return Reply(reasoning, content.strip(), opening + calls)


def split_thinking(text: str) -> tuple[str, str]:
    """The thinking with which the text starts, if any, and the rest."""
    for opening, closing in THINKING_TAGS:
        if (stripped := text.lstrip()).startswith((opening, closing)):
            reasoning, _, rest = stripped.removeprefix(opening).partition(closing)
            return reasoning.strip(), rest.lstrip()
    return "", text


def _split_channels(text: str) -> Reply:
    thoughts: list[str] = []
    said: list[str] = []
    calls = ""
    for message in text.split("<|end|>"):
        header, _, body = message.partition("<|message|>")
        if "to=" in header:
            calls = message
            break
        (thoughts if "analysis" in header else said).append(body.strip())
    return Reply("\n\n".join(filter(None, thoughts)), "\n\n".join(filter(None, said)), calls)


def with_prefill(content: str, prefill: str) -> str:
    return prefill + content.removeprefix(PREFILL_MARK) if prefill else content


def without_unfinished(text: str, markers: Iterable[str]) -> str:
    """Without an end that may yet turn into one of the markers."""
    held = (size for marker in markers for size in range(1, len(marker)) if text.endswith(marker[:size]))
    return text[: len(text) - max(held, default=0)]
