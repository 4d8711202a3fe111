import asyncio

import pytest
import torch
import transformers

from afm.client.bulk_upload import index_documents
from afm.core.errors import Conflict, InvalidInput, NotFound
from afm.ports.crawl import CrawlRequest
from afm.ports.search import Document, IndexCorpusRequest, SearchRequest
from afm.text.passages import most_relevant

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


LANGUAGES = {
    "水獭吃什么": "欧亚水獭主要吃鱼和螃蟹。",
    "カワウソの住処": "カワウソは川の近くに住んでいます。",
    "นากกินอะไร": "นากกินปลาและปูเป็นอาหาร",
    "수달은 무엇을 먹나": "수달이 물고기를 먹는다.",
    "ऊदबिलाव": "ऊदबिलाव मछली खाते हैं।",
    "ثعالب الماء": "تأكل ثَعَالِب الماء السمك.",
    "ВЫДРЫ": "Выдры едят рыбу.",
    "STRASSE": "Der Otter quert die Straße.",
}


async def test_words_are_found_in_any_script(services):
    texts = [
        *LANGUAGES.values(),
        "苍鹭在树上筑巢。",
        "サギは木に巣を作ります。",
        "นกกระสาทำรังบนต้นไม้",
        "बगुले पेड़ पर रहते हैं।",
    ]
    await index_documents(services.search, IndexCorpusRequest(), [Document(url=text, text=text) for text in texts])
    found = {query: (await services.search.search(SearchRequest(query=query))).hits[0].url for query in LANGUAGES}
    assert found == LANGUAGES


async def test_a_corpus_is_stemmed_in_its_own_language(services):
    documents = [Document(url="doc:1", text="Выдры охотятся на рыбу.")]
    for stemmer, found in (("russian", 1), ("none", 0)):
        await index_documents(services.search, IndexCorpusRequest(stemmer=stemmer), documents)
        assert len((await services.search.search(SearchRequest(query="выдра рыбой"))).hits) == found


async def test_dense_and_hybrid_retrieval_find_what_shares_no_word(services, urls_for):
    with pytest.raises(Conflict, match="--dense"):
        await urls_for("otter", retrieval="dense")
    texts = ["The physician cured her patient.", "Volcanoes erupt lava.", "Part XK-4471 weighs one gram. " * 9]
    progress = []
    documents = [Document(url=f"doc:{number}", text=texts[number]) for number in range(3)]
    await index_documents(services.search, IndexCorpusRequest(dense=True), documents, progress.append)
    assert progress == [3, 3]
    query = "a doctor heals sick people"
    assert await urls_for(query, retrieval="bm25") == []
    assert await asyncio.gather(urls_for(query, limit=1), urls_for("4471", limit=1)) == [["doc:0"], ["doc:2"]]

    tokenizer = transformers.AutoTokenizer.from_pretrained("intfloat/e5-small-v2")
    model = transformers.AutoModel.from_pretrained("intfloat/e5-small-v2")

    def plainly(text):
        return model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)

    cosines = [torch.cosine_similarity(plainly(f"query: {query}"), plainly(f"passage: {text}"), 0) for text in texts]
    hits = (await services.search.search(SearchRequest(query=query, retrieval="dense"))).hits
    assert [hit.score for hit in hits] == pytest.approx(sorted(map(float, cosines), reverse=True), abs=1e-3)
