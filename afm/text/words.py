"""Splits text of any script into the words that search and snippets match on."""

import re
import unicodedata
from collections.abc import Iterator

import regex

from afm.core.concurrency import until_cancelled

_ASCII_WORD = re.compile("[a-z0-9]+")
# Korean has spaces, but joins particles to its words.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_RUN = regex.compile(rf"(?V1)([[{_UNSPACED}]&&[\p{{L}}\p{{M}}]]+)|([[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+|\p{{N}}+)")
# Normalising takes time by the square of a run of accents, in one call that no other thread can interrupt.
_PIECE_CHARACTERS = 4000
_PIECE = re.compile(rf".{{1,{_PIECE_CHARACTERS}}}(?:\Z|[ \n。，、])|.{{1,{_PIECE_CHARACTERS}}}", re.DOTALL)
_LETTER = regex.compile(r"\X")
# Hebrew and Arabic vowel marks, which most writers leave out, and invisible joiners, hyphens and selectors.
_OPTIONAL_MARKS = re.compile(
    "[\u0591-\u05bd\u05bf\u05c1\u05c2\u0640\u064b-\u065f\u0670\u00ad\u200c\u200d\ufe00-\ufe0f]"
)


def words_in(text: str) -> list[str]:
    """Without case. A run of a script that has no spaces gives each of its letters, and each pair of neighbours."""
    return list(each_word(text))


def each_word(text: str) -> Iterator[str]:
    """Those of `words_in`. A long text is read in pieces, which end between words wherever it has any break."""
    if len(text) <= _PIECE_CHARACTERS:
        return iter(_words_of_piece(text))
    return (word for piece in until_cancelled(_PIECE.finditer(text)) for word in _words_of_piece(piece[0]))


def _words_of_piece(text: str) -> list[str]:
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    folded = unicodedata.normalize("NFKC", text).replace("İ", "i").casefold()
    words = []
    for unspaced, spaced in _RUN.findall(_OPTIONAL_MARKS.sub("", folded)):
        if spaced:
            words.append(spaced)
        else:
            letters = _LETTER.findall(unspaced)
            words += [*letters, *map(str.__add__, letters, letters[1:])]
    return words
