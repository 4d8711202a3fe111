"""Finds the Python in a text that may wrap it in Markdown, as loosely as models write it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

PYTHON_TAGS = ("py", "python", "python3", "py3")

_MARGIN = re.compile(r"[ \t>]*+(?:(?:[-*+]|\d{1,3}[.)]) ++)?")
_OPENING = re.compile(r"(`{3,}+|~{3,}+)[ \t]*+\{?\.?([\w+#-]*+)[^`]*+")
_AFTER_WORDS = re.compile(r"(?<![`'\"])(`{3,}+)[ \t]*+([\w+#-]*+)\s*+$")
_CLOSING = re.compile(r"([ \t>]*+)(`{3,}+|~{3,}+)")
_AFTER_CODE = re.compile(r"(?<!`)`{3,}+[ \t\r]*+(?:</\w++>\s*+)?$", re.MULTILINE)
_THINKING_ENDS = re.compile(r"</think>(?!['\"])")
_CODE = re.compile(
    r"\s*\n[ \t]|[ \t]{2}|\s*+(?:(?:def|class|import|from|for|while|if|try|with)\b|[@#]|[\w.]++[(\[]|[\w, ]++=)"
)
_PROGRAM = re.compile(
    r"^[ \t]*+(?:def \w++\(|class \w++[:(]|import \w|from [\w.]++ import |return\b|\w++ = lambda\b)"
    r"|\b(?:print|input|write)\(",
    re.MULTILINE,
)
_SPARE_INDENT = 3


@dataclass
class _Block:
    fence: str
    language: str
    indent: int
    lines: list[str] = field(default_factory=list)

    def text(self, closing_indent: int = 0) -> str:
        """Without the margin that it shares with its fences, as in a list. The code's own indentation stays."""
        indents = [len(line) - len(line.lstrip(" \t>")) for line in self.lines if line.strip(" \t\r\n>")]
        margin = min([*indents, max(self.indent, closing_indent)])
        return "".join(line[margin:] or "\n" for line in self.lines)


def fenced_blocks(text: str) -> list[tuple[str, str]]:
    """Each block's language and text."""
    blocks: list[tuple[str, str]] = []
    block = None
    for line in re.findall(r".*\n|.+", text) if "```" in text or "~~~" in text else ():
        if block is None:
            block = _opened_by(line)
        elif (end := _CLOSING.match(line)) and _closes(block, end):
            blocks.append((block.language, block.text(len(end[1]))))
            # A fence with a language opens the next block, though the model left this one open.
            block = _opened_by(line) if line[end.end() :].strip().lower() in (*PYTHON_TAGS, "sh") else None
        else:
            block.lines.append(line)
    if block:
        blocks.append((block.language, _AFTER_CODE.split(block.text(), 1)[0].rstrip()))
    return blocks


def python_blocks(text: str) -> list[str]:
    """The blocks fenced as Python, else those with no language, else the text as it is."""
    return _python_among(fenced_blocks(text)) or [text]


def final_program(reply: str) -> str:
    """The last Python block. One in the model's thinking counts only if no program follows the thinking."""
    answer = _THINKING_ENDS.split(reply)[-1]
    blocks = fenced_blocks(answer)
    # A prompt that ends with an opening fence leaves the model only the closing one to write.
    code, fence, rest = answer.partition("```")
    if fence and not rest.partition("\n")[0].strip() and _CODE.match(code):
        if not rest.count("```") % 2 and not code.rstrip().endswith((":", ".")):
            blocks = [("", code), *(block for block in fenced_blocks(rest) if block[0])]
    elif fence and not rest.strip():
        blocks = [("", code)]
    programs = _programs_among(blocks) or ([] if _CODE.match(answer) else _programs_among(fenced_blocks(reply)))
    return programs[-1] if programs else answer


def runnable_code(text: str) -> str:
    """A tool call's code. Unless it opens with a fence it is left alone: its strings may hold fences of their own."""
    return "\n".join(python_blocks(text)) if text.lstrip().startswith("```") else text


def _python_among(blocks: Sequence[tuple[str, str]]) -> list[str]:
    written = [(tag, body) for tag, body in blocks if body.strip()] or blocks
    return [body for tag, body in written if tag in PYTHON_TAGS] or [body for tag, body in written if not tag]


def _programs_among(blocks: Sequence[tuple[str, str]]) -> list[str]:
    """A block with no language may show a program's output, so one that reads as a program is preferred."""
    likely = [(tag, body) for tag, body in blocks if tag or _reads_as_a_program(body)]
    return _python_among([block for block in likely if block[1].strip()]) or _python_among(blocks)


def _reads_as_a_program(body: str) -> bool:
    return bool(_PROGRAM.search(body)) and not body.lstrip().startswith((">>>", "$ ", "Traceback"))


def _opened_by(line: str) -> _Block | None:
    margin = _MARGIN.match(line)
    indent = margin.end() if margin else 0
    opening = _OPENING.fullmatch(line, indent) or _AFTER_WORDS.search(line)
    return _Block(opening[1], opening[2].lower(), indent) if opening and line.endswith("\n") else None


def _closes(block: _Block, end: re.Match[str]) -> bool:
    """A fence that is indented further is the code's own, as in a docstring."""
    return end[2].startswith(block.fence) and len(end[1]) <= block.indent + _SPARE_INDENT
