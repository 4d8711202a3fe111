"""Text in tagged blocks, which every dialect is made of."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

_VERBATIM = ("tool_call", "code")


def block(name: str, body: str) -> str:
    return f"<{name}>\n{body}\n</{name}>"


@dataclass(frozen=True)
class ContextNotes:
    essential: list[str]
    optional: list[str]
    """Oldest first."""


class BlockParser:
    def __init__(self, *names: str) -> None:
        self.tags = tuple(f"<{slash}{name}>" for name in names for slash in ("", "/"))
        self._tag = re.compile(f"<(/?)({'|'.join(names)})>")

    def read(self, text: str) -> tuple[list[tuple[str, str]], bool]:
        """Each closed block's name and body, and whether every tag belonged to one.

        Tags inside a tool call, code or an answer are its text. Elsewhere an opening tag abandons an unclosed block.
        """
        blocks = []
        balanced = True
        opened: re.Match[str] | None = None
        is_verbatim = False
        for tag in self._tag.finditer(text):
            closing, name = bool(tag[1]), tag[2]
            if opened and closing and name == opened[2]:
                blocks.append((name, text[opened.end() : tag.start()].strip()))
                opened = None
            elif not (opened and is_verbatim) or name == opened[2] == "answer":
                balanced = balanced and not closing and not opened
                # An answer that opens inside another block may be only a mention of its tag.
                is_verbatim = not closing and (name in _VERBATIM or (name == "answer" and not opened))
                opened = opened if closing else tag
        return blocks, balanced and not opened

    def notes_in(self, text: str, essential: Sequence[str], optional: str) -> ContextNotes:
        """The latest block of each essential name, and every block of the optional one."""
        blocks = self.read(text)[0]
        latest = dict(blocks)
        return ContextNotes(
            essential=[block(name, latest[name]) for name in essential if name in latest],
            optional=[block(name, body) for name, body in blocks if name == optional],
        )
