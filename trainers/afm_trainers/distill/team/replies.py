"""Reads the roles' replies. Each must carry its marker, so a refusal in polite words is never taken for work."""

import json
import re
from collections.abc import Collection, Mapping
from functools import cache

from afm.agent.dialects import dialect_named
from afm.agent.dialects.base import Round
from afm.agent.dialects.roles import RoleDialect, call_of
from afm.agent.dialects.tool_calls import read_calls
from afm.core.habits import ToolName
from afm.ports.search import MAX_QUERY_CHARACTERS
from afm.recipe.distill import TeamRole

MAX_PAGES = 3

_URL = re.compile(r"(?:\[[^\]]*\]\((\S+)\)|([^\s<>`\"']*[^\s<>`\"'.,;]))")


class OutOfFormat(Exception):
    """Its message tells the role what was missing."""


def split_thinking(reply: str) -> tuple[str, str]:
    """A reasoning model's thinking, and what it then says. Its opening tag may have been part of the prompt."""
    thinking, closed, said = reply.partition("</think>")
    return (thinking.replace("<think>", "", 1).strip(), said.strip()) if closed else ("", reply.strip())


def split_at_marker(reply: str, markers: Collection[str], *, last: bool = False) -> tuple[str, str, str]:
    """The text before a marker, the marker, and the text after it. One in capitals counts before any other."""
    found = list(_pattern(tuple(markers)).finditer(reply))
    if found:
        loud = [match for match in found if match[1].isupper()]
        at = loud[-1 if last else 0] if loud else found[-1]
        if after := _after(at):
            marker = at[1].upper()
            return reply[: at.start()].strip(), marker, _answer_in(after) if marker == "ANSWER" else after
    raise OutOfFormat(f"It needs a line that starts with {' or '.join(f'{marker}:' for marker in markers)}")


def split_at_choice(reply: str, marker: str, choices: Collection[str]) -> tuple[str, str]:
    """The reason, on whichever side of the choice's line it stands, and the choice."""
    before, _, after = split_at_marker(reply, [marker])
    word = re.match(r"\W*(\w+)(?: ?(?:/|of|out of) ?4)?[\s*_.,:;)\]–—-]*", after, re.IGNORECASE)
    if word is None or word[1].lower() not in choices:
        raise OutOfFormat(f"{marker}: must be followed by {' or '.join(choices)}")
    return f"{before}\n{after[word.end() :]}".strip(), word[1].lower()


def _after(marker: re.Match[str]) -> str:
    """Without the emphasis that closes on its first line."""
    first, newline, rest = marker.string[marker.end() :].strip().partition("\n")
    if marker[0].count("**") == 1 or first.startswith("**"):
        first = re.sub(r"\*\*\.?\Z", "", first.strip().removeprefix("**"))
    return (first + newline + rest).strip()


def _answer_in(text: str) -> str:
    """Its first fenced block or paragraph. Second thoughts and courtesies are no part of an answer."""
    found = re.match(r"(?:[^\n]*:\s*)?```.*?\n```|.*?(?=\n[ \t]*\n|\Z)", text, re.DOTALL)
    return found[0].strip() if found else text


def calls_in(reply: str, role: TeamRole, request: str, most: int) -> Round:
    if role is TeamRole.SEARCH:
        return tuple(call_of(ToolName.SEARCH, query=query) for query in _lines(reply, "QUERY")[:most])
    if role is TeamRole.CRAWL:
        urls = [found[1] or found[2] for line in _lines(reply, "URL")[:MAX_PAGES] if (found := _URL.search(line))]
        return tuple(call_of(ToolName.CRAWL, url=url, query=request[:MAX_QUERY_CHARACTERS]) for url in urls)
    if role is TeamRole.CODE:
        dialect = dialect_named("code")
        assert isinstance(dialect, RoleDialect)
        (call,) = dialect.read_action("code", reply)
        return (call if call.error else call_of(ToolName.CODE, **_trimmed(json.loads(call.arguments_json))),)
    return read_calls(reply)[:most]


def _trimmed(arguments: Mapping[str, str]) -> dict[str, str]:
    return {**arguments, "code": arguments["code"].rstrip()}


def _lines(reply: str, marker: str) -> list[str]:
    lines = [_after(at) for line in reply.splitlines() if (at := _pattern((marker,)).search(line))]
    if not any(lines):
        raise OutOfFormat(f"It needs a line that starts with {marker}:")
    return list(dict.fromkeys(filter(None, lines)))


@cache
def _pattern(markers: tuple[str, ...]) -> re.Pattern[str]:
    """At a line's start, in any Markdown dress, or in capitals after a sentence."""
    names = "|".join(markers)
    start = rf"(?:^[ \t>#*_0-9.)-]{{0,12}}(?:(?i:final) )?|(?<=[.!?] )\*{{0,2}}(?=(?:{names})\b))"
    return re.compile(rf"{start}((?i:{names}))\*{{0,2}}[ \t]?[:：](?:\*\*(?=\s))?", re.MULTILINE)
