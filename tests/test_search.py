import pytest

from afm.client.batches import index_documents
from afm.errors import InvalidInput, NotFound
from afm.passages import most_relevant
from afm.ports.crawl import CrawlRequest
from afm.ports.search import Document, IndexCorpusRequest, SearchRequest

FILLER = "Nothing much happened that year. " * 30
DOCUMENTS = [
    Document(url="doc:otter", title="Otter", text=f"{FILLER}Otters hunt crabs near Tromsø. {FILLER}"),
    Document(url="doc:heron", title="Heron", text="Herons hunt fish."),
    Document(url="doc:heron", title="Heron", text="They nest in trees."),
]


@pytest.fixture
async def urls_for(services):
    await index_documents(services.search, IndexCorpusRequest(), DOCUMENTS)

    async def search(query, **fields):
        return [hit.url for hit in (await services.search.search(SearchRequest(query=query, **fields))).hits]

    return search


async def test_search_ranks_by_words_whatever_their_form(urls_for):
    assert await urls_for("HUNTING a crab") == ["doc:otter", "doc:heron"]
    assert await urls_for("tromso") == ["doc:otter"]
    assert await urls_for("hunt", limit=1) == ["doc:heron"]
    assert await urls_for("?!") == []


async def test_a_query_is_only_text(urls_for):
    assert await urls_for('url:* AND -fish^2 "(') == ["doc:heron"]


async def test_a_name_follows_the_newest_whole_index_and_an_id_does_not(services, urls_for):
    def broken():
        yield from [Document(url="doc:half", text="hunt")] * 1500
        raise InvalidInput("line 1501 is broken")

    first = await index_documents(services.search, IndexCorpusRequest(), DOCUMENTS[:1])
    await index_documents(services.search, IndexCorpusRequest(), [Document(url="doc:new", text="hunt")])
    with pytest.raises(InvalidInput, match="line 1501"):
        await index_documents(services.search, IndexCorpusRequest(), broken())
    with pytest.raises(InvalidInput, match="no documents"):
        await index_documents(services.search, IndexCorpusRequest(), [])
    assert await urls_for("hunt") == ["doc:new"]
    assert await urls_for("hunt", corpus=first.artifact) == ["doc:otter"]
    with pytest.raises(NotFound):
        await urls_for("hunt", corpus=first.artifact, project="other")


async def test_crawl_returns_each_page_in_order_cut_to_what_bears_on_the_query(services, urls_for):
    request = CrawlRequest(urls=["doc:heron", "doc:none", "doc:otter"], query="what do otters hunt", max_characters=50)
    pages = (await services.crawl.crawl(request)).pages
    assert [(page.text, bool(page.error)) for page in pages] == [
        ("Herons hunt fish.\n\nThey nest in trees.", False),
        ("", True),
        ("Otters hunt crabs near Tromsø.", False),
    ]


def test_passages_keep_their_order_and_their_limit():
    text = "Cats purr. Dogs bark. Birds sing. Fish swim. Cows moo."
    assert most_relevant(text, "cows, cats and fish", 40) == "Cats purr. … Fish swim. Cows moo."
    assert "needle" in most_relevant("hay " * 500 + "needle " + "hay " * 500, "needle", 40)
    assert all(len(most_relevant(text, "dogs", limit)) <= limit for limit in range(1, 60))
