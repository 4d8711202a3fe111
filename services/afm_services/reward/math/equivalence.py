"""Whether two answers have the same mathematical value. This runs in worker processes: sympy can hang.

math-verify does the comparing. Here the answer is first cut out and delimited as LaTeX, and some pairs that
math-verify would let pass are kept apart.
"""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from typing import Any

import math_verify
import sympy

from afm_services.reward.math import hedges, notation

_EMPHASIS = re.compile(r"(?<![\w)])(\*\*|__|`)(?=\S)(.{1,200}?)\1(?![\w(])")
_DELIMITED = re.compile(r"\$\$([^$]+)\$\$|\$((?:[^$\\]|\\.)+)\$|\\\((.+)\\\)|\\\[(.+)\\\]", re.DOTALL)
_TEXT_GROUP = re.compile(r"\\(?:text|mbox|mathrm|textbf)\s*\{[^{}]*\}")
_PROSE = re.compile(r"(?<![\\\w{])[A-Za-z]{2,}(?::|\s+[A-Za-z]{2,}\b)|(?<!\\)\$.*\$|\\[(\[]")
_IN_A_BASE = re.compile(r"(?:\\text\{)?([0-9A-Fa-f]*\d[0-9A-Fa-f]*)\}?_\{?(\d+)\}?")
_WORD = re.compile(r"(?:\\text\{)?([A-Za-z]{3,})\}?")
_SCIENTIFIC = re.compile(r"(-?\d++\.?\d*+)[eE]([+-]?\d+)")
_ROOT = re.compile(r"√\s*(?:\(([^()]*)\)|(\d+|[A-Za-z]))")
_MARKER = re.compile(r"(?<![#\w])####(?!#)[ \t:]*+(.*)")
_HEADING = re.compile(r"[*\s]*+(?:(?:Step|Case|Part|Method) \d|\d+[.)] [*A-Za-z]|[A-Za-z]{2}[A-Za-z :*'-]*+\s*$)")
_REMARK = re.compile(
    r"(?<=[\d$])(?:\. +(?=[A-Z])|,? \(?(?:not|because|since|but)\b"
    r"|, (?=(?!or |and )[a-z]{2,} )| \((?=[A-Za-z]{2,}[ :]))"
)
_RATE = re.compile(  # As in "18 dollars per 1 day", where the later numbers are not the answer.
    r"(-?(?:\\?\$)?\d[\d.,/]*+(?: [a-z]{2,}){0,3}?)(?: (?:per|each|every) "
    r"|(?<=[a-z]{2}) (?:for|in|after|over) )(?!.*(?:=|\b(?:is|are|makes|gives|so|or)\b)).*"
)
_STATED = re.compile(r"\banswer(?: is:?|:)\s*+(?=[-$\\(]*+\d)(.*)", re.IGNORECASE)
_ENDS_IN_COLONS = re.compile(r"(?<![\d:.])(\d++(?::\d++)++(?: ?[ap]\.?m\b)?)\D*+$", re.IGNORECASE)
_COUNTED = re.compile(r"(-?[\d.,/ ]*\d) (?!halves|thirds|(?!mon|leng)[a-z]+ths|dozens|[a-z]+illions)([a-z]{3,}s)")
_FORMULA = re.compile(r"(?:\\[A-Za-z]++| or | and |[a-z](?![a-z])|[-\d .,:+*/^_=()\[\]{}$%\\√π°²³¼-¾])++")
_SCALED = re.compile(r"(-?)(?:\\?\$)?([\d.]+) ?(?:\\text\{ ?)?(thousand|million|billion|trillion)\}?")
_POWERS_OF_TEN = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SMALL, _RELATIVE_TOLERANCE = 0.01, 1e-4
_DIGITS_TRIED = 2000


def is_equivalent(question: str, prediction: str, answers: Sequence[str]) -> bool:
    """Answers that are offered side by side must all be right, or together be the list that is asked for."""
    finals = [", ".join(_offered_answers(answer)) for answer in answers]
    finals += [final for final in map(_final_answer, answers) if final not in finals]
    golds = [spelling for final in finals for spelling in _spellings(final, question)]

    def is_right(answer: str) -> bool:
        return any(_matches(gold, ours) for ours in _spellings(answer, question) if ours for gold in golds)

    offered = _offered_answers(prediction)
    return all(map(is_right, offered)) or (len(offered) > 1 and is_right(", ".join(offered)))


