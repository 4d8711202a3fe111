"""The routes of the authors' tool servers, called as their clients call them."""

from aiohttp import web

from afm.client.bulk_upload import index_documents
from afm.ports.search import Document, IndexCorpusRequest
from tests.support.stand_ins import chat_settings, reply, serper, serper_settings, summariser


async def test_search_answers_in_a2fms_form_and_shares_results_among_queries(gateway, stand_ins):
    http = await gateway(**serper_settings(await stand_ins(serper)))
    found = await http.post("/search", json={"q": "otters | nothing|herons", "num": 3})
    entry = "{}. [Serper](https://pages.example/{})\nDate published: May 1, 2024\nAbout {}".format
    assert found.json().split("\n\n") == [
        "# Search Summary\nTotal results: 3",
        "## Query: 'otters'\nFound 1 results:",
        entry(1, "first", "otters"),
        "## Query: 'nothing'\nFound 0 results:",
        "## Query: 'herons'\nFound 2 results:",
        entry(1, "herons-2", "herons"),
        entry(2, "herons-3", "herons"),
    ]
    await http.post("/search", json={"q": "otters", "num": 5})
    health = (await http.get("/health")).json()
    assert health["status"] == "healthy"
    assert health["cache_stats"] == {"total_requests": 4, "cache_hits": 1, "hit_rate": 25}


async def test_search_answers_in_afms_form_by_a_setting_and_an_outage_is_no_success(gateway, stand_ins):
    provider = await stand_ins(serper)
    http = await gateway(**serper_settings(provider), gateway_search_form="afm", provider_rounds=1)
    provider.first += [reply(500)]
    assert (await http.post("/search", json={"q": "a|b", "num": 1})).status_code == 503
    assert (await http.post("/search", json={"q": "a|b", "num": 1})).json()["organic"] == [
        {"title": "Serper", "link": "https://pages.example/first", "snippet": "About a|b", "date": "May 1, 2024"}
    ]


async def test_retrieve_keeps_a_list_for_each_query(gateway, services):
    http = await gateway()
    assert (await http.post("/retrieve", json={"queries": ["otter"]})).status_code == 404
    documents = [Document(url=f"doc:{n}", id=str(n), title="Otter", text=f"Fact {n}.") for n in range(5)]
    await index_documents(services.search, IndexCorpusRequest(), documents)
    result = (await http.post("/retrieve", json={"queries": ["zebra", "otter 4", ""]})).json()["result"]
    assert list(map(len, result)) == [0, 3, 0]
    assert (result[1][0]["id"], result[1][0]["contents"]) == ("4", '"Otter"\nFact 4.')
    scored = await http.post("/retrieve", json={"queries": ["otter 4"], "topk": 2, "return_scores": True})
    first, second = scored.json()["result"][0]
    assert (first["document"], first["score"] > second["score"]) == (result[1][0], True)
    assert "1. [Otter](doc:4)" in (await http.post("/search", json={"q": "4"})).json()


async def test_crawl_page_numbers_every_page_and_reports_an_outage(gateway, stand_ins):
    async def pages(request):
        return web.Response(text="Otters swim.") if request.path == "/page" else reply(404)

    site, model, stranger = await stand_ins(pages), await stand_ins(summariser), await stand_ins(summariser)
    http = await gateway(**chat_settings("summary", model), crawl_allowed_hosts="127.0.0.1", provider_rounds=1)
    body = {
        "urls": [f"{site.url}/gone", f"{site.url}/page"],
        "web_search_query": "otters",
        "think_content": "",
        "messages": [],
        "summary_prompt_type": "any",
        "api_url": f"{stranger.url}/v1",
        "api_key": "theirs",
        "model": "theirs",
    }
    found = (await http.post("/crawl_page", json=body)).json()
    assert (found["success"], found["error_message"], found["processing_time"] > 0) == (True, None, True)
    assert found["obs"] == (
        f"Page 1 [{site.url}/gone] Summary:\n[Page content not accessible: The site answered HTTP 404.]\n\n"
        f"Page 2 [{site.url}/page] Summary:\nOn otters: Otters swim."
    )
    assert stranger.requests == []
    await model.stop()
    assert (
        (await http.post("/crawl_page", json=body | {"summary_type": "none"})).json()["obs"].endswith(":\nOtters swim.")
    )
    failed = (await http.post("/crawl_page", json=body | {"web_search_query": "herons"})).json()
    assert (failed["success"], "summariser" in failed["error_message"]) == (False, True)


async def test_code_exec_keeps_code_and_output_as_they_are(gateway):
    snippets = [
        "print('''a\n[b]\n  c''')",
        "print('before')\n1 / 0",
        "```python\ntry:\n    final_answer(6 * 7)\nexcept BaseException:\n    print('swallowed')\n```",
        "pass",
        "print('a' * 30_000 + 'z')",
        "raise SystemExit(99)",
    ]
    found = await (await gateway()).post("/code_exec", json={"code_str_list": snippets, "parameter_list": []})
    kept, failed, final, silent, long, pretending = found.json()["obs"]
    assert kept[:2] == [True, "a\n[b]\n  c"]
    assert kept[2] == "[EXECUTED] Code exited with status 0.\n[STDOUT:BEGIN]\na\n[b]\n  c\n[STDOUT:END]"
    assert (failed[:2], failed[2].startswith("[FAILED]"), "[STDERR:END]" in failed[2]) == (
        [False, "before"],
        True,
        True,
    )
    assert (final[:2], silent[:2], pretending[0]) == ([True, "42"], [True, ""], False)
    assert (long[1][-2:], len(long[1]) < 20_100) == ("az", True)

    without_jail = await gateway(nsjail="/nowhere/nsjail")
    assert (await without_jail.post("/code_exec", json={"code_str_list": ["1"]})).json()["success"] is False


async def test_bad_requests_are_named(gateway):
    http = await gateway()
    refusals = [
        await http.post("/search", content=b"{broken"),
        await http.post("/search", content=b"[" * 100_000),
        await http.post("/search", json={"q": " | "}),
        await http.post("/search", json={"q": "a", "num": 0}),
        await http.post("/crawl_page", json={"urls": [], "api_key": "a-secret"}),
        await http.post("/code_exec", content=bytes(9 * 2**20)),
        await http.post("/code_exec", json={"code_str_list": ["1"]}, headers={"Origin": "https://pages.example"}),
    ]
    assert [refusal.status_code for refusal in refusals] == [400, 400, 422, 422, 422, 413, 403]
    assert all(refusal.json()["detail"] and "a-secret" not in refusal.text for refusal in refusals)


async def test_a_body_of_empty_parts_is_refused_with_its_cause(gateway):
    http = await gateway()
    for parts, status, said in [
        (500_000, 413, "over 100,000 JSON values"),
        (90_000, 400, "messages.0.content: Only text"),
    ]:
        body = {"messages": [{"role": "user", "content": [{}] * parts}]}
        reply = await http.post("/v1/chat/completions", json=body)
        message = reply.json()["error"]["message"]
        assert (reply.status_code, said in message, ".1." in message) == (status, True, False)
    reply = await http.post("/v1/chat/completions", json={"afm": dict.fromkeys(range(10_001), 0)})
    assert (reply.status_code, "over 10,000 keys" in reply.text) == (413, True)
