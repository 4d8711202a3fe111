"""Exact match and word F1, as question-answering benchmarks score them."""

import re
import string
import unicodedata
from collections import Counter

_ARTICLES = frozenset({"a", "an", "the"})
# Dropping these marks would make -5 equal 5, and 1.5 or 1/5 equal 15.
_NUMBER_MARK_OR_OTHER = re.compile(r"((?<![\w-])-(?=\.?\d)|(?<![^\W\d])\.(?=\d)|(?<=\d)/(?=\d))|[^\w\s]|_")


def words_of(text: str) -> list[str]:
    """Without case, punctuation or articles, unless that leaves nothing, as it would of the choice "A"."""
    folded = unicodedata.normalize("NFKC", text).casefold().replace("−", "-")
    words = _NUMBER_MARK_OR_OTHER.sub(_unless_punctuation, folded).split()
    return [word for word in words if word not in _ARTICLES] or words or folded.split()


def _unless_punctuation(mark: re.Match[str]) -> str:
    is_punctuation = mark[0] in string.punctuation or unicodedata.category(mark[0]).startswith("P")
    return "" if is_punctuation and not mark[1] else mark[0]


def exact_match(predicted: list[str], gold: list[str]) -> float:
    return float(bool(gold) and predicted == gold)


def word_f1(predicted: list[str], gold: list[str]) -> float:
    shared = (Counter(gold) & Counter(predicted)).total()
    return 2 * shared / (len(predicted) + len(gold)) if shared else 0.0
