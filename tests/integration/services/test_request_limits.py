"""No request, however full or slow, holds up the others."""

import asyncio
import json
import logging
import socket
import threading
from contextlib import asynccontextmanager
from itertools import count
from typing import get_type_hints

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from afm.client.connection import connect
from afm.core import slow_clients
from afm.core.concurrency import in_thread, until_cancelled
from afm.core.errors import InvalidInput
from afm.core.trajectory import Author, Segment, Source, StopReason, Trajectory
from afm.ports.store import PutTrajectoriesRequest
from afm.recipe.loading import read_yaml
from afm.runtime.files.scratch import Scratch
from afm.runtime.grpc import message_limits, protobuf, server
from afm.runtime.grpc.contracts import CONTRACTS
from afm.runtime.grpc.message_limits import MessageSize
from afm.telemetry.prometheus import serving_metrics
from afm.text.passages import most_relevant
from afm.text.words import words_in
from afm_cli.host.embedded import embedded_services
from afm_services.gateway import endpoints
from afm_services.gateway.console import ROUTES
from afm_services.gateway.routes import chat, crawl
from afm_services.gateway.routes import code as code_route
from afm_services.gateway.routes import feedback as feedback_route
from afm_services.gateway.routes import search as search_routes
from afm_services.gateway.server import serve_gateway
from tests.support.postgres import free_port

METHODS = {method.descriptor.name: method for contract in CONTRACTS.values() for method in contract.methods}
POSTED = [
    *ROUTES.values(),
    chat.chat_completions,
    code_route.code_exec,
    crawl.crawl_page,
    feedback_route.feedback,
    search_routes.search,
    search_routes.retrieve,
]
HEAD = b"POST /search HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\n"


def collections_in(schema):
    if isinstance(schema, dict) and schema.get("type") in ("list", "tuple", "dict", "set", "frozenset"):
        yield schema
    for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        yield from collections_in(part)


def test_every_list_and_map_of_every_request_is_checked_only_to_its_first_bad_item():
    found = {}
    for record in {method.request_type for method in METHODS.values()} | {get_type_hints(r)["body"] for r in POSTED}:
        record.model_rebuild()
        found[record.__name__] = [one.get("fail_fast") for one in collections_in(record.__pydantic_core_schema__)]
    assert all(found[name] for name in ("ChatBody", "PutTrajectoriesRequest", "PutMetricsRequest"))
    assert [name for name, flags in found.items() if not all(flags)] == []


def overfull(message, size):
    """For each list and map at any depth, the fields of a message in which it alone is too long."""
    for field in message.fields:
        inner = field.message_type
        if inner and inner.GetOptions().map_entry:
            yield {field.name: dict.fromkeys(map(str, range(size)), inner.fields_by_name["value"].default_value)}
            continue
        if field.is_repeated:
            yield {field.name: [{} if inner else "" if field.type == field.TYPE_STRING else 0] * size}
        for fields in overfull(inner, size) if inner else ():
            yield {field.name: [fields] if field.is_repeated else fields}


def test_every_list_and_map_of_every_rpc_is_bounded_before_it_is_parsed(monkeypatch):
    monkeypatch.setattr(message_limits, "MESSAGE_LIMIT", MessageSize(100, 500, 99))
    monkeypatch.setattr(message_limits, "PART_LIMIT", MessageSize(50, 200, 99))
    cases = [(one, fields) for one in METHODS.values() for fields in overfull(one.descriptor.input_type, 501)]
    assert len(cases) > 30
    for method, fields in cases:
        with pytest.raises(InvalidInput, match=r"^\w+: One \w+ holds at most"):
            method.parse_request(method.request_class(**fields).SerializeToString())


@pytest.mark.parametrize(("numbers", "fits"), [(100, True), (101, False)])
def test_numbers_are_counted_whatever_their_width(monkeypatch, numbers, fits):
    monkeypatch.setattr(message_limits, "PART_LIMIT", MessageSize(50, 200, 99))
    method, segment = METHODS["KeepRequest"], {"token_ids": [2**30] * numbers, "logprobs": [-1.0] * 100}
    message = method.request_class(trajectory={"segments": [segment]})
    if fits:
        assert method.parse_request(message.SerializeToString()) == message
    else:
        with pytest.raises(InvalidInput, match="200 numbers"):
            method.parse_request(message.SerializeToString())


