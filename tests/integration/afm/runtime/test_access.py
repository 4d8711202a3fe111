"""Keys, roles, projects, limits, TLS and the audit log."""

import asyncio
import json
import ssl
import stat

import grpc
import httpx
import pytest
import trustme
from grpc import StatusCode

from afm import sdk
from afm.client.connection import connect
from afm.core.errors import Exhausted, Forbidden, InvalidInput, NotFound, Outage, Unauthenticated
from afm.ports import access as port
from afm.ports.access import Role
from afm.ports.agent import AskRequest
from afm.ports.sandbox import ExecuteRequest
from afm.ports.search import SearchRequest
from afm.ports.store import Kind, MoveAliasRequest, RegisterVersionRequest, RollBackAliasRequest
from afm.runtime.access import key_cache
from afm.runtime.access.roles import LEAST_ROLES
from afm.runtime.files.scratch import Scratch
from afm.runtime.grpc.contracts import CONTRACTS
from afm.runtime.settings import Settings
from afm.runtime.settings.access import AccessSettings
from afm_cli.host import doctor
from afm_cli.host.embedded import embedded_services
from afm_cli.host.platform import open_platform
from afm_services.gateway.app import MODEL_ROUTES, build_app
from afm_services.gateway.server import serve_gateway
from tests.support.chat import chat_entry, chat_server, instant
from tests.support.command import ROOT, afm, afm_json, afm_serve, afm_up
from tests.support.stand_ins import serper, serper_settings
from tests.support.with_keys import KEYS, bearer, platform_with_keys

PEOPLE = [Role.CALLER, Role.TRAINER, Role.PROMOTER, Role.ADMIN]
REFUSALS = (StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED)
# These name nothing that a project has.
UNSCOPED = {"WhoAmI", "DescribeWebSearch", "CheckVerifier", "DescribeTools"}


@pytest.fixture
async def chat(stand_ins):
    return {"chat_models": {"m": chat_entry(await stand_ins(chat_server(lambda body: instant("Oban"))))}}


async def status_of(channel, method, secret, project):
    message = method.request_class()
    if (scope := method.scope_of(message)) is not None:
        scope.project = project
    # The same on the wire as a stream of one, whose write can race a refusal and hide its status.
    call = channel.unary_stream(method.path)(message.SerializeToString(), metadata=[*bearer(secret).items()])
    try:
        await call.read()
    except grpc.aio.AioRpcError as error:
        return error.code()
    call.cancel()
    return StatusCode.OK


async def test_every_rpc_refuses_no_key_too_low_a_role_and_another_projects_key(tmp_path):
    declared = sum(path.read_text().count("\n  rpc ") for path in (ROOT / "protos").rglob("*.proto"))
    methods = [method for contract in CONTRACTS.values() for method in contract.methods]
    assert len(methods) == len(LEAST_ROLES) == declared
    async with platform_with_keys(tmp_path) as keyed, grpc.aio.insecure_channel(keyed.address) as channel:
        secrets = {role: (await keyed.key(role)).secret for role in PEOPLE}
        stranger = (await keyed.key(Role.ADMIN, "blue")).secret
        for method in methods:
            name = method.descriptor.name
            least = LEAST_ROLES[method.contract_name, name]
            for secret in ("", "afm_" + "0" * 48):
                assert await status_of(channel, method, secret, "red") == StatusCode.UNAUTHENTICATED, name
            for role, secret in secrets.items():
                status = await status_of(channel, method, secret, "red")
                assert status not in REFUSALS if role.includes(least) else status == StatusCode.PERMISSION_DENIED, name
            if name not in UNSCOPED:
                assert await status_of(channel, method, stranger, "red") == StatusCode.PERMISSION_DENIED, name
    for_callers = {rpc for (_, rpc), role in LEAST_ROLES.items() if role is Role.CALLER}
    assert for_callers == {"WhoAmI", "Ask", "AskStream", "ListModels", "SendFeedback"}


