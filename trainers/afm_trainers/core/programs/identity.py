"""What tells one program from another, so that results are reused only for the agent that made them."""

import asyncio
import os
from collections.abc import Iterator
from pathlib import Path

from afm.core.errors import InvalidInput
from afm.core.records import digest_of
from afm.recipe.program import ProgramSpec
from afm.runtime.files.transfer import sha256_of
from afm_trainers.core.programs.sources import sources_of

MAX_LISTED_FILES = 10_000
MAX_LISTED_BYTES = 256 * 2**20

_NOT_SOURCE = ("__pycache__", "node_modules")
_MARKS_OF_A_VIRTUAL_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}


def program_digest(spec: ProgramSpec) -> str:
    """Files count by their names and contents, wherever their folder lies. One that is missing is left out."""
    settings = spec.model_dump(mode="json", exclude_defaults=True, exclude={"folder", "files"})
    files = [*((file.name, file) for file in sources_of(spec)), *_listed_files(spec)]
    try:
        return digest_of(settings, [(name, sha256_of(file)) for name, file in files])
    except OSError as error:
        raise InvalidInput(f"The program's code cannot be read: {error.filename}: {error.strerror}") from None


async def agent_digest(spec: ProgramSpec | None) -> str:
    """Blank for the agent loop."""
    return await asyncio.to_thread(program_digest, spec) if spec else ""


def _listed_files(spec: ProgramSpec) -> list[tuple[str, Path]]:
    found, size = [], 0
    for path in spec.files:
        for file in filter(os.path.isfile, _walk(path) if path.is_dir() else [path]):
            found.append((file.name if file == path else str(file.relative_to(path)), file))
            size += file.stat().st_size
            if len(found) > MAX_LISTED_FILES or size > MAX_LISTED_BYTES:
                raise InvalidInput(
                    f"With {path}, the program's `files` hold over {MAX_LISTED_FILES:,} files or "
                    f"{MAX_LISTED_BYTES // 2**20} MiB. List only the agent's code"
                )
    return found


def _walk(top: Path) -> Iterator[Path]:
    """It does not enter what it leaves out."""
    for folder, folders, files in os.walk(top):
        if _MARKS_OF_A_VIRTUAL_ENVIRONMENT & {*folders, *files}:
            folders.clear()
        else:
            folders[:] = sorted(filter(_is_source, folders))
            yield from (Path(folder, name) for name in sorted(filter(_is_source, files)))


def _is_source(name: str) -> bool:
    return not (name.startswith(".") or name.endswith(".log") or name in _NOT_SOURCE)