def test_one_trajectory_holds_less_text_than_a_message():
    method, half = METHODS["PutTrajectories"], "a" * 9 * 2**20
    method.parse_request(method.request_class(trajectories=[{"question": half}] * 2).SerializeToString())
    with pytest.raises(InvalidInput, match="answer: One Trajectory holds at most 16,777,216 bytes of text"):
        method.parse_request(
            method.request_class(trajectories=[{"question": half, "answer": half}]).SerializeToString()
        )


def test_a_full_batch_of_long_episodes_is_within_the_limits():
    turn = Segment(author=Author.MODEL, text="a", token_ids=[1000] * 100, logprobs=[-1] * 100, weight_version=1)
    sources = [Source(url="u", title="t")] * 50
    episode = Trajectory(id="a", stop_reason=StopReason.ANSWERED, segments=[turn] * 40, sources=sources)
    method = METHODS["PutTrajectories"]
    data = method.write_request(PutTrajectoriesRequest(trajectories=[episode])).SerializeToString()
    assert len(method.parse_request(data * 1000).trajectories) == 1000


@pytest.mark.parametrize(
    ("item", "message", "most_read"),
    [({}, r"^items\.0\.id: Field required", 2), ({"id": "a", "body": b"a"}, "at most 1000 items", 1002)],
)
def test_no_item_is_read_past_a_lists_limit_or_its_first_error(monkeypatch, item, message, most_read):
    read, convert, method = count(), protobuf.from_message, METHODS["QueueItems"]
    monkeypatch.setattr(protobuf, "from_message", lambda part: (next(read), convert(part))[1])
    with pytest.raises(InvalidInput, match=message):
        method.read_request(method.request_class(job="a" * 64, items=[item] * 5000))
    assert 0 < next(read) <= most_read


@asynccontextmanager
async def served(settings):
    with Scratch.under(settings.home) as scratch:
        async with embedded_services(settings, scratch) as address, serve_gateway(address, 0, settings) as url:
            yield address, int(url.rpartition(":")[2])


async def test_broken_and_missing_messages_get_a_status(settings, monkeypatch):
    async with served(settings) as (address, _), grpc.aio.insecure_channel(address) as channel:
        late = METHODS["DeleteRequests"].request_class(before={"seconds": 2**60}).SerializeToString()
        for data, said in [(late, "before: Must be a time"), (b"\xff" * 300_000, "is no DeleteRequestsRequest")]:
            call = channel.unary_unary(METHODS["DeleteRequests"].path)(data)
            assert (await call.code(), said in await call.details()) == (grpc.StatusCode.INVALID_ARGUMENT, True)
        monkeypatch.setattr(server, "MESSAGE_SECONDS", 0.1)
        silent = channel.stream_stream(METHODS["Ask"].path)()
        assert await silent.code() == grpc.StatusCode.DEADLINE_EXCEEDED


async def test_large_messages_are_converted_off_the_event_loop(settings, monkeypatch):
    threads, check = set(), protobuf.until_cancelled

    def noting(items):
        threads.add(threading.current_thread())
        return check(items)

    async def batch():
        yield PutTrajectoriesRequest(trajectories=[Trajectory(id="a", stop_reason="answered", question="a" * 50_000)])

    async with served(settings) as (address, _), connect(address) as services:
        monkeypatch.setattr(protobuf, "until_cancelled", noting)
        await services.store.put_trajectories(batch())
    assert threads
    assert threading.current_thread() not in threads


JSON = st.recursive(
    st.none() | st.integers() | st.text('a\\",[]{} '),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('a\\",[{'), inner),
)


def values_within(value):
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sum(1 + values_within(part) for part in parts)


