"""Makes untrusted text safe to print, by replacing codes that move a cursor, end a file or reorder a line."""

import re

from pydantic import BaseModel

# Control codes but tab and newline, the codes that set the direction of what follows, and what is no character.
_UNSHOWABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    return _UNSHOWABLE.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r\n", "\n"))


def printable_json(text: str) -> str:
    """JSON with the same values, in which those characters are escapes."""
    return _UNSHOWABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def report_json(report: BaseModel) -> str:
    return printable_json(report.model_dump_json(indent=2))
