"""Reads a corpus: rows, SQuAD layout, or a folder of text documents."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from afm.core.records import validated
from afm.ports.search import MAX_DOCUMENT_CHARACTERS, Document
from afm.readers.row_files import read_rows
from afm.readers.squad import is_squad, squad_documents
from afm.readers.text import open_text

TEXT_SUFFIXES = (".txt", ".md", ".markdown", ".rst")

_QUOTED_TITLE = re.compile(r'"([^\n]{0,500})"\r?\n')  # How the wiki-18 corpus that AFM searches gives it.

logger = logging.getLogger(__name__)


def read_documents(path: Path) -> Iterator[Document]:
    blank = 0
    for document in _documents(path):
        if document.text.strip() or document.title.strip():
            yield document
        else:
            blank += 1
    if blank:
        logger.warning("%s: left out %d documents with no text", path, blank)


def _documents(path: Path) -> Iterator[Document]:
    if path.is_dir():
        yield from _folder_documents(path)
        return
    for number, row in enumerate(read_rows(path, ("text", "contents")), 1):
        if is_squad(row):
            yield from squad_documents(row)
            continue
        title, text = row.first_of("title"), row.required("text", "contents")
        if not title and isinstance(text, str) and (titled := _QUOTED_TITLE.match(text)):
            title, text = titled[1], text[titled.end() :]
        values = {"url": row.first_of("url") or f"doc:{number}", "id": row.first_of("id") or "", "title": title or ""}
        yield validated(Document, {**values, "text": text}, row.place)


def _folder_documents(folder: Path) -> Iterator[Document]:
    others = []
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        if not path.is_file() or any(part.startswith(".") for part in relative.parts):
            continue
        if path.suffix.lower() not in TEXT_SUFFIXES:
            others.append(relative)
            continue
        with open_text(path) as file:
            text = file.read(MAX_DOCUMENT_CHARACTERS + 1)
        yield validated(Document, {"url": f"doc:{quote(bytes(relative))}", "title": path.stem, "text": text}, str(path))
    if others:
        logger.warning(
            "%s: left out %d files, such as %s; only %s are read",
            folder,
            len(others),
            others[0],
            " ".join(TEXT_SUFFIXES),
        )
