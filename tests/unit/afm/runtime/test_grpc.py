import asyncio
from enum import Enum
from typing import get_args

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from pydantic import TypeAdapter, ValidationError

from afm.client.connection import connect
from afm.core.errors import Conflict, Corrupt, Exhausted, InvalidInput, NotFound, Outage
from afm.core.records import Record
from afm.core.trajectory import Verdict
from afm.ports.reward import ScoreRequest, ScoreResponse
from afm.ports.store import PutTrajectoriesRequest
from afm.runtime.files.scratch import Scratch
from afm.runtime.grpc.contracts import CONTRACTS, MAX_MESSAGE_BYTES
from afm.runtime.grpc.server import Server
from afm.v1 import reward_pb2, reward_pb2_grpc
from afm_cli.host.embedded import embedded_services
from tests.support.runs import serving, stopped_services

REQUEST = ScoreRequest(prediction="a", answers=["a"])
METHODS = [method for contract in CONTRACTS.values() for method in contract.methods]


def class_within(annotation, base):
    if isinstance(annotation, type) and issubclass(annotation, base):
        return annotation
    return next(filter(None, (class_within(part, base) for part in get_args(annotation))), None)


def assert_mirrors(record, message):
    assert set(record.model_fields) == set(message.fields_by_name), message.name
    for name, field in record.model_fields.items():
        wire = message.fields_by_name[name]
        if wire.enum_type:
            members = [member.name for member in class_within(field.annotation, Enum)]
            prefix = wire.enum_type.values[0].name.removesuffix("UNSPECIFIED")
            assert [value.name for value in wire.enum_type.values[1:]] == [prefix + member for member in members]
        elif nested := class_within(field.annotation, Record):
            assert_mirrors(nested, wire.message_type)
        elif not (wire.has_presence or wire.is_repeated or field.is_required()) and field.default and name != "corpus":
            # Zero is not sent, and would come back as the default, so it must be no value of its own.
            with pytest.raises(ValidationError):
                TypeAdapter(field.rebuild_annotation()).validate_python(wire.default_value)


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_ports_mirror_the_protos(method):
    assert_mirrors(method.request_type, method.descriptor.input_type)
    response = method.descriptor.output_type
    if method.mirrors_response:
        assert_mirrors(method.result_type, response)
    else:
        assert len(response.fields) == (method.result_type is not type(None))
        if record := class_within(method.result_type, Record):
            assert_mirrors(record, response.fields[0].message_type)


async def test_every_service_has_health_and_reflection(settings):
    names = {contract.full_name for contract in CONTRACTS.values()}
    with Scratch.under(settings.home) as scratch:
        async with embedded_services(settings, scratch) as address, grpc.aio.insecure_channel(address) as channel:
            for name in names:
                reply = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name))
                assert reply.status == reply.SERVING
            questions = [
                reflection_pb2.ServerReflectionRequest(list_services=""),
                reflection_pb2.ServerReflectionRequest(file_containing_symbol="afm.v1.AgentService"),
            ]
            call = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(iter(questions))
            listing, described = [reply async for reply in call]
    assert names < {service.name for service in listing.list_services_response.service}
    assert b"AskStream" in described.file_descriptor_response.file_descriptor_proto[0]


class Failing:
    check_verifier = choose = None

    def __init__(self, error):
        self.error = error

    async def score(self, request):
        raise self.error


class Waiting:
    check_verifier = choose = None

    def __init__(self):
        self.entered, self.released, self.left = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def score(self, request):
        self.entered.set()
        try:
            await self.released.wait()
        finally:
            self.left.set()
        return ScoreResponse(verdict=Verdict.CORRECT)


async def status_of(server, timeout=None, **fields):
    """Through the generated stubs, as another program would call."""
    async with grpc.aio.insecure_channel(server.address) as channel:
        call = reward_pb2_grpc.RewardServiceStub(channel).Score(reward_pb2.ScoreRequest(**fields), timeout=timeout)
        return (await call.code()).name, await call.details()


