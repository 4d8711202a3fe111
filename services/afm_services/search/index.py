"""A corpus as a tantivy index in a folder."""

from collections.abc import Iterable
from pathlib import Path

import tantivy

from afm.ports.search import Document

FORMAT_VERSION = "1"

_WRITER_BYTES = 128_000_000
_ANALYZER_NAME = "words"


def _analyzer() -> tantivy.TextAnalyzer:
    """Part of the stored format: an index must be searched with the analyzer that built it."""
    builder = tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.simple())
    filters = tantivy.Filter
    for step in (filters.remove_long(200), filters.lowercase(), filters.ascii_fold(), filters.stemmer("english")):
        builder = builder.filter(step)
    return builder.build()


class IndexBuilder:
    def __init__(self, folder: Path) -> None:
        schema = tantivy.SchemaBuilder()
        schema.add_text_field("url", stored=True, tokenizer_name="raw", index_option="basic")
        schema.add_bytes_field("document", stored=True)
        schema.add_text_field("words", tokenizer_name=_ANALYZER_NAME, index_option="freq")
        self._folder = folder
        self._index = tantivy.Index(schema.build(), str(folder))
        self._index.register_tokenizer(_ANALYZER_NAME, _analyzer())
        # One thread keeps documents in their order, so ties rank the same way each time.
        self._writer = self._index.writer(_WRITER_BYTES, num_threads=1)
        self.documents = 0

    def add(self, documents: Iterable[Document]) -> None:
        for document in documents:
            entry = tantivy.Document(url=document.url, words=f"{document.title}\n{document.text}")
            entry.add_bytes("document", document.model_dump_json().encode())
            self._writer.add_document(entry)
            self.documents += 1

    def finish(self) -> None:
        self._writer.commit()
        self._writer.wait_merging_threads()
        for lock in self._folder.glob("*.lock"):
            lock.unlink()


class CorpusIndex:
    def __init__(self, folder: Path) -> None:
        index = tantivy.Index.open(str(folder))
        index.config_reader(reload_policy="manual")
        self._schema = index.schema
        self._searcher = index.searcher()

    def search(self, query: str, limit: int) -> list[tuple[float, Document]]:
        """The query is only ever split into words: it does not reach tantivy's query language."""
        words = dict.fromkeys(_analyzer().analyze(query))
        terms = [
            (tantivy.Occur.Should, tantivy.Query.term_query(self._schema, "words", word, "freq")) for word in words
        ]
        return self._best(tantivy.Query.boolean_query(terms), limit)

    def pages_at(self, url: str, limit: int) -> list[Document]:
        return [
            document for _, document in self._best(tantivy.Query.term_query(self._schema, "url", url, "basic"), limit)
        ]

    def _best(self, query: tantivy.Query, limit: int) -> list[tuple[float, Document]]:
        return [
            (score, Document.model_validate_json(self._searcher.doc(address)["document"][0]))
            for score, address in self._searcher.search(query, limit, count=False).hits
        ]