# A valid body for each route, and the least role that may use it.
ROUTES = {
    "/search": ({"q": "otters"}, Role.TRAINER),
    "/retrieve": ({"queries": ["otters"]}, Role.TRAINER),
    "/crawl_page": ({"urls": ["doc:1"]}, Role.TRAINER),
    "/code_exec": ({"code_str_list": ["1"]}, Role.TRAINER),
    "/v1/chat/completions": ({"messages": [{"role": "user", "content": "Where?"}]}, Role.CALLER),
    "/v1/responses": ({"input": "Where?"}, Role.CALLER),
    "/v1/responses/input_tokens": ({"input": "Where?"}, Role.CALLER),
    "/v1/messages": ({"messages": [{"role": "user", "content": "Where?"}]}, Role.CALLER),
    "/v1/messages/count_tokens": ({"messages": [{"role": "user", "content": "Where?"}]}, Role.CALLER),
    "/v1/feedback": ({"id": "a", "rating": "good"}, Role.CALLER),
    "/v1/models": (None, Role.CALLER),
    "/v1/models/{name:path}": (None, Role.CALLER),
    **{f"/console/api/{name}": ({}, Role.TRAINER) for name in ("runs", "funnels", "labels", "trajectories", "models")},
    **{f"/console/api/{name}": ({"run": "a"}, Role.TRAINER) for name in ("run", "curves", "funnel")},
    "/console/api/trajectory": ({"id": "a"}, Role.TRAINER),
    "/console/api/model": ({"reference": "a"}, Role.TRAINER),
    "/console/api/results": ({"results": ["0" * 64]}, Role.TRAINER),
    "/console/api/comparison": ({"addresses": ["a", "b"]}, Role.TRAINER),
    "/console/api/dropped": ({"distillation": "a", "dropped_at": "a", "reason": "a"}, Role.TRAINER),
    "/console/api/teacher-run": ({"distillation": "a"}, Role.TRAINER),
    "/console/api/session": ({}, Role.CALLER),
    "/console/api/served": ({}, Role.CALLER),
    "/console/api/ask": ({"ask": {"question": "Where?"}}, Role.CALLER),
}
PUBLIC = {"/", "/health", "/console"}
# No API key opens these, whatever its role.
ROLLOUT_ROUTES = {
    f"/rollouts/{{rollout}}{path}": body for path, (body, _) in ROUTES.items() if path in MODEL_ROUTES or body is None
}


async def test_every_route_refuses_no_key_too_low_a_role_and_another_projects_key(tmp_path):
    async with platform_with_keys(tmp_path) as keyed, grpc.aio.insecure_channel(keyed.address) as channel:
        app = build_app(channel, dict.fromkeys(CONTRACTS, channel), Settings(home=tmp_path))
        assert {route.path for route in app.routes} == {*ROUTES, *ROLLOUT_ROUTES, *PUBLIC}
        secrets = {role: (await keyed.key(role)).secret for role in PEOPLE}
        stranger = (await keyed.key(Role.ADMIN, "blue")).secret

        async def status(path, secret):
            body, headers = ROUTES[path][0], bearer(secret) | {"afm-project": "red"}
            return (
                await keyed.http.request("GET" if body is None else "POST", path, json=body, headers=headers)
            ).status_code

        for path, (_, least) in ROUTES.items():
            assert [await status(path, secret) for secret in ("", "afm_unknown")] == [401, 401], path
            # The session tells a key only its own name and project, as WhoAmI does.
            assert await status(path, stranger) == (200 if path == "/console/api/session" else 403), path
            for role, secret in secrets.items():
                assert (await status(path, secret) in (401, 403)) != role.includes(least), (path, role)
        for path, body in ROLLOUT_ROUTES.items():
            for secret in ("", secrets[Role.ADMIN], KEYS["service_key"]):
                sent = await keyed.http.request("POST" if body else "GET", path, json=body, headers=bearer(secret))
                assert sent.status_code == 401, path
        assert (await keyed.http.get("/health")).status_code == 200


async def test_keys_are_stored_as_digests_and_a_revoked_one_stops_working(tmp_path, monkeypatch, chat):
    monkeypatch.setattr(key_cache, "FRESH_SECONDS", 0)
    async with platform_with_keys(tmp_path, **chat) as keyed:
        admin = await keyed.services_with(KEYS["admin_key"])
        made = await admin.access.create_key(port.CreateKeyRequest(project="red", name="shop", role="caller"))
        async with sdk.AsyncClient(keyed.address, api_key=made.secret) as client:
            assert (await client.ask("Where?", model="chat/m")).answer == "Oban"
            with pytest.raises(NotFound):
                await admin.access.revoke_key(port.RevokeKeyRequest(project="blue", id=made.key.id))
            await admin.access.revoke_key(port.RevokeKeyRequest(project="red", id=made.key.id))
            with pytest.raises(Unauthenticated):
                await client.ask("Where?", model="chat/m")
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert port.digest_of_key(made.secret).encode() in stored
    assert not any(secret.encode() in stored for secret in (made.secret, *KEYS.values()))


