"""Finds the answers that a reply offers side by side, as in "5, or maybe 7". A correction is not a hedge."""

import re
from collections.abc import Iterator

BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_PLACEHOLDER = "\N{BALLOT BOX}"
_DECORATION = re.compile(r"\\(?:text\w{0,2}|mbox)\{([^{}]*+)\}|\\[()\[\],; ]|\\q?quad\b|\\?\$|\*\*")
_VALUE = re.compile(rf"{_PLACEHOLDER}|(?<![^\s(:#])(?=\S{{0,40}}\d)[-\w\\{{}}^/.,%+]{{0,60}}[\w}}%]")
_STATEMENT = re.compile(r"(?:####|\banswer(?: is|:))[\s:]*+$", re.IGNORECASE)

_PUNCTUATION = r"[\s,;:./()?]"
_DOUBT = re.compile(r"\b(?:maybe|perhaps|possibly|could|might|may|alternatively|otherwise)\b", re.IGNORECASE)
_OR = re.compile(r"\bor\b", re.IGNORECASE)
_FILLER = r"\b(?:or|and|but|though|although|however|it's|it|is|be|also|even|else|the|answer)\b|\b[a-z] ?="
_UNIT = r"(?: ++(?!(?:is|was|not|no|but|or)\b)[a-z]++){0,3}"
_LIST_GAP = re.compile(rf"(?:{_PUNCTUATION}|\band\b)*+")
_OR_GAP = re.compile(r"[\s,;.(]++or\s++", re.IGNORECASE)
_HEDGE_GAP = re.compile(rf"{_UNIT}(?:{_PUNCTUATION}|{_DOUBT.pattern}|{_FILLER})*+", re.IGNORECASE)
_STARTS_A_PHRASE = re.compile(r"(?:^|\n|[a-z:#] )\s*+$", re.IGNORECASE)
_ENDS_A_SENTENCE = re.compile(r"[ )]*+(?:$|\n|[.?!](?!\d))")
_ENDS_WITH_A_UNIT = re.compile(rf"(?: ++[a-z]++)?{_ENDS_A_SENTENCE.pattern}|,? (?:if|or)\b")


def boxes_in(text: str) -> Iterator[tuple[int, int, str]]:
    """Each outermost box's start, end and content. One that is never closed is empty."""
    position = 0
    while box := BOX.search(text, position):
        depth, position, content = 1, len(text), ""
        for mark in _BRACE.finditer(text, box.end()):
            depth += {"{": 1, "}": -1}.get(mark[0], 0)
            if not depth:
                position, content = mark.end(), text[box.end() : mark.start()].strip()
                break
        yield box.start(), position, content


def answers_side_by_side(reply: str) -> list[str]:
    """The final answer and those that are offered with it. Empty if it stands alone."""
    text, boxed = _without_boxes(reply.replace(_PLACEHOLDER, " "))
    values, gaps = _VALUE.findall(text), _VALUE.split(text)  # gaps[i] comes before values[i].
    boxes = [index for index, value in enumerate(values) if value == _PLACEHOLDER]
    stated = [index for index, gap in enumerate(gaps[:-1]) if _STATEMENT.search(gap[-40:])]
    first = last = (boxes or stated or [len(values) - 1])[-1]
    while first > 0 and _is_offered(values, gaps, first - 1, beside=first):
        first -= 1
    while 0 <= last < len(values) - 1 and _is_offered(values, gaps, last + 1, beside=last):
        last += 1
    contents = dict(zip(boxes, boxed, strict=True))
    answers = list(dict.fromkeys(contents.get(index, values[index]) for index in range(max(first, 0), last + 1)))
    return answers if len(answers) > 1 else []


def _without_boxes(reply: str) -> tuple[str, list[str]]:
    """The reply as plain text with a placeholder for each box, and the boxes' contents."""
    pieces, contents, position = [], [], 0
    for start, end, content in boxes_in(reply):
        pieces.append(reply[position:start])
        contents.append(content)
        position = end
    plain = (_DECORATION.sub(r" \1 ", piece) for piece in [*pieces, reply[position:]])
    return f" {_PLACEHOLDER} ".join(plain), contents


def _is_offered(values: list[str], gaps: list[str], index: int, *, beside: int) -> bool:
    """Whether a value is an alternative to its neighbour, rather than working, a remark or a change of unit."""
    gap = gaps[max(index, beside)]
    if values[index] == values[beside] == _PLACEHOLDER:
        is_doubted = _DOUBT.search(gap) or _OR.search(gap)
        return bool((_HEDGE_GAP if is_doubted else _LIST_GAP).fullmatch(gap))
    is_doubted = _DOUBT.search(gap) and _HEDGE_GAP.fullmatch(gap)
    # A bare "or" also restates an answer, as in "1/3, or 0.33" and "2 hours, or 120 minutes".
    if not (is_doubted or (_OR_GAP.fullmatch(gap) and re.fullmatch(r"-?\d+", values[index]))):
        return False
    if index < beside:
        is_whole = _STARTS_A_PHRASE.search(gaps[index][-40:]) and (gaps[index].strip() or not index)
        return bool(is_whole) and not re.search(r"[.\n]", gap)
    return bool((_ENDS_WITH_A_UNIT if is_doubted else _ENDS_A_SENTENCE).match(gaps[index + 1]))