def _offered_answers(text: str) -> list[str]:
    return list(map(notation.in_latex, hedges.answers_side_by_side(text))) or [_final_answer(text)]


def _spellings(answer: str, question: str) -> list[str]:
    """1e3 is a thousand, but 2e-1 may also be twice Euler's number less one."""
    if number := _SCIENTIFIC.fullmatch(answer):
        is_ambiguous = number[2][0] in "+-" and "." not in number[1]
        return [rf"{number[1]} \times 10^{{{number[2].removeprefix('+')}}}", *[answer] * is_ambiguous]
    if number := _SCALED.fullmatch(answer):
        is_a_unit = number[3] in question.lower() or r"\text" in answer  # As in "How many million?"
        digits = number[1] + number[2]
        return [rf"{digits} \times 10^{{{_POWERS_OF_TEN[number[3]]}}}", *[digits] * is_a_unit]
    if counted := _COUNTED.fullmatch(answer):
        answer = counted[1]
    if (is_prose := _is_prose(answer)) and (colons := _ENDS_IN_COLONS.search(answer)):
        return [colons[1]]
    return [notation.with_plain_fractions(_ROOT.sub(r"\\sqrt{\1\2}", answer), is_prose=is_prose)]


def _final_answer(text: str) -> str:
    """The last box, else the line of GSM8K's marker, else all of it."""
    if boxes := list(hedges.BOX.finditer(text)):
        *_, content = next(hedges.boxes_in(text[boxes[-1].start() :]))
        return notation.in_latex(content)
    bare = _marked(_EMPHASIS.sub(r"\2", text)).strip().removesuffix(".")
    whole = _DELIMITED.fullmatch(bare)
    return notation.in_latex((whole[whole.lastindex or 0] if whole else bare).strip())


def _marked(text: str) -> str:
    """What `####` or "the answer is" points to, without the remarks after it. A heading has that mark too."""
    marks = list(_MARKER.finditer(text))
    for mark in reversed(marks):
        if not (_HEADING.match(mark[1]) and text[mark.end() : mark.end() + 100].strip()):
            line = mark[1].strip() or text[mark.end() :].lstrip().partition("\n")[0]
            answer = _REMARK.split(line, 1)[0]
            return rate[1] if (rate := _RATE.fullmatch(answer)) else answer
    text = text[marks[-1].end() :] if marks else text
    if not (statements := _STATED.findall(text)):
        return text
    stated: str = _REMARK.split(statements[-1].strip(), 1)[0]
    return stated if _FORMULA.fullmatch(stated) else f"The answer is {stated}"


def _is_prose(answer: str) -> bool:
    return bool(_PROSE.search(_TEXT_GROUP.sub("", answer)))


@lru_cache(1024)
def _readings(answer: str) -> list[Any]:
    """Its value if it can be parsed, and its text."""
    readings = math_verify.parse(answer, parsing_timeout=None) if _is_prose(answer) else []
    return readings or math_verify.parse(rf"\boxed{{{answer}}}", parsing_timeout=None) or [answer]


def _matches(gold: str, predicted: str) -> bool:
    if (verdict := _match_in_notation(gold, predicted)) is not None:
        return verdict
    golds, predictions = _readings(gold), _readings(predicted)
    # math-verify drops a number's base, and would take 52 in base 8 for fifty-two.
    numerals = [_numeral_in(str(readings[-1])) for readings in (golds, predictions)]
    if any(numerals):
        return numerals[0] == numerals[1]
    # It reads a word as the product of its letters, in any order.
    if (one := _WORD.fullmatch(gold)) and (other := _WORD.fullmatch(predicted)):
        return one[1].lower() == other[1].lower()
    if _are_apart(golds[0], predictions[0]):
        return False
    if _differ_in_kind(golds[0], predictions[0]) or _differ_in_kind(predictions[0], golds[0]):
        return False
    return bool(math_verify.verify(golds, predictions, timeout_seconds=None))