async def test_a_known_key_outlasts_the_store_and_an_unknown_one_is_an_outage(monkeypatch):
    monkeypatch.setattr(key_cache, "FRESH_SECONDS", 0)
    is_up = True

    async def look_up(secret, project):
        if not is_up:
            raise Outage("The store is away")
        return key_cache.FoundKey(port.ApiKey(id=secret, role="caller"))

    cache = key_cache.KeyCache(look_up)
    known = await cache.usage_of_key("known")
    is_up = False
    assert await cache.usage_of_key("known") is known
    with pytest.raises(Outage, match="cannot be checked"):
        await cache.usage_of_key("new")
    monkeypatch.setattr(key_cache, "STALE_SECONDS", 0)
    with pytest.raises(Outage):
        await cache.usage_of_key("known")


async def test_a_key_is_held_to_its_rate_and_to_its_cap_for_tokens_and_external_calls(tmp_path, chat, stand_ins):
    provider = await stand_ins(serper)
    async with platform_with_keys(tmp_path, **chat, **serper_settings(provider)) as keyed:
        question = AskRequest(project="red", question="Where?", model="chat/m")
        hasty = await keyed.key(Role.CALLER, calls_per_minute=2)
        body = {"model": "chat/m", "messages": [{"role": "user", "content": "Where?"}]}
        replies = [
            await keyed.http.post("/v1/chat/completions", json=body, headers=bearer(hasty.secret)) for _ in range(3)
        ]
        assert [reply.status_code for reply in replies] == [200, 200, 429]
        assert ("2 calls a minute" in replies[2].text, replies[2].headers["retry-after"]) == (True, "1")

        cost = replies[0].json()["afm"]["usage"]["cost"]
        thrifty = await keyed.key(Role.CALLER, monthly_dollars=1.5 * cost)
        agent = (await keyed.services_with(thrifty.secret)).agent
        too_long = question.model_copy(update={"question": "Where? " * 140_000, "samples": 32})
        assert (await agent.ask(too_long)).stop_reason == "token_limit"  # It costs the key nothing.
        await agent.ask(question)
        await agent.ask(question)
        with pytest.raises(Exhausted, match="this month"):
            await agent.ask(question)

        penniless = await keyed.key(Role.TRAINER, monthly_dollars=1e-6)
        with pytest.raises(Exhausted, match="this month"):
            await (await keyed.services_with(penniless.secret)).search.search(
                SearchRequest(project="red", query="a", corpus="web")
            )
        assert provider.requests == []
    async with platform_with_keys(tmp_path) as keyed:
        spent = {
            key.id: key.spent_dollars for key in await keyed.own.access.list_keys(port.ListKeysRequest(project="red"))
        }
    assert spent == pytest.approx({hasty.key.id: 2 * cost, thrifty.key.id: 2 * cost, penniless.key.id: 0})


async def test_calls_past_a_keys_or_the_services_room_are_refused_while_the_others_run(tmp_path, stand_ins):
    arrived, release, answer = asyncio.Queue(), asyncio.Event(), chat_server(lambda body: instant("Oban"))

    async def slow(request):
        arrived.put_nowait(None)
        await release.wait()
        return await answer(request)

    chat = {"m": chat_entry(await stand_ins(slow))}
    async with platform_with_keys(tmp_path, chat_models=chat, calls_at_once={"agent": 2}) as keyed:
        question = AskRequest(project="red", question="Where?", model="chat/m")
        narrow = (await keyed.services_with((await keyed.key(Role.CALLER, calls_at_once=1)).secret)).agent
        running = []
        for agent, refusal in ((narrow, "1 calls running"), (keyed.own.agent, "is full, with 2 calls")):
            running.append(asyncio.create_task(agent.ask(question)))
            await arrived.get()
            with pytest.raises(Exhausted, match=refusal):
                await agent.ask(question)
        release.set()
        assert [reply.answer for reply in await asyncio.gather(*running)] == ["Oban"] * 2
        assert (await narrow.ask(question)).answer == "Oban"


