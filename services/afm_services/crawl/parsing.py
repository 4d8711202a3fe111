"""Reads what a site has sent. This runs in worker processes, because a page can be made to hang a parser."""

import io
from functools import lru_cache

import pypdf
import trafilatura
import webencodings
from protego import Protego

from afm_services.crawl.markup import spell_out

MAX_TEXT_CHARACTERS = 1_000_000
MAX_TITLE_CHARACTERS = 1000

_SNIFFED_BYTES = 1024


def main_text(body: bytes, content_type: str, charset: str) -> dict[str, str]:
    """The fields of a Page: its `title` and `text`, or an `error`."""
    if (b"%PDF-" in body[:_SNIFFED_BYTES] and not content_type.startswith("text/")) or body.startswith(b"%PDF-"):
        try:
            title, text = _from_pdf(body)
        except pypdf.errors.FileNotDecryptedError:
            return {"error": "The PDF needs a password."}
        except MemoryError:
            raise
        except Exception:  # noqa: BLE001  A damaged PDF can make pypdf raise almost anything.
            return {"error": "The PDF is damaged, or too large once unpacked."}
    else:
        content = _decoded(body, charset)
        if "\0" in content[:_SNIFFED_BYTES] or not _may_be_text(content_type):
            return {"error": "The page is a binary file. Only HTML, PDF and text are read."}
        is_html = "html" in content_type or "<html" in content[:_SNIFFED_BYTES].lower()
        title, text = _from_html(content) if is_html else ("", content)
    if not text.strip():
        return {"error": "The page has no text."}
    return {"title": _clean(title[:MAX_TITLE_CHARACTERS]), "text": _clean(text[:MAX_TEXT_CHARACTERS])}


def robots_rule(robots: str, url: str, robot: str) -> tuple[bool, float]:
    """Whether the URL may be fetched, and the seconds to leave between requests."""
    rules = _rules(robots)
    return rules.can_fetch(url, robot), rules.crawl_delay(robot) or 0.0


@lru_cache(64)
def _rules(robots: str) -> Protego:
    return Protego.parse(robots)


def _may_be_text(content_type: str) -> bool:
    return content_type.startswith("text/") or content_type.endswith(("xml", "json", "octet-stream"))


def _decoded(body: bytes, charset: str) -> str:
    """A label means what it does to a browser, for which gb2312 is GBK and iso-8859-1 is Windows-1252."""
    encoding = webencodings.lookup(charset)
    return str(webencodings.decode(body, encoding)[0] if encoding else trafilatura.utils.decode_file(body))


def _from_html(content: str) -> tuple[str, str]:
    tree = trafilatura.load_html(content if "<html" in content[:_SNIFFED_BYTES].lower() else f"<html>{content}</html>")
    if tree is None:
        return "", ""
    title = " ".join((tree.findtext(".//title") or "").split())
    spell_out(tree)
    return title, trafilatura.extract(tree, include_comments=False, favor_recall=True) or ""


def _from_pdf(body: bytes) -> tuple[str, str]:
    reader = pypdf.PdfReader(io.BytesIO(body))
    texts: list[str] = []
    size = 0
    for page in reader.pages:
        texts.append(page.extract_text())
        if (size := size + len(texts[-1])) >= MAX_TEXT_CHARACTERS:
            break
    return str((reader.metadata and reader.metadata.title) or ""), "\n\n".join(texts)


def _clean(text: str) -> str:
    """A PDF can spell half a surrogate pair, which no message can carry."""
    return text.encode(errors="replace").decode().replace("\0", "").strip()
