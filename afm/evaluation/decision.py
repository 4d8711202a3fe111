"""The three outcomes of a gate or a canary: pass, fail and inconclusive."""

from enum import StrEnum


class Decision(StrEnum):
    """Of a gate, of a canary's step, or of a whole promotion."""

    PASS = "pass"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"