async def test_the_audit_log_says_who_moved_aliases_and_changed_keys(store_settings, tmp_path):
    settings = store_settings.model_copy(update=dict(AccessSettings(**KEYS)))
    async with open_platform(settings, "red") as platform:
        access = platform.services.access
        made = await access.create_key(port.CreateKeyRequest(project="red", name="release", role="promoter"))
        async with connect(platform.address, settings=AccessSettings(api_key=made.secret)) as theirs:
            for run in ("a", "b"):
                (tmp_path / run).mkdir()
                (tmp_path / run / "weights").write_text(run)
                stored = await platform.artifacts.put(tmp_path / run, Kind.CHECKPOINT)
                version = await theirs.store.register_version(
                    RegisterVersionRequest(project="red", model="m", checkpoint=stored)
                )
                move = {"project": "red", "model": "m", "alias": "production"}
                await theirs.store.move_alias(
                    MoveAliasRequest(**move, version=version.version, override_reason="A trial")
                )
            await theirs.store.roll_back_alias(RollBackAliasRequest(**move, from_version=2))
        await access.limit_key(port.LimitKeyRequest(project="red", id=made.key.id, limits={"monthly_dollars": 5}))
        await access.revoke_key(port.RevokeKeyRequest(project="red", id=made.key.id))
        first = await access.list_audit_events(port.ListAuditEventsRequest(project="red", page_size=4))
        rest = await access.list_audit_events(
            port.ListAuditEventsRequest(project="red", page_token=first.next_page_token)
        )
        assert (await access.list_audit_events(port.ListAuditEventsRequest(project="blue"))).events == ()
    events = [*first.events, *rest.events][::-1]
    assert [(event.action, event.actor) for event in events] == [
        ("create-key", "service"),
        *((action, made.key.id) for action in ("override", "override", "rollback")),
        ("limit-key", "service"),
        ("revoke-key", "service"),
    ]
    assert (events[2].subject, events[2].detail) == ("m@production", "From version 1 to 2. A trial")


async def test_a_sandbox_that_runs_alone_is_sent_no_key_but_its_own(tmp_path):
    own = {"sandbox_key": "x" * 24}
    snippet = ExecuteRequest(project="red", code="print(6 * 7)")
    with afm_serve("sandbox", home=tmp_path / "jail", env={"AFM_SANDBOX_KEY": own["sandbox_key"]}) as jail:
        async with platform_with_keys(tmp_path, addresses={"sandbox": jail}, **own) as keyed:
            secret = (await keyed.key(Role.TRAINER)).secret
            reply = await keyed.http.post("/code_exec", json={"code_str_list": [snippet.code]}, headers=bearer(secret))
            assert reply.json()["obs"][0][:2] == [True, "42"]
            assert (await keyed.own.sandbox.execute(snippet)).stdout == "42\n"
            for key in (secret, KEYS["service_key"]):
                async with connect(jail, settings=AccessSettings(api_key=key)) as direct:
                    with pytest.raises(Unauthenticated):
                        await direct.sandbox.execute(snippet)
            # It would fail if it sent the key there.
            assert (await doctor._check_remote_service("sandbox", jail, Settings(home=tmp_path, api_key=secret))).ok
            with pytest.raises(Unauthenticated):
                await (await keyed.services_with(own["sandbox_key"])).access.who_am_i(port.WhoAmIRequest())


async def test_with_tls_only_a_client_that_trusts_the_certificate_gets_through(tmp_path, chat):
    authority, files = trustme.CA(), {f"tls_{part}_file": tmp_path / part for part in ("cert", "key", "ca")}
    certificate = authority.issue_cert("afm.example.org", "127.0.0.1")
    authority.cert_pem.write_to_path(files["tls_ca_file"])
    certificate.cert_chain_pems[0].write_to_path(files["tls_cert_file"])
    certificate.private_key_pem.write_to_path(files["tls_key_file"])
    trustme.CA().cert_pem.write_to_path(tmp_path / "other")
    settings = Settings(home=tmp_path / "home", tls_name="afm.example.org", **files, **chat)
    with Scratch.under(settings.home) as scratch:
        async with embedded_services(settings, scratch) as address, serve_gateway(address, 0, settings) as url:
            async with sdk.AsyncClient(address, tls=files["tls_ca_file"]) as client:
                assert (await client.ask("Where?", model="chat/m")).answer == "Oban"
            for tls in (False, tmp_path / "other"):
                async with sdk.AsyncClient(address, tls=tls) as client:
                    with pytest.raises(Outage):
                        await client.models()
            async with httpx.AsyncClient(
                verify=ssl.create_default_context(cafile=files["tls_ca_file"]), trust_env=False
            ) as http:
                assert (url[:6], (await http.get(f"{url}/v1/models")).json()["data"][0]["id"]) == ("https:", "chat/m")
        with pytest.raises(InvalidInput, match="its own key"):
            await embedded_services(
                settings.model_copy(update={"tls_cert_file": tmp_path / "other"}), scratch
            ).__aenter__()


