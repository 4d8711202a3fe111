"""Answers as people write them, where math-verify would read them as arithmetic or not at all."""

import re
import unicodedata
from fractions import Fraction

_SPACE = r"(?:[ ~\xa0\u2009\u202f]|\\[,;: ])"
_NUMBER_STARTS = r"(?<![\w.,/^:])"
_GROUPED = re.compile(rf"{_NUMBER_STARTS}(?<!\d )[1-9]\d{{0,2}}(?:{_SPACE}\d{{3}})++(?![\d/]| \d)")
_MIXED = re.compile(rf"{_NUMBER_STARTS}(\d{{1,99}}){_SPACE}++(\d{{1,99}}) ?/ ?([1-9]\d{{0,99}}+)(?![/^!]|\.?\d)")
_REPEATING = re.compile(r"(?<![\d.])(\d{0,99})\.(\d{0,99})\\(?:overline|bar)\{(\d{1,99})\}")
_VULGAR = re.compile(r"(\d ?)?([¼-¾⅐-⅞])")
_RAISED = re.compile(r"[⁻⁺]?[⁰¹²³⁴-⁹]+")
_POWER = re.compile(r"(?<=[\w)]) ?\*\* ?(-?\d+|[a-z]\b)")
_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "⁄": "/", "∶": ":", "：": ":", "×": r"\times ", "÷": r"\div ", "π": r"\pi "}
    | {"°": r"^\circ ", "∞": r"\infty "}
)
_DECORATION = re.compile(r"\\(?:text\w{0,2}|mathrm|mbox)\b|\\[,;:! ]|[{}~$]")
_TIME = re.compile(r"(\d\d?)((?::[0-5]\d){0,2})(?:([ap])\.?m\.?)?", re.IGNORECASE)
_DATE_OR_LIST = re.compile(r"\d+([ ./-])\d+(?:\1\d+)++|\d+( )\d+")
_RANGE = re.compile(r"\d+(-)\d+")


def in_latex(answer: str) -> str:
    answer = _VULGAR.sub(_spelled_out, answer)
    answer = _RAISED.sub(lambda raised: f"^{{{unicodedata.normalize('NFKC', raised[0])}}}", answer)
    answer = _POWER.sub(r"^{\1}", answer).translate(_SYMBOLS)
    return _GROUPED.sub(lambda number: re.sub(r"\D", "", number[0]), answer)


def with_plain_fractions(answer: str, *, is_prose: bool) -> str:
    """Mixed numbers and repeating decimals become fractions. math-verify reads 3 1/4 as (3 + 1) / 4."""

    def written(value: Fraction) -> str:
        return str(value) if is_prose else rf"\frac{{{value.numerator}}}{{{value.denominator}}}"

    def repeating(found: re.Match[str]) -> str:
        whole, fixed, period = found.groups()
        return written((int(whole + fixed or 0) + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(fixed))

    answer = _MIXED.sub(lambda found: written(int(found[1]) + Fraction(int(found[2]), int(found[3]))), answer)
    return _REPEATING.sub(repeating, answer)


def time_of_day(answer: str) -> tuple[tuple[int, ...], str] | None:
    """Hours, minutes and seconds as they are written, and "a", "p" or nothing."""
    found = _TIME.fullmatch(_DECORATION.sub("", answer).replace(" ", ""))
    if not found or int(found[1]) > 24 or not (found[2] or (found[3] and re.search(r"[ .]", answer))):
        return None
    return (*map(int, (found[1] + found[2]).split(":")), 0, 0)[:3], (found[3] or "").lower()


def is_same_time(one: tuple[tuple[int, ...], str], other: tuple[tuple[int, ...], str]) -> bool:
    """4:30 is both 4:30 a.m. and 4:30 p.m., and 16:30 is the second."""
    if one[0] == other[0] and not (one[1] and other[1]):
        return True
    first, second = ((hour % 12 + 12 * (half == "p") if half else hour, rest) for (hour, *rest), half in (one, other))
    return first == second


def numbers_in_a_row(answer: str, *, is_gold: bool) -> tuple[str, list[str]] | None:
    """The separator and numbers of a date, a version or a list. A gold 10-15 is a range, not a sum left undone."""
    spaced = " ".join(_DECORATION.sub(" ", answer).split()) if "\\frac" not in answer else ""
    found = _DATE_OR_LIST.fullmatch(spaced) or (_RANGE.fullmatch(spaced.replace(" ", "")) if is_gold else None)
    if not found:
        return None
    return found[found.lastindex or 0], [number.lstrip("0") for number in re.findall(r"\d+", spaced)]


def _spelled_out(fraction: re.Match[str]) -> str:
    numerator, denominator = unicodedata.normalize("NFKC", fraction[2]).split("⁄")
    return f"{fraction[1]} {numerator}/{denominator}" if fraction[1] else rf"\frac{{{numerator}}}{{{denominator}}}"
