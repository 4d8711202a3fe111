"""Exact match and word F1, as question-answering benchmarks score them."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

_ARTICLES = frozenset({"a", "an", "the"})
# Dropping these marks would make -5 equal 5, and 1.5 or 1/5 equal 15.
_NUMBER_MARK_OR_OTHER = re.compile(r"((?<![\w-])-(?=\.?\d)|(?<![^\W\d])\.(?=\d)|(?<=\d)/(?=\d))|[^\w\s]|_")
_WHOLE_WITH_ZEROS = re.compile(r"(?<!\S)(-?\d+)\.0+(?!\S)")  # Spreadsheets and pandas write 42 as 42.0.


def words_of(text: str) -> list[str]:
    """Without case, punctuation or articles, unless that leaves nothing, as it would of the choice "A"."""
    folded = unicodedata.normalize("NFKC", text).casefold().replace("−", "-")
    words = _WHOLE_WITH_ZEROS.sub(r"\1", _NUMBER_MARK_OR_OTHER.sub(_unless_punctuation, folded)).split()
    return [word for word in words if word not in _ARTICLES] or words or folded.split()


def normalised(text: str) -> str:
    return " ".join(words_of(text))


def _unless_punctuation(mark: re.Match[str]) -> str:
    is_punctuation = mark[0] in string.punctuation or unicodedata.category(mark[0]).startswith("P")
    return "" if is_punctuation and not mark[1] else mark[0]


def exact_match(prediction: str, answers: Sequence[str]) -> float:
    return _all_match([prediction], answers)


def every_part_matches(prediction: str, answers: Sequence[str]) -> float:
    """AFM's multi-hop reward in training, where `|` separates several answers."""
    return _all_match(prediction.split("|"), answers)


def first_part_matches(prediction: str, answers: Sequence[str]) -> float:
    """AFM's multi-hop score in evaluation."""
    return _all_match([prediction.partition("|")[0]], answers)


def _all_match(parts: Sequence[str], answers: Sequence[str]) -> float:
    accepted = {tuple(words_of(answer)) for answer in answers} - {()}
    return float(all(tuple(words_of(part)) in accepted for part in parts))


def word_f1(prediction: str, answers: Sequence[str]) -> float:
    predicted = Counter(words_of(prediction))
    length = predicted.total()
    golds = (Counter(words_of(answer)) for answer in answers)
    return max(2 * (gold & predicted).total() / (length + gold.total() or 1) for gold in golds)


MATCHES = {"exact": exact_match, "exact-all": every_part_matches, "exact-first": first_part_matches, "f1": word_f1}
