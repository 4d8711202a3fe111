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
_WORD = re.compile(r"(?:\\text\{)?([A-Za-z]{3,})\}?")
_SCIENTIFIC = re.compile(r"(-?\d+\.?\d*)[eE]([+-]?\d+)")
_ROOT = re.compile(r"√\s*(?:\(([^()]*)\)|(\d+|[A-Za-z]))")
_SYMBOLS = str.maketrans(
    {"−": "-", "×": r"\times ", "÷": r"\div ", "π": r"\pi ", "°": r"^\circ ", "∞": r"\infty ", "²": "^2", "³": "^3"}
    | {"½": r"\frac12", "⅓": r"\frac13", "⅔": r"\frac23", "¼": r"\frac14", "¾": r"\frac34"}
)
_SMALL, _RELATIVE_TOLERANCE = 0.01, 1e-4


def is_equivalent(question: str, prediction: str, answers: Sequence[str]) -> bool:
    golds = [spelling for answer in answers for spelling in _spellings(_final_answer(answer))]
    return any(_matches(gold, ours) for ours in _spellings(_final_answer(prediction)) if ours for gold in golds)


def _spellings(answer: str) -> list[str]:
    """1e3 is a thousand, but 2e-1 may also be twice Euler's number less one."""
    if number := _SCIENTIFIC.fullmatch(answer):
        is_ambiguous = number[2][0] in "+-" and "." not in number[1]
        return [rf"{number[1]} \times 10^{{{number[2].removeprefix('+')}}}", *[answer] * is_ambiguous]
    return [_ROOT.sub(r"\\sqrt{\1\2}", answer)]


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
    numerals = [_numeral_in(str(readings[-1])) for readings in (golds, predictions)]
    if any(numerals):
        return numerals[0] == numerals[1]
    # It reads a word as the product of its letters, in any order.
    if (one := _WORD.fullmatch(gold)) and (other := _WORD.fullmatch(predicted)):
        return one[1].lower() == other[1].lower()
    if _are_small_and_apart(golds[0], predictions[0]):
        return False
    if _differ_in_kind(golds[0], predictions[0]) or _differ_in_kind(predictions[0], golds[0]):
        return False
    return bool(math_verify.verify(golds, predictions, timeout_seconds=None))


def _numeral_in(text: str) -> tuple[str, int] | None:
    """Digits and their base. In 2a_1 the 1 is an index."""
    found = _IN_A_BASE.fullmatch(text.upper().replace("TEXT", "text"))
    return (found[1], int(found[2])) if found and int(max(found[1]), 16) < int(found[2][:9]) > 1 else None


def _are_small_and_apart(one: Any, other: Any) -> bool:
    """math-verify rounds to six places, after which all small numbers are zero."""
    if not all(isinstance(value, sympy.Expr) and value.is_number for value in (one, other)):
        return False
    try:
        larger = max(abs(one.evalf()), abs(other.evalf()))
        return bool(1e-100 < larger < _SMALL and abs(one.evalf() - other.evalf()) > _RELATIVE_TOLERANCE * larger)
    except TypeError:  # It has no size, as with 0/0.
        return False


def _differ_in_kind(one: Any, other: Any) -> bool:
    """An open equation is not its right-hand side, and a point or an interval is not the set of its two numbers."""
    if isinstance(one, sympy.Equality) and not isinstance(other, sympy.logic.boolalg.Boolean):
        return bool(one.lhs.free_symbols) and not isinstance(one.lhs, sympy.Symbol | sympy.core.function.AppliedUndef)
    return isinstance(one, sympy.FiniteSet) and isinstance(other, sympy.Tuple | sympy.Interval)