async def test_with_no_keys_other_sites_pages_and_other_host_names_are_refused(tmp_path):
    async with platform_with_keys(tmp_path, service_key=None) as keyed:
        own = str(keyed.http.base_url).rstrip("/")
        headers = [
            {},
            {"origin": own},
            {"origin": "https://pages.example"},
            {"origin": "null"},
            {"host": "pages.example"},
            {"sec-fetch-site": "cross-site"},
        ]
        statuses = [(await keyed.http.get("/v1/models", headers=one)).status_code for one in headers]
    assert statuses == [200, 200, 403, 403, 403, 403]


def test_beyond_loopback_nothing_is_served_without_keys(tmp_path):
    """Refused before anything is bound."""
    everywhere = ["--host", "0.0.0.0"]
    assert "AFM_SERVICE_KEY" in afm("serve", "search", *everywhere, home=tmp_path, code=2).stderr
    assert "needs keys" in afm("up", *everywhere, home=tmp_path, code=2, env={"AFM_OPEN_ACCESS": "true"}).stderr
    assert Settings(host="0.0.0.0").needs_keys


def test_the_homes_owner_makes_keys_for_a_running_afm_up(tmp_path):
    with afm_up(tmp_path, env={"AFM_SANDBOX_KEY": "x" * 24}) as (_, address, _):
        assert stat.S_IMODE((tmp_path / "up.key").stat().st_mode) == 0o600
        made = afm_json("keys", "create", "shop", "--monthly-dollars", 3, "--project", "red", home=tmp_path)
        with sdk.Client(address, api_key=made["secret"]) as client:
            assert client.models() == []
        with sdk.Client(address, api_key=made["secret"], project="blue") as client, pytest.raises(Forbidden):
            client.models()
        refused = afm("keys", "list", "--project", "red", home=tmp_path, code=1, env={"AFM_API_KEY": made["secret"]})
        assert "takes the role admin" in refused.stderr
        (event,) = afm_json("audit", "--project", "red", home=tmp_path)
        assert (event["subject"], made["secret"] in json.dumps(event)) == (made["key"]["id"], False)


async def test_doctor_takes_any_projects_key_and_names_its_role(tmp_path):
    async with platform_with_keys(tmp_path) as keyed:

        async def finding(secret):
            return await doctor._check_services(
                Settings(home=tmp_path / "laptop", address=keyed.address, api_key=secret)
            )

        for role in (Role.CALLER, Role.TRAINER):
            found = await finding((await keyed.key(role)).secret)
            assert (found.ok, found.detail.endswith(f"the role {role} in the project red")) == (True, True)
        refused = await finding(None)
        assert (refused.ok, "afm keys create" in refused.remedy) == (False, True)


async def test_commands_need_only_an_address_and_a_key_of_the_least_role(tmp_path, chat):
    (tasks := tmp_path / "tasks.jsonl").write_text('{"question": "Where?", "answer": "Oban"}')
    commands = {
        Role.CALLER: [["ask", "Where?", "--model", "chat/m"]],
        Role.TRAINER: [["eval", tasks, "--model", "chat/m", "--tool", "none"], ["datasets"], ["requests", "list"]],
        Role.ADMIN: [["requests", "delete", "--older-than", "0s"]],
    }
    async with platform_with_keys(tmp_path / "site", store_requests=True, **chat) as keyed:
        printed = ""
        for role, own in commands.items():
            env = {
                "AFM_ADDRESS": keyed.address,
                "AFM_API_KEY": (await keyed.key(role)).secret,
                "AFM_CHAT_MODELS": json.dumps(chat["chat_models"]),
            }
            for words in own:
                done = await asyncio.to_thread(afm, *words, "--project", "red", home=tmp_path / "laptop", env=env)
                printed += done.stdout
    assert "Answer: Oban" in printed
    assert "Deleted 1 requests." in printed
    assert (tmp_path / "laptop/projects/red/evaluations/tasks/report.json").exists()
