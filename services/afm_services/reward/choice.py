"""Which option of a multiple-choice question a reply picks. A reply that offers two picks none."""

import re
import string
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

# A pick is read from this many characters, so the work on a long reply is a few scans.
_WINDOW = 2000
_LAST_STATEMENTS = 20

_OPTION = re.compile(r"^[ \t]*\(?([A-Z])[.):][ \t]+(\S.*)", re.MULTILINE)
_LABEL = re.compile(r"\b([A-Z])[.):]")
_HALF_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    {"。": ".", "、": ",", "‘": "'", "’": "'", "“": '"', "”": '"', "−": "-", "\r": " "}
)
_BOX = re.compile(r"\\(?:boxed|fbox)\b ?|<answer>|^####(?= ?\(?[A-Z]\b)", re.MULTILINE)
_MARKUP = re.compile(
    r"\\(?:text\w{0,2}|math\w{2,3}|mbox|bf|rm|left|right|displaystyle|operatorname)\b|\\[()\[\]]|\\(?=[{}$%])"
    r'|</?(?:answer|b|strong|em|p)>|[{}$`"]|<(?=[A-Z]>)|(?<=<[A-Z])>|\*\*|__|(?<!\w)[*_]|[*_](?!\w)|^[#>]+|^- ',
    re.MULTILINE,
)
_SPACE = re.compile(r"(?:[^\S\n]|\\[,;: ]|\\q?quad)+")
_ALL_BUT = re.compile(r"\b(?:all|any|anything|everything) but\b", re.IGNORECASE)
_EXPLANATION = re.compile(
    r"^ ?(?:explanation|reasoning|(?:here(?:'s| is) )?why\b.{0,60}):", re.IGNORECASE | re.MULTILINE
)
_BOXED = "\N{BALLOT BOX}"
_STATEMENT = re.compile(
    rf"{_BOXED}|(?:final )?\b(?:answer|ans|(?:correct|right|best|final|my) (?:option|choice|letter|one|statement))"
    r"(?: (?:to|for) [^.:\n]{1,40}?| here| choice| letter)?"
    r"(?: (?:is|would be|should be|must be|will be|seems to be)\b| ?[:=\n-]|(?= \(?(?-i:[A-Z])\b))"
    r"|^(?:option|choice|letter) ?:|\bI(?:'d|'ll| would| will)? (?:choose|pick|select|go with|say)\b"
    r"|(?:答案|选项|故选|应选)(?:应该)?[是为]?",
    re.IGNORECASE | re.MULTILINE,
)
_FILLER = re.compile(
    r"(?:[\s:,=>→✅'-](?!\d)|[\s:=]|(?:so|thus|therefore|hence|then|clearly|definitely|probably|most likely|likely"
    r"|actually|I think|I believe|it is|it's|(?:the )?(?:option|choice|letter))\b)*",
    re.IGNORECASE,
)
_CONCLUSION = re.compile(
    r"\b(?:is|are|be|it's|so|thus|therefore|hence|to|with|matches|leaves)\b|[:=→]|(?=\([A-Z]\)|\b(?:option|choice) )",
    re.IGNORECASE,
)
_LETTER = re.compile(r"[(\[]?([A-Z](?![A-Za-z0-9+°]|'[a-z]|[-.][a-z])|[a-z](?=[)\]:]|\.(?!\w)| ?(?:\n|$)))[)\]']?")
# "A" and "I" are also words.
_WORD_AFTER = r" (?!(?:is|was|if|or|and|because|since|as|seems|looks|could|might|may|too|also|but|which)\b)[a-z0-9]"
_AS_A_WORD = re.compile(rf"A{_WORD_AFTER}|I (?!(?:is|or|and|because|since)\b)[a-z]")
_MENTION = re.compile(
    r"(?<![A-Za-z0-9°'-])[A-Z](?![A-Za-z0-9'])|(?<=\()[a-z](?=\))|(?<![\w'.])[a-z](?= ?(?:[,/)]|$))|(?<=[A-Z]-)[A-Z]\b"
)
_JOINING = r"[\W_]|或者?|和|\b(?:or|and|either|both|also|plus|too|as well as|to|through|then|vs|options?|choices?)\b"
_ONLY_JOINING = re.compile(rf"(?:{_JOINING})*+", re.IGNORECASE)
_DOUBT = re.compile(
    r"\b(?:or|either|maybe|perhaps|possibl[ey]|could|might|may|can|alternative(?:ly)?|arguably|otherwise|else|unless"
    r"|equally|too|as well|also|both|if not)\b|或",
    re.IGNORECASE,
)
_APPROVAL = r"\b(?:correct|right|true|valid|acceptable|plausible|possible|likely|works?|fits?|answers?)\b"
_SMALL_TALK = r"\b(?:it's|it|is|are|be|would|the|an?|even|well|just|as|I|think|guess|say|however|yet)\b"
_EMPTY_WORDS = re.compile(rf"(?:{_DOUBT.pattern}|{_JOINING}|{_APPROVAL}|{_SMALL_TALK})*+", re.IGNORECASE)
_AN_OPTION = "\N{BALLOT BOX WITH CHECK}"
_DENIAL = re.compile(
    r"(?<!if )\b(?:not|no|never|neither|nor|cannot|wrong|incorrect|false|invalid|unlike|than|except|eliminat\w+"
    r"|exclud\w+|rul\w+ out|fails?|too \w+)\b|n't\b|不|错",
    re.IGNORECASE,
)
_DENIED = re.compile(
    r" ?(?:(?:is|was|seems) (?:wrong|incorrect|false|not (?:correct|right|the))|isn't|can(?:no|')t be)"
)
_ANOTHER_LETTER = re.compile(r"(?:[ ,/&(]|\b(?:or|and|maybe)\b){0,9}(?:[,/&]|\b(?:or|and)) ?\(?([A-Z])\)?(?:$|[\n.])")
_SECOND_THOUGHT = re.compile(r"(?:Wait|Actually|No|Sorry|Correction|On second thoughts?)[,:].*\b[A-Z]\b")
_APPROVED = re.compile(r" ?(?:is|seems) (?:the )?(?:correct|right|best|answer|true)\b")
_AFTER_AN_OPTION = re.compile(r" ?(?:$|[\n.,;(]|(?:or|and|because|since|is (?:the )?(?:correct|answer))\b)")
_SENTENCE_END = re.compile(r"\n|(?<=[.!?])(?<!\b[A-Z]\.) ")
_CLAUSE_END = re.compile(r"(?m)\n|;|(?<!^[A-Z])[.!?] |\b(?:but|because|since|although|though|while|whereas)\b")


