"""The SQuAD layout: articles of paragraphs, each with its questions."""

from collections.abc import Iterator
from urllib.parse import quote

from pydantic import ConfigDict

from afm.core.records import Record, validated
from afm.ports.search import Document
from afm.readers.row import Row


class _Layout(Record):
    model_config = ConfigDict(extra="ignore")


class _Answer(_Layout):
    text: str


class _Question(_Layout):
    id: str = ""
    question: str
    answers: list[_Answer]


class _Paragraph(_Layout):
    context: str
    qas: tuple[_Question, ...] = ()


class _Article(_Layout):
    title: str = ""
    paragraphs: list[_Paragraph]


class _Squad(_Layout):
    data: list[_Article]


def is_squad(row: Row) -> bool:
    articles = row.values.get("data")
    return isinstance(articles, list) and any(isinstance(item, dict) and "paragraphs" in item for item in articles[:1])


def _paragraphs(row: Row) -> Iterator[tuple[str, int, _Paragraph]]:
    """Numbers run on where several entries share a title, so that each paragraph has a URL of its own."""
    counts: dict[str, int] = {}
    for number, article in enumerate(validated(_Squad, row.values, row.place).data, 1):
        title = article.title or f"Article {number}"
        for paragraph in article.paragraphs:
            counts[title] = counts.get(title, 0) + 1
            yield title, counts[title], paragraph


def squad_rows(row: Row) -> Iterator[Row]:
    """One for each question. SQuAD 2's unanswerable ones have no answers."""
    for title, number, paragraph in _paragraphs(row):
        for position, entry in enumerate(paragraph.qas, 1):
            values = {
                "id": entry.id or f"{title}/{number}/{position}",
                "question": entry.question,
                "answers": list(dict.fromkeys(answer.text for answer in entry.answers)),
                "source": title,
            }
            yield Row(f"{row.place}, {title}, paragraph {number}, question {position}", values)


def squad_documents(row: Row) -> Iterator[Document]:
    for title, number, paragraph in _paragraphs(row):
        values = {"url": f"doc:{quote(title)}/{number}", "title": title.replace("_", " "), "text": paragraph.context}
        yield validated(Document, values, f"{row.place}, {title}, paragraph {number}")
