"""What tells one program from another, so that results are reused only for the agent that made them."""

import os
import shlex
from contextlib import suppress
from pathlib import Path

from afm.core.records import digest_of
from afm.recipe.program import ProgramSpec
from afm.runtime.files.transfer import sha256_of

# Any other file that a command names may be one that it writes, such as a log.
_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")
_NOT_SOURCE = ("__pycache__", "node_modules")


def program_digest(spec: ProgramSpec) -> str:
    """Files count by their contents, wherever they lie. A gate may run where they do not."""
    settings = spec.model_dump(mode="json", exclude_defaults=True, exclude={"folder", "files"})
    return digest_of(settings, [sha256_of(file) for file in (*_scripts(spec), *_listed_files(spec))])


def _scripts(spec: ProgramSpec) -> list[Path]:
    words = list(spec.arguments)
    if isinstance(spec.command, str):
        with suppress(ValueError):  # The shell will say what is wrong with it.
            words = shlex.split(spec.command)
    named = ((spec.folder or Path()) / word for word in words if word.endswith(_SCRIPTS))
    return list(filter(os.path.isfile, named))  # Path's own raises for a word that is too long to be a name.


def _listed_files(spec: ProgramSpec) -> list[Path]:
    found: list[Path] = []
    for path in spec.files:
        inside = (file for file in sorted(path.rglob("*")) if file.is_file() and _is_source(file.relative_to(path)))
        found += inside if path.is_dir() else [path] * path.is_file()
    return found


def _is_source(file: Path) -> bool:
    return not any(part.startswith(".") or part in _NOT_SOURCE for part in file.parts)
