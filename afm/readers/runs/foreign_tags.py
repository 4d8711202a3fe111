"""Tells by their names which tags of other teams' formats hold a call, and which a tool's result."""

import re

_CALL_WORDS = {
    *("action", "api", "browse", "calculator", "call", "crawl", "exec", "execute", "fetch", "function", "invoke"),
    *("lookup", "python", "query", "retrieve", "search", "sql", "tool", "visit"),
}
_RESULT_WORDS = {
    *("context", "doc", "docs", "document", "documents", "information", "interpreter", "obs", "observation"),
    *("output", "passages", "response", "result", "results", "retrieved", "stdout"),
}
_THOUGHT_WORDS = {"analysis", "reasoning", "reflection", "scratchpad", "step", "think", "thinking", "thought"}
# As in </query>, <result id="1"> and <|end_of_query|>.
_TAG = re.compile(r"<(?:(/|\|end_)|\|begin_)?([a-z][\w-]{0,40})(?:\||[ =][^<>]{0,200})?>", re.IGNORECASE)
_FENCED_OUTPUT = re.compile(r"```\s*```output\n")


def names_a_result(tag: str) -> bool:
    return bool(_words(tag) & _RESULT_WORDS)


def holds_call_and_result(text: str) -> bool:
    """Whether text that passes for the model's own has a call in it, and what came back."""
    has_called = False
    closed: re.Match[str] | None = None
    for tag in _TAG.finditer(text):
        if tag[1]:
            closed, has_called = tag, has_called or bool(_words(tag[2]) & _CALL_WORDS)
            continue
        if has_called and names_a_result(tag[2]):
            return True
        if closed and closed[2] != tag[2] and not text[closed.end() : tag.start()].strip():
            before = _words(closed[2])
            if before & _CALL_WORDS or (names_a_result(tag[2]) and not before & _THOUGHT_WORDS):
                return True
        closed = None
    return bool(_FENCED_OUTPUT.search(text))


def _words(tag: str) -> set[str]:
    return set(re.split("[_-]", tag.lower()))
