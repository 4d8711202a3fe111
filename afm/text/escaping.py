"""Keeps text from users and tools from acting as markup."""

import re
from collections.abc import Callable, Iterable
from itertools import groupby, pairwise
from typing import Any

# A search holds the GIL, so a long text is searched in stretches, between which other threads run.
_STRETCH_CHARACTERS = 2048


class Escaper:
    """Breaks up reserved strings with a space after their first character, which leaves them readable."""

    def __init__(self, reserved: Iterable[str], *, ignore_case: bool = True) -> None:
        words = sorted({word for word in reserved if len(word) > 1})
        # Only the first character is consumed, so reserved strings that overlap are all broken.
        patterns = [
            f"{re.escape(first)}(?={'|'.join(re.escape(word[1:]) for word in alike)})"
            for first, alike in groupby(words, lambda word: word[0])
        ]
        self._pattern = re.compile("|".join(patterns) or "(?!)", re.IGNORECASE if ignore_case else re.NOFLAG)
        self._longest = max(map(len, words), default=0)

    def __call__(self, text: str) -> str:
        if len(text) <= _STRETCH_CHARACTERS and not self._pattern.search(text):
            return text
        return "".join(self._stretch(text, start) for start in range(0, len(text), _STRETCH_CHARACTERS))

    def _stretch(self, text: str, start: int) -> str:
        end = start + _STRETCH_CHARACTERS
        breaks = [found.end() for found in self._pattern.finditer(text, start, end + self._longest)]
        return " ".join(text[left:right] for left, right in pairwise([start, *(at for at in breaks if at <= end), end]))


def escaped_json(value: Any, escape: Callable[[str], str]) -> Any:
    """With every key and string escaped. JSON's own text will not do, since it can spell any character by its code."""
    if isinstance(value, dict):
        return {escape(key): escaped_json(part, escape) for key, part in value.items()}
    if isinstance(value, list):
        return [escaped_json(part, escape) for part in value]
    return escape(value) if isinstance(value, str) else value