def picks_an_answer(question: str, prediction: str, answers: Sequence[str]) -> bool | None:
    """None if no accepted answer is an option."""
    parser = _ChoiceParser(_options_in(question))
    accepted = {parser.pick(answer[:_WINDOW]) for answer in answers} - {None}
    return parser.pick(prediction) in accepted if accepted else None


def picked_letter(question: str, reply: str) -> str | None:
    return _ChoiceParser(_options_in(question)).pick(reply)


def _options_in(question: str) -> dict[str, str]:
    """The last list that counts from A. An earlier one is a worked example."""
    options: dict[str, str] = {}
    for line in _OPTION.finditer(question):
        if line[1] == "A":
            options = {}
        if ord(line[1]) - ord("A") == len(options):
            options[line[1]] = line[2][:_WINDOW]
    return {letter: _plain(text).removesuffix(".") for letter, text in options.items()} if len(options) > 1 else {}


def _plain(text: str) -> str:
    boxed = _BOX.sub(_BOXED, text.translate(_HALF_WIDTH).replace(r"\dfrac", r"\frac").replace("}{", "/"))
    return _SPACE.sub(" ", _ALL_BUT.sub("except", _MARKUP.sub("", boxed))).replace(" \n", "\n").strip()


class _ChoiceParser:
    def __init__(self, options: Mapping[str, str]) -> None:
        self._options = options
        self._letters = set(options or string.ascii_uppercase)

    def pick(self, reply: str) -> str | None:
        """The last answer that it states, else the one that it closes with, else the one that it opens with."""
        text = _plain(reply.rpartition("</think>")[2].partition("<think>")[0])
        if statements := self._statements(text):
            return self._stated(text, statements)
        opening = self._opening(text[:_WINDOW])
        if opening and not opening[1].strip(" ."):
            return opening[0]
        *earlier, last = _SENTENCE_END.split(text[-_WINDOW:])
        if closing := self._closing(last):
            rivals = {self._closing(one) for one in earlier[-1:] if _APPROVED.search(one) and _APPROVED.search(last)}
            is_hedged = rivals - {closing, None} or self._offers_another("\n".join([*earlier[-1:], last]), closing)
            return None if is_hedged else closing
        if not opening:
            return self._quoted(text[-_WINDOW:]) or (None if earlier else self._subject(last))
        after = _EXPLANATION.split(opening[1])[0].split("\n")[1:]
        lines = [line for line in after if _OPTION.match(line) and not _DENIAL.search(line)]
        return None if lines else self._unhedged(*opening)

    def _statements(self, text: str) -> list[tuple[re.Match[str], str, str]]:
        marks = deque(_STATEMENT.finditer(text), _LAST_STATEMENTS)
        read = [(mark, self._opening(text[mark.end() : mark.end() + _WINDOW])) for mark in marks]
        # A box that holds no option, or a stated letter that is none, takes back what came before it.
        unread = (mark for mark, opening in read if not opening)
        withdrawn = max((mark.end() for mark in unread if mark[0] == _BOXED or _states_a_letter(text, mark)), default=0)
        if withdrawn and not any(opening for mark, opening in read if mark.end() > withdrawn):
            return [(marks[-1], "", text[withdrawn : withdrawn + _WINDOW])]
        return [(mark, *opening) for mark, opening in read if opening]

    def _stated(self, text: str, statements: Sequence[tuple[re.Match[str], str, str]]) -> str | None:
        """A later statement corrects an earlier one, unless it is only set beside it."""
        mark, letter, rest = statements[-1]
        runs = [list(run) for _, run in groupby(statements, lambda statement: statement[1])]
        if len(runs) > 1 and not mark[0].lower().startswith("final"):
            since = text[runs[-2][-1][0].end() : runs[-1][0][0].start()][-_WINDOW:]
            between = re.sub(r"(?i)\bthe\b", "", self._without_options(since)[0])
            is_doubted = _DOUBT.search(_SENTENCE_END.split(since)[-1]) and not _DENIAL.search(since)
            if is_doubted or _ONLY_JOINING.fullmatch(between):
                return None
        lead = _CLAUSE_END.split(text[max(0, mark.start() - _WINDOW) : mark.start()])[-1]
        if re.search(r"(?:\bnot|\bwrong|\bincorrect|n't (?:think|believe)(?: the)?) ?$", lead):
            return None
        if re.search(r"(?:\bor|\band|/) ?$", lead) and self._without_options(lead)[1] - {letter}:
            return None
        last = _SENTENCE_END.split(rest)[-1]
        if _SECOND_THOUGHT.match(last) and (correction := self._closing(last)):
            return correction
        return self._unhedged(letter, rest) if letter else None

    def _opening(self, text: str) -> tuple[str, str] | None:
        """The option that the text starts with, and what follows it."""
        bare = text.lstrip(f" :\n{_BOXED}")
        for start in (bare, bare[_end_of(_FILLER, bare) :].lstrip(_BOXED)):
            named, found = self._named(start), _LETTER.match(start)
            letter = found[1].upper() if found and not _AS_A_WORD.match(start) else ""
            is_only_a_letter = named and found and letter in self._letters and len(named[1]) >= len(start) - found.end()
            if named and not is_only_a_letter and _AFTER_AN_OPTION.match(named[1]):
                return named
            if found and letter in self._letters:
                return letter, start[found.end() :]
        return None

    def _named(self, text: str) -> tuple[str, str] | None:
        """The one option whose own words the text starts with. The longest counts, and case only breaks a tie."""
        fits = [
            (len(words), text.startswith(words), letter)
            for letter, words in self._options.items()
            if words and text[: len(words)].lower() == words.lower() and not re.match(r"\w|[.,/]\d", text[len(words) :])
        ]
        best = [fit for fit in fits if fit[:2] == max(fits)[:2]]
        return (best[0][2], text[best[0][0] :]) if len(best) == 1 else None

    def _closing(self, sentence: str) -> str | None:
        """As in "So it is D", "…which is nitrogen (D)" and "D is correct"."""
        clause = _CLAUSE_END.split(re.sub(r"\b([A-Z])\. ", r"\1) ", sentence))[-1]
        for start in [0, *(mark.end() for mark in _CONCLUSION.finditer(clause))][-_LAST_STATEMENTS:]:
            if (opening := self._opening(clause[start:])) and not _DENIAL.search(clause[:start].rpartition(",")[2]):
                letter, rest = opening
                remainder, mentioned = self._without_options(rest)
                if _APPROVED.match(rest) or (mentioned <= {letter} and not remainder.strip(" .!():,-")):
                    return self._unhedged(letter, rest)
        return None

    def _quoted(self, text: str) -> str | None:
        """As in "The commonest is D. Nitrogen, at 78%", where no other option is given by its letter."""
        labels = [found for found in _LABEL.finditer(text) if found[1] in self._letters]
        if len(labels) != 1 or not (named := self._named(text[labels[0].end() :].lstrip())):
            return None
        lead = _SENTENCE_END.split(text[: labels[0].start()].rstrip())[-1]
        is_stated = re.search(r"\b(?:is|are)\b:? ?\(?$", lead) and not (_DENIAL.search(lead) or _DOUBT.search(lead))
        is_upheld = named[0] == labels[0][1] and not _DENIAL.search(_SENTENCE_END.split(named[1])[0])
        return self._unhedged(*named) if is_stated and is_upheld else None

    def _subject(self, sentence: str) -> str | None:
        """As in "Nitrogen is the commonest", where that is the whole reply."""
        letter, rest = self._named(sentence) or (None, "")
        is_about_it = re.match(r" (?:is|are) the\b", rest) and not _DENIAL.search(rest)
        return letter if is_about_it and not self._without_options(rest)[1] else None

    def _unhedged(self, letter: str, rest: str) -> str | None:
        label, own = rest.lstrip(" .:)(,-"), self._options.get(letter, "")
        named = self._named(label)
        if named and named[0] != letter and not named[1].partition("\n")[0].strip(" .)"):
            return None
        if own and label.lower().startswith(own.lower()):
            rest = label[len(own) :]
        if (other := _ANOTHER_LETTER.match(rest)) and other[1] != letter:  # Even one that is no option.
            return None
        return None if _DENIED.match(rest) or self._offers_another(rest.lstrip("-"), letter) else letter

    def _offers_another(self, text: str, letter: str) -> bool:
        """Another option may be discussed or ruled out. It may not be listed, or held open."""
        for clause in _clauses(_EXPLANATION.split(text)[0]):
            remainder, mentioned = self._without_options(clause)
            if mentioned - {letter} and not _DENIAL.search(remainder):
                start = remainder[: _end_of(_EMPTY_WORDS, remainder)]
                before, found, after = start.partition(_AN_OPTION)
                is_approved = start == remainder or re.search(_APPROVAL, after)
                is_listed = _ONLY_JOINING.fullmatch(remainder) or f", {_AN_OPTION} if " in remainder
                if is_listed or (found and _DOUBT.search(start if is_approved else before)):
                    return True
        return False

    def _without_options(self, text: str) -> tuple[str, set[str]]:
        """The rest of the text, and the options that it mentions by their words or their letters."""
        mentioned: set[str] = set()
        for letter, words in sorted(self._options.items(), key=lambda option: -len(option[1])):
            if words and words.lower() in text.lower() and words.upper() not in self._letters:
                text, count = re.subn(rf"(?i)(?<![\w.]){re.escape(words)}(?!\w|\.\d)", _AN_OPTION, text)
                mentioned.update([letter] if count else [])

        def take(found: re.Match[str]) -> str:
            if found[0].upper() not in self._letters or _AS_A_WORD.match(text, found.start()):
                return found[0]
            mentioned.add(found[0].upper())
            return _AN_OPTION

        return _MENTION.sub(take, text), mentioned


def _states_a_letter(text: str, mark: re.Match[str]) -> bool:
    rest = text[mark.end() : mark.end() + _WINDOW]
    rest = rest[_end_of(_FILLER, rest) :]
    found = _LETTER.match(rest)
    return bool(found and (found[0].endswith(")") or _AFTER_AN_OPTION.match(rest, found.end())))


def _clauses(text: str) -> Iterator[str]:
    """A denial covers what follows it, so "A or B, not C" is two clauses."""
    for clause in _CLAUSE_END.split(text):
        yield from re.split(r"(?=, (?:and )?not\b)", clause)


def _end_of(pattern: re.Pattern[str], text: str) -> int:
    found = pattern.match(text)
    return found.end() if found else 0
