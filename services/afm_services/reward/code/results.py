"""Compares a program's output or return values with those that its tests expect."""

import math
from decimal import Decimal
from typing import Any

from afm_services.reward.code.test_formats import read_json

_TOLERANCE = 1e-6


def read_report(report_json: str, outputs_json: str) -> dict[str, str]:
    """The harness's report as a `failure`, why the tests are `unusable`, or nothing if the program passed."""
    try:
        report = read_json(report_json)
    except (ValueError, RecursionError):
        return {"failure": "The tests did not finish."}
    if "results" not in report:
        kind = "unusable" if "unusable" in report else "failure"
        return {kind: str(report[kind]).encode(errors="replace").decode()}
    for number, pair in enumerate(zip(report["results"], read_json(outputs_json), strict=True), 1):
        if not _same_value(*pair):
            return {"failure": f"Test {number}: the result is not the expected one."}
    return {}


def same_output(printed: str, expected: str) -> bool:
    ours, theirs = ([line.split() for line in text.strip().splitlines()] for text in (printed, expected))
    return len(ours) == len(theirs) and all(map(_same_line, ours, theirs))


def _same_line(words: list[str], expected: list[str]) -> bool:
    """A line of numbers is compared by value. Where a decimal is expected, a close one will do."""
    if words == expected or (len(words) == len(expected) and all(map(_same_word, words, expected))):
        return True
    try:
        return list(map(Decimal, words)) == list(map(Decimal, expected))
    except ArithmeticError:
        return False


def _same_word(word: str, expected: str) -> bool:
    try:
        return word == expected or ("." in expected and _same_value(float(word), float(expected)))
    except ValueError:
        return False


def _same_value(value: Any, expected: Any) -> bool:
    if isinstance(value, list) and isinstance(expected, list):
        return len(value) == len(expected) and all(map(_same_value, value, expected))
    if isinstance(value, dict) and isinstance(expected, dict):
        return value.keys() == expected.keys() and all(_same_value(value[key], expected[key]) for key in value)
    if isinstance(expected, float) and isinstance(value, int | float) and abs(value) < 1e300:
        return math.isclose(value, expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    return bool(value == expected)