@given(st.lists(JSON, min_size=2, max_size=4), st.sampled_from([None, 1]))
def test_a_bodys_values_are_counted_exactly_without_parsing(body, indent):
    data = json.dumps(body, indent=indent).encode()
    with pytest.MonkeyPatch.context() as patch:
        for spare in (0, -1):
            patch.setattr(endpoints, "MAX_BODY_VALUES", values_within(body) + spare)
            assert endpoints._has_too_many_values(data) == bool(spare)


async def reply_to(port, *pieces, pause=0.0):
    """All that the server sends before it hangs up."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        for piece in pieces:
            writer.write(piece)
            await asyncio.sleep(pause)
        return await asyncio.wait_for(reader.read(), 30)
    finally:
        writer.close()


async def test_half_sent_requests_and_silent_connections_are_ended_quietly(settings, monkeypatch, caplog):
    monkeypatch.setattr(slow_clients, "CLIENT_SECONDS", 0.5)
    async with served(settings) as (_, port):
        _, leaving = await asyncio.open_connection("127.0.0.1", port)
        leaving.write(HEAD + b"{")
        leaving.close()
        answered = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"
        silent, headers, body, second = await asyncio.gather(
            reply_to(port), reply_to(port, HEAD[:30]), reply_to(port, HEAD + b"{"), reply_to(port, answered + HEAD[:30])
        )
    assert (silent, headers[:12], body[:12]) == (b"", b"HTTP/1.1 408", b"HTTP/1.1 408")
    assert (second[:12], b"HTTP/1.1 408" in second) == (b"HTTP/1.1 200", True)
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []


async def test_a_body_that_keeps_coming_may_take_longer_but_a_trickle_may_not(settings, monkeypatch):
    monkeypatch.setattr(slow_clients, "CLIENT_SECONDS", 1)
    head = HEAD.replace(b"100", b"150000\r\nConnection: close")
    async with served(settings) as (_, port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(head)
        steady = asyncio.create_task(reply_to(port, head, *[b" " * 10_000] * 15, pause=0.1))
        ended = asyncio.create_task(reader.read(12))
        for _ in range(100):
            writer.write(b" ")
            if (await asyncio.wait([ended], timeout=0.3))[0]:
                break
        writer.close()
        assert (ended.result(), (await steady)[:12]) == (b"HTTP/1.1 408", b"HTTP/1.1 400")


def test_the_metrics_port_hangs_up_on_half_sent_headers(monkeypatch):
    monkeypatch.setattr(slow_clients, "CLIENT_SECONDS", 0.2)
    port = free_port()
    with serving_metrics("127.0.0.1", port), socket.create_connection(("127.0.0.1", port), timeout=20) as client:
        client.sendall(b"GET /metrics HTTP/1.1\r\nHost")
        assert client.recv(100) == b""


def test_merge_keys_count_as_aliases(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}")
    assert read_yaml(path)["b"] == {"x": 1, "y": 3}
    path.write_text("a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40)))
    with pytest.raises(InvalidInput, match="aliases expand"):
        read_yaml(path)


@pytest.mark.parametrize(
    "work", [lambda: list(until_cancelled(range(3))), lambda: most_relevant("One. Two.", "two", 4)]
)
async def test_work_on_a_thread_stops_when_its_caller_leaves(work):
    started, left, ending = threading.Event(), threading.Event(), asyncio.Future()

    def run():
        started.set()
        left.wait()
        try:
            outcome = work()
        except asyncio.CancelledError:
            outcome = "stopped"
        ending.get_loop().call_soon_threadsafe(ending.set_result, outcome)

    caller = asyncio.create_task(in_thread(run))
    await asyncio.to_thread(started.wait)
    caller.cancel()
    await asyncio.wait([caller])
    left.set()
    assert await ending == "stopped"


@pytest.mark.parametrize("sentence", ["The otters of Oban swim. ", "Crème brûlée\n", "水獭在河里游泳。"])
def test_a_long_text_has_the_words_of_its_sentences(sentence):
    assert words_in(sentence * 2000) == words_in(sentence) * 2000
