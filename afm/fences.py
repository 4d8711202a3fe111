"""Finds the Python in a text that may wrap it in Markdown."""

import re

_FENCE = re.compile(r"^(?:[^`\n]*: *)? {0,3}```[ \t]*([\w+#-]*)[ \t]*\r?\n", re.MULTILINE)
PYTHON_TAGS = ("py", "python", "python3", "py3")


def fenced_blocks(text: str) -> list[tuple[str, str]]:
    """Each block's language and text. Nothing is indented anew."""
    blocks: list[tuple[str, str]] = []
    position = 0
    while opening := _FENCE.search(text, position):
        end = text.find("\n```", opening.end() - 1)
        body = text[opening.end() : end + 1] if end >= 0 else text[opening.end() :].rstrip().removesuffix("```")
        blocks.append((opening[1].lower(), body))
        position = end + 4 if end >= 0 else len(text)
    return blocks


def python_blocks(text: str) -> list[str]:
    """The blocks fenced as Python, else those with no language, else the text as it is."""
    blocks = fenced_blocks(text)
    tagged = [body for tag, body in blocks if tag in PYTHON_TAGS]
    return tagged or [body for tag, body in blocks if not tag] or [text]


def runnable_code(text: str) -> str:
    """A tool call's code. Unless it opens with a fence it is left alone: its strings may hold fences of their own."""
    return "\n".join(python_blocks(text.lstrip())) if text.lstrip().startswith("```") else text
