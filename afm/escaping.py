"""Keeps text from users and tools from acting as markup."""

import re
from collections.abc import Iterable


class Escaper:
    """Breaks up reserved strings with a space after their first character, which leaves them readable."""

    def __init__(self, reserved: Iterable[str]) -> None:
        # Only the first character is consumed, so reserved strings that overlap are all broken.
        patterns = [f"{re.escape(word[0])}(?={re.escape(word[1:])})" for word in sorted(set(reserved)) if len(word) > 1]
        self._pattern = re.compile("|".join(patterns) or "(?!)", re.IGNORECASE)

    def __call__(self, text: str) -> str:
        return self._pattern.sub(r"\g<0> ", text)
