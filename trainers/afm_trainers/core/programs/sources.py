"""Finds a command's code without running it: the scripts that it names, and the modules beside them that they import.

Installed packages are not followed, so an upgrade repeats no stage.
"""

import ast
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise, product
from pathlib import Path

from afm.recipe.program import ProgramSpec

# Any other file that a command names may be one that it writes, such as a log.
_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")
_PARSED_BYTES = 2**20
_MOST_FOLDERS = 32
_PYTHON_SHEBANG = re.compile(rb"#!.*python")
_SHELL_SHEBANG = re.compile(rb"#!.*sh\b")
_FOLDER_IN_A_VARIABLE = re.compile(r"^\$[^/]*/")


def sources_of(spec: ProgramSpec) -> list[Path]:
    """In the order in which they are found. Which `cd` holds where is not known, so a name is tried in each folder."""
    start = spec.folder or Path()
    folders = [start, *(start / one for one in spec.env.get("PYTHONPATH", "").split(os.pathsep) if one)]
    found: dict[str, Path] = {}
    waiting = list(_named_by(spec.arguments, folders))
    for file in waiting:  # It grows meanwhile.
        if (real := os.path.realpath(file)) in found:
            continue
        found[real], text = file, _start_of(file).partition(b"\0")[0]
        if file.suffix == ".py" or _PYTHON_SHEBANG.match(text):
            waiting += _imported_by(Path(real), text, folders)
        elif file.suffix == ".sh" or text.startswith(b"#!"):
            waiting += _named_by(os.fsdecode(text).splitlines(), [*folders, file.parent])
    return list(found.values())


def shell_scripts_with_crlf(spec: ProgramSpec) -> list[Path]:
    """A shell takes the carriage return for a part of the last word, and then says only that it is not found."""
    first_lines = ((file, _start_of(file, 1024).partition(b"\n")[0]) for file in sources_of(spec))
    return [
        file
        for file, line in first_lines
        if line.endswith(b"\r") and (file.suffix == ".sh" or _SHELL_SHEBANG.match(line))
    ]


def _named_by(lines: Sequence[str], folders: list[Path]) -> Iterator[Path]:
    """It adds the folders that the lines change to."""
    for before, word in pairwise(["", *(word for line in lines for word in _words(line))]):
        name = os.path.expanduser(_FOLDER_IN_A_VARIABLE.sub("", word))  # noqa: PTH111
        if before == "cd":
            folders += list(filter(os.path.isdir, (one / name for one in folders)))
            del folders[_MOST_FOLDERS:]
        elif before == "-m":
            yield from _modules([*word.split("."), "__main__"], folders)
        else:
            # Path's own test raises for a word that is too long to be a name.
            files = filter(os.path.isfile, (folder / name for folder in folders))
            yield from (file for file in files if word.endswith(_SCRIPTS) or _start_of(file, 2) == b"#!")


def _words(line: str) -> Iterator[str]:
    """A word may be a name with a space in it, or a line for another shell."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words = [line]
    with suppress(ValueError):  # The shell will say what is wrong with it.
        words = list(lexer)
    yield line
    for word in words:
        yield from _words(word) if len(word) < len(line) else ()


def _imported_by(file: Path, text: bytes, folders: list[Path]) -> Iterator[Path]:
    try:
        nodes = list(ast.walk(ast.parse(text, file)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return
    beside = [file.parent, *folders]
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _modules(alias.name.split("."), beside)
        elif isinstance(node, ast.ImportFrom):
            roots = file.parents[node.level - 1 : node.level] if node.level else beside
            for alias in node.names:
                yield from _modules([*filter(None, (node.module or "").split(".")), alias.name], roots)


def _modules(parts: Sequence[str], roots: Sequence[Path]) -> Iterator[Path]:
    """The files that importing the name runs, with those of the packages above it."""
    for root, depth in product(roots, range(1, len(parts) + 1)):
        stem = root.joinpath(*parts[:depth])
        yield from filter(os.path.isfile, (Path(f"{stem}.py"), stem / "__init__.py"))


def _start_of(file: Path, size: int = _PARSED_BYTES) -> bytes:
    with suppress(OSError), file.open("rb") as opened:
        return opened.read(size)
    return b""