@pytest.mark.parametrize(
    ("error", "code", "seen_as"),
    [
        (InvalidInput("why"), "INVALID_ARGUMENT", InvalidInput),
        (NotFound("why" * 100_000), "NOT_FOUND", NotFound),
        (Conflict("why"), "FAILED_PRECONDITION", Conflict),
        (Corrupt("why"), "DATA_LOSS", Corrupt),
        (Exhausted("why"), "RESOURCE_EXHAUSTED", Exhausted),
        (OSError(28, "why"), "RESOURCE_EXHAUSTED", Exhausted),
        (Outage("why"), "UNAVAILABLE", Outage),
        (KeyError("a secret"), "INTERNAL", Outage),
    ],
)
async def test_errors_have_status_codes_and_keep_their_type(error, code, seen_as):
    async with serving(reward=Failing(error)) as (server, services):
        status, details = await status_of(server, answers=["a"])
        assert (status, "why" in details, "secret" in details) == (code, code != "INTERNAL", False)
        with pytest.raises(seen_as):
            await services.reward.score(REQUEST)


async def test_bad_and_huge_messages_are_refused_before_the_service_sees_them():
    async with serving(reward=Failing(AssertionError())) as (server, _):
        status, details = await status_of(server, project="../other", answers=["a"])
        assert (status, details.partition(":")[0]) == ("INVALID_ARGUMENT", "project")
        assert (await status_of(server, prediction="x" * MAX_MESSAGE_BYTES))[0] == "RESOURCE_EXHAUSTED"


async def test_a_callers_deadline_ends_the_work():
    service = Waiting()
    async with serving(reward=service) as (server, _):
        assert (await status_of(server, timeout=2, answers=["a"]))[0] == "DEADLINE_EXCEEDED"
        await service.left.wait()


async def test_a_caller_with_no_deadline_gets_the_servers(monkeypatch):
    monkeypatch.setattr(CONTRACTS["reward"].methods[0], "deadline_seconds", 0.01)
    async with serving(reward=Waiting()) as (server, _):
        assert (await status_of(server, answers=["a"]))[0] == "DEADLINE_EXCEEDED"


async def test_a_graceful_stop_finishes_running_calls_and_takes_no_new_ones():
    service = Waiting()
    async with serving(reward=service) as (server, services):
        running = asyncio.create_task(services.reward.score(REQUEST))
        await service.entered.wait()
        stopping = asyncio.create_task(server.stop(60))
        while (await status_of(server))[0] != "UNAVAILABLE":
            await asyncio.sleep(0.01)
        service.released.set()
        assert (await running).verdict is Verdict.CORRECT
        await stopping


async def test_a_port_in_use_is_refused():
    async with serving() as (server, _):
        with pytest.raises(Conflict, match="in use"):
            Server(int(server.address.rpartition(":")[2]))


async def test_a_stream_to_a_server_that_is_down_is_an_outage_wherever_it_breaks():
    async def batches(count, pauses):
        for _ in range(count):
            yield PutTrajectoriesRequest()
        for _ in range(pauses):
            await asyncio.sleep(0)

    async with stopped_services() as services:
        calls = (services.store.put_trajectories(batches(number % 3, number % 7)) for number in range(300))
        errors = await asyncio.gather(*calls, return_exceptions=True)
    assert set(map(type, errors)) == {Outage}


async def test_a_call_to_another_services_address_says_so(settings):
    with Scratch.under(settings.home) as scratch:
        async with embedded_services(settings, scratch, offered=["store"]) as address, connect(address) as services:
            with pytest.raises(Outage, match="RewardService/Score: it runs other services"):
                await services.reward.score(REQUEST)


async def test_the_log_of_an_unexpected_failure_quotes_no_value(caplog):
    class Faulty:
        async def score(self, request):
            return ScoreResponse(verdict=request.prediction)

        check_verifier = choose = score

    server, private = Server(), "a customer's words"
    server.add("reward", Faulty())
    await server.start()
    async with connect(server.address) as services:
        with pytest.raises(Outage, match="see the server's log"):
            await services.reward.score(ScoreRequest(prediction=private, answers=["a"]))
    await server.stop(0)
    assert ("ValidationError" in caplog.text, private in caplog.text) == (True, False)