def _match_in_notation(gold: str, predicted: str) -> bool | None:
    """Times, long ratios, dates and ranges, which math-verify would work out as sums. None if neither is one."""
    time, our_time = notation.time_of_day(gold), notation.time_of_day(predicted)
    if time and our_time:
        return notation.is_same_time(time, our_time)
    terms, our_terms = _ratio_terms(gold), _ratio_terms(predicted)
    if (time and not our_terms) or (our_time and not terms):  # 1:15 may also be a ratio in its lowest terms.
        (hours, minutes, seconds), half = time or our_time or ((), "")
        other = _readings(predicted if time else gold)[0]
        if half and not minutes:
            return bool(other == hours)
        is_ratio = not (half or seconds) and math.gcd(hours, minutes) == 1 and minutes >= 10
        return is_ratio and bool(math_verify.verify(sympy.Rational(hours, minutes), other, timeout_seconds=None))
    if time and time[1]:
        return False
    if max(len(terms), len(our_terms)) > 2:
        return (
            len(terms) == len(our_terms)
            and all(
                _matches(f"({term}) \\cdot ({our_other})", f"({ours}) \\cdot ({other})")
                for (term, ours), (other, our_other) in combinations(zip(terms, our_terms, strict=True), 2)
            )
            and any(term != "0" for term in our_terms)
        )
    row = notation.numbers_in_a_row(gold, is_gold=True)
    our_row = notation.numbers_in_a_row(predicted, is_gold=bool(row))
    if row and _is_prose(predicted):
        return gold in re.findall(r"\d[\d ./-]*\d", predicted)[-1:]
    return row == our_row if row or our_row else None


def _ratio_terms(answer: str) -> list[str]:
    terms = [term.strip() for term in answer.rpartition("=")[2].replace(r"\colon", ":").split(":")]
    is_ratio = len(terms) > 1 and all(term and term.count("{") == term.count("}") for term in terms)
    return terms if is_ratio and not _is_prose(answer) and r"\:" not in answer else []


def _numeral_in(text: str) -> tuple[str, int] | None:
    """Digits and their base. In 2a_1 the 1 is an index."""
    found = _IN_A_BASE.fullmatch(text.upper().replace("TEXT", "text"))
    return (found[1], int(found[2])) if found and int(max(found[1]), 16) < int(found[2][:9]) > 1 else None


def _are_apart(one: Any, other: Any) -> bool:
    """Whether they differ by less than math-verify sees: it rounds decimals to six places, and drops tiny terms."""
    one, other = (
        value.rhs if isinstance(value, sympy.Equality) and value.lhs.is_Symbol else value for value in (one, other)
    )
    if isinstance(one, sympy.FiniteSet) and isinstance(other, sympy.FiniteSet):
        return any(all(_are_apart(member, theirs) for theirs in other.args) for member in one.args)
    if all(isinstance(value, sympy.MatrixBase) for value in (one, other)):
        return any(map(_are_apart, one, other))
    if all(isinstance(value, sympy.Tuple | sympy.Interval) for value in (one, other)):
        return any(map(_are_apart, one.args, other.args))
    if not all(isinstance(value, sympy.Expr) and not value.is_Matrix for value in (one, other)):
        return False
    if one.free_symbols != other.free_symbols and 0 not in (one, other):
        return False
    symbols = sorted(one.free_symbols | other.free_symbols, key=str)
    point = {symbol: sympy.Rational(17 + 6 * index, 7) for index, symbol in enumerate(symbols)}
    try:
        one, other = one.subs(point), other.subs(point)
        gap = _size(one - other)
        if not any(value.has(sympy.Float, sympy.UnevaluatedExpr) for value in (one, other)):  # The second is a %.
            return bool(gap)
        larger = max(_size(one), _size(other))
        return bool(not symbols and larger < _SMALL and gap > _RELATIVE_TOLERANCE * larger)
    except (TypeError, ValueError, ArithmeticError):  # It has no size, as with 0/0.
        return False


def _size(value: Any) -> Any:
    """Zero unless some digit of it is certain."""
    try:
        size = abs(value.doit().evalf(maxn=_DIGITS_TRIED, strict=True))
    except sympy.PrecisionExhausted:
        return 0
    return size if size.is_Float else 0


def _differ_in_kind(one: Any, other: Any) -> bool:
    """An open equation is not its right-hand side, and a point or an interval is not the set of its two numbers."""
    if isinstance(one, sympy.Equality) and not isinstance(other, sympy.logic.boolalg.Boolean):
        return bool(one.lhs.free_symbols) and not isinstance(one.lhs, sympy.Symbol | sympy.core.function.AppliedUndef)
    return isinstance(one, sympy.FiniteSet) and isinstance(other, sympy.Tuple | sympy.Interval)
