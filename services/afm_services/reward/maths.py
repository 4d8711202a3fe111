"""Whether two answers have the same mathematical value. This runs in worker processes: sympy can hang.

math-verify does the comparing. Here the answer is first cut out and delimited as LaTeX, and some pairs that
math-verify would let pass are kept apart.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import math_verify
import sympy

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_EMPHASIS = re.compile(r"(?<![\w)])(\*\*|__|`)(?=\S)(.{1,200}?)\1(?![\w(])")
_DELIMITED = re.compile(r"\$\$([^$]+)\$\$|\$((?:[^$\\]|\\.)+)\$|\\\((.+)\\\)|\\\[(.+)\\\]", re.DOTALL)
_TEXT_GROUP = re.compile(r"\\(?:text|mbox|mathrm|textbf)\s*\{[^{}]*\}")
_PROSE = re.compile(r"(?<![\\\w{])[A-Za-z]{2,}(?::|\s+[A-Za-z]{2,}\b)|(?<!\\)\$.*\$|\\[(\[]")
_IN_A_BASE = re.compile(r"(?:\\text\{)?([0-9A-Fa-f]*\d[0-9A-Fa-f]*)\}?_\{?(\d+)\}?")
_SYMBOLS = str.maketrans({"−": "-", "×": r"\times ", "÷": r"\div ", "π": r"\pi ", "°": r"^\circ ", "∞": r"\infty "})


def is_equivalent(question: str, prediction: str, answers: Sequence[str]) -> bool:
    predicted = _final_answer(prediction)
    return bool(predicted) and any(_matches(_final_answer(answer), predicted) for answer in answers)


def _final_answer(text: str) -> str:
    """The last box, else what follows GSM8K's marker, else all of it."""
    if boxes := list(_BOX.finditer(text)):
        depth = 1
        for mark in _BRACE.finditer(text, boxes[-1].end()):
            depth += {"{": 1, "}": -1}.get(mark[0], 0)
            if not depth:
                return text[boxes[-1].end() : mark.start()].strip().translate(_SYMBOLS)
        return ""
    bare = _EMPHASIS.sub(r"\2", text.rpartition("\n####")[2].removeprefix("####")).strip().removesuffix(".")
    whole = _DELIMITED.fullmatch(bare)
    return (whole[whole.lastindex or 0] if whole else bare).strip().translate(_SYMBOLS)


@lru_cache(1024)
def _readings(answer: str) -> list[Any]:
    """Its value if it can be parsed, and its text."""
    is_prose = _PROSE.search(_TEXT_GROUP.sub("", answer))
    readings = math_verify.parse(answer, parsing_timeout=None) if is_prose else []
    return readings or math_verify.parse(rf"\boxed{{{answer}}}", parsing_timeout=None) or [answer]


def _matches(gold: str, predicted: str) -> bool:
    golds, predictions = _readings(gold), _readings(predicted)
    # math-verify drops a number's base, and would take 52 in base 8 for fifty-two.
    numerals = [
        _IN_A_BASE.fullmatch(str(readings[-1]).upper().replace("TEXT", "text")) for readings in (golds, predictions)
    ]
    if any(numerals):
        return len({numeral and numeral.groups() for numeral in numerals}) == 1
    if _differ_in_kind(golds[0], predictions[0]) or _differ_in_kind(predictions[0], golds[0]):
        return False
    return bool(math_verify.verify(golds, predictions, timeout_seconds=None))


def _differ_in_kind(one: Any, other: Any) -> bool:
    """An open equation is not its right-hand side, and a point or an interval is not the set of its two numbers."""
    if isinstance(one, sympy.Equality) and not isinstance(other, sympy.logic.boolalg.Boolean):
        return bool(one.lhs.free_symbols) and not isinstance(one.lhs, sympy.Symbol | sympy.core.function.AppliedUndef)
    return isinstance(one, sympy.FiniteSet) and isinstance(other, sympy.Tuple | sympy.Interval)
