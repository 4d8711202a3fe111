"""Reads a block of tool calls: JSON or Python literals, with or without ids, listed or consecutive."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from afm.core.trajectory import ToolCall

MAX_CALLS = 10
MAX_NESTING = 32
MAX_CALL_CHARACTERS = 400_000

# A string that is never closed runs to the end, which keeps the scan linear.
_STRING_OR_BRACKET = re.compile(r"""('{3}|"{3}|'|")(?:\\.?|(?!\1).)*+(?:\1|\Z)|[\[\]{}()]""", re.DOTALL)


def read_calls(block: str) -> tuple[ToolCall, ...]:
    """A call that cannot be read keeps its place, with an error. There is always at least one entry."""
    calls: list[ToolCall] = []
    for literal, nesting in objects_in(block):
        if len(calls) == MAX_CALLS:
            calls.append(ToolCall(error=f"Only the first {MAX_CALLS} calls of a block are run."))
            break
        if nesting > MAX_NESTING or len(literal) > MAX_CALL_CHARACTERS:
            calls.append(ToolCall(error="The call is too long or nested too deeply."))
        else:
            calls.append(_read_call(literal))
    return tuple(calls) or (ToolCall(error="The block holds no call."),)


def objects_in(block: str) -> Iterator[tuple[str, int]]:
    """Each outermost {...} and how deeply it nests."""
    end = 0
    while (start := block.find("{", end)) >= 0:
        depth = deepest = 0
        end = len(block)
        for token in _STRING_OR_BRACKET.finditer(block, start):
            if not token[1]:
                depth += 1 if token[0] in "[{(" else -1
                deepest = max(deepest, depth)
            if depth == 0:
                end = token.end()
                break
        yield block[start:end], deepest


def _read_call(literal: str) -> ToolCall:
    try:
        call = evaluate_literal(literal)
        name, arguments = call["name"], call["arguments"]
        if isinstance(name, str) and isinstance(arguments, dict):
            arguments_json = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            (name + arguments_json).encode()  # An escape can spell half a surrogate pair, which no message can carry.
            return ToolCall(name=name, arguments_json=arguments_json)
    except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError, OverflowError):
        pass
    return ToolCall(error='The call is malformed. Write {"name": ..., "arguments": {...}}.')


def evaluate_literal(literal: str) -> Any:
    try:
        return json.loads(literal, strict=False)
    except ValueError:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(literal)
