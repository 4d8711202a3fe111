"""Rollouts through real gateways and replicas, with OpenAI's own client as the program."""

import asyncio
import json
import socket
import ssl
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

import httpx
import openai
import pytest
import torch
import trustme

from afm import sdk
from afm.agent.dialects.base import ToolResult
from afm.agent.environment import EpisodeEnvironment
from afm.agent.loop import EpisodeOptions, run_episode
from afm.agent.notebook import NO_NOTES
from afm.agent.toolbox import Toolbox
from afm.client.chat.policy import ChatPolicy
from afm.client.connection import connect
from afm.client.rollout import open_rollout
from afm.client.served_policy import ServedPolicy
from afm.core.cost import Prices
from afm.core.errors import Exhausted, Forbidden, InvalidInput, NotFound, Outage, Unauthenticated
from afm.core.habits import Habits, Limits
from afm.core.openai_format import read_conversation
from afm.core.rollouts import RolloutLimits
from afm.core.trajectory import Author, Sampling, StopReason, Verdict
from afm.core.upstream import Upstream
from afm.ports.access import ListKeysRequest, RevokeKeyRequest, Role, WhoAmIRequest
from afm.ports.model import FinishReason
from afm.ports.notes import PutNotesRequest
from afm.ports.rollouts import FinishRolloutRequest, OpenRolloutRequest
from afm.ports.store import GetSpendingRequest, Kind, ListTrajectoriesRequest, RegisterVersionRequest
from afm.recipe.rl import RlSpec
from afm.runtime.files.scratch import Scratch
from afm.runtime.settings import Settings
from afm.runtime.settings.access import AccessSettings
from afm.runtime.settings.models import ChatModelSettings
from afm.text.chat_template import ChatTemplate
from afm.text.tokenizer import Tokenizer
from afm_cli.host.embedded import embedded_services
from afm_cli.host.platform import open_platform
from afm_services.agent.rollouts import relay, served
from afm_services.gateway import admission
from afm_services.gateway.server import serve_gateway
from afm_services.model.vocabulary import Vocabulary
from afm_services.store.records import trajectories as trajectory_rows
from afm_trainers.rl.advantages import RolloutGroup
from afm_trainers.rl.loss_rows import rows_of
from afm_trainers.rl.objective import PolicyObjective
from afm_trainers.training.learner import Learner
from tests.support.chat import calling as calling_in_chat
from tests.support.chat import chat_entry, chat_server
from tests.support.chat_models import ScriptedChatPolicy, write_chat_checkpoint
from tests.support.models import gradient_of, plain_logprobs, plain_model
from tests.support.rollouts import QUESTION, TOOLS, as_a_client_returns, calling, ids_of, sampled_texts
from tests.support.stand_ins import reply
from tests.support.with_keys import KEYS, bearer, platform_with_keys

BODY = {"model": "any", "messages": QUESTION}
TLS = ssl.create_default_context()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    limits = Limits(context_length=2048, output_tokens=400)
    return write_chat_checkpoint(tmp_path_factory.mktemp("native"), template="qwen2_5", limits=limits)


@pytest.fixture
async def http():
    async with httpx.AsyncClient(trust_env=False, timeout=100, verify=TLS) as client:
        yield client


def rollout_of(services, policy, options=None, *, project="default", upstream=None, **more):
    tools = Toolbox(services, policy.habits.tools, project, "trial", upstream=upstream or Upstream())
    return open_rollout(policy, tools, options or EpisodeOptions(), RolloutLimits(**more.pop("limits", {})), **more)


def client_of(rollout, http, **options):
    variables = rollout.variables
    return openai.AsyncOpenAI(
        base_url=variables["OPENAI_BASE_URL"], api_key=variables["OPENAI_API_KEY"], http_client=http, **options
    )


async def post(http, rollout, body=BODY, gateway="", path="/v1/chat/completions"):
    url = f"{gateway}/rollouts/{rollout.id}" if gateway else rollout.url
    return await http.post(url + path, json=body, headers=bearer(rollout.key))


async def agent(client, stream=False, **options):
    messages = list(QUESTION)
    while True:
        asked = {"model": "gpt-theirs", "messages": messages, "tools": TOOLS, **options}
        if stream:
            async with client.chat.completions.stream(**asked) as events:
                completion = await events.get_final_completion()
        else:
            completion = await client.chat.completions.create(**asked)
        if not (message := completion.choices[0].message).tool_calls:
            return message.content
        messages += as_a_client_returns(message.model_dump(), len(messages))


@pytest.mark.parametrize("stream", [False, True])
async def test_an_agents_ten_turns_are_one_branch_with_the_samplers_ids(services, http, stream):
    turns = [calling(f"City {number}") for number in range(9)] + ["Lima"]
    policy = ScriptedChatPolicy(*turns, template="qwen2_5")
    async with rollout_of(services, policy, trains=True) as rollout:
        answer = await agent(client_of(rollout, http), stream, temperature=0)
        trajectory = await rollout.close(answer)
    assert (sampled_texts(trajectory), trajectory.answer) == ([turns], "Lima")
    assert ids_of(trajectory.segments[:-1]) == ids_of(policy.requests[-1].context)
    assert {request.sampling for request in policy.requests} == {policy.habits.sampling}


class ScriptedSampler:
    """Writes the given turns, with the log-probs that the checkpoint gives them in the context that it is sent."""

    def __init__(self, checkpoint, turns):
        self._model, self._vocabulary = plain_model(checkpoint), Vocabulary(checkpoint)
        self._turns = [Tokenizer.load(checkpoint).encode(f"{turn}<|im_end|>") for turn in turns]

    async def generate(self, request):
        ids = self._turns.pop(0)
        with torch.no_grad():
            logprobs = plain_logprobs(self._model, request.token_ids + ids, request.sampling.temperature)
        return self._vocabulary.response(ids, logprobs[-len(ids) :].tolist(), FinishReason.END_OF_TEXT, 0, (), ())


class Weather(EpisodeEnvironment):
    name, tool_names = "weather", ("weather",)

    def check(self, call):
        return call

    async def result_of(self, call):
        return ToolResult(f"Sun in {json.loads(call.arguments_json)['city']}.")


async def test_the_same_episode_through_our_loop_and_through_the_proxy_gives_the_same_gradient(
    services, http, checkpoint
):
    spec = RlSpec.model_validate({"algorithm": "grpo", "steps": 1, "temperature": 0.8})
    options, template = EpisodeOptions(sampling=Sampling(temperature=0.8)), ChatTemplate.load(checkpoint)
    habits, learner = Habits.load(checkpoint), Learner(checkpoint, spec, "cpu")

    async def by_our_loop(policy):
        return await run_episode(read_conversation(QUESTION, TOOLS), policy, Weather(None), options)

    async def by_the_proxy(policy):
        async with rollout_of(services, policy, options, trains=True) as rollout:
            return await rollout.close(await agent(client_of(rollout, http), temperature=0.1, top_p=0.5))

    gradients = []
    for play in (by_our_loop, by_the_proxy):
        group = []
        for score, turns in enumerate([[calling("Oslo"), "Oslo"], [calling("Oslo", "Lima"), calling("Quito"), "Lima"]]):
            sampler = ScriptedSampler(checkpoint, turns)
            episode = await play(
                ServedPolicy(sampler, "default", "policy", habits, Tokenizer.load(checkpoint), template)
            )
            group.append(episode.model_copy(update={"score": score, "verdict": Verdict.of(score)}))
        rows = rows_of([RolloutGroup.of(group, spec, 400)], spec.objective)
        learner.backward([row.example for row in rows], PolicyObjective(rows, spec.objective), 0.8)
        gradients.append((rows, gradient_of(learner.model).clone()))
    (our_rows, ours), (their_rows, theirs) = gradients
    assert our_rows == their_rows
    assert ours.norm() > 0.01
    assert torch.equal(ours, theirs)


async def test_a_requests_choices_are_branches_and_its_retry_replaces_them(services, http):
    async with rollout_of(services, ScriptedChatPolicy(*"abcdefghi", template="qwen2_5")) as rollout:
        for retries in ("0", "1", "0"):
            headers = bearer(rollout.key) | {"x-stainless-retry-count": retries}
            await http.post(f"{rollout.url}/v1/chat/completions", json=BODY | {"n": 3}, headers=headers)
        assert sorted(sampled_texts(await rollout.close())) == [[text] for text in "defghi"]


async def test_a_key_opens_only_its_own_rollout_and_dies_with_it(tmp_path, http):
    policy = ScriptedChatPolicy("Lima")
    async with platform_with_keys(tmp_path) as keyed:
        gateway, trainer = str(keyed.http.base_url), await keyed.key(Role.TRAINER)
        services = await keyed.services_with(trainer.secret)
        async with (
            rollout_of(services, policy, project="red") as own,
            rollout_of(services, policy, project="red") as other,
        ):
            assert (await post(http, own, gateway=gateway)).json()["choices"][0]["message"]["content"] == "Lima"
            listed = await keyed.http.get(f"/rollouts/{own.id}/v1/models", headers={"x-api-key": own.key})
            assert [model["id"] for model in listed.json()["data"]] == ["scripted"]
            for path in (
                "/v1/chat/completions",
                "/code_exec",
                "/console/api/runs",
                f"/rollouts/{other.id}/v1/chat/completions",
            ):
                assert (await keyed.http.post(path, json=BODY, headers=bearer(own.key))).status_code == 401, path
            for secret in ("", trainer.secret, own.key[:-1] + "ab"[own.key[-1] == "a"]):
                sent = await http.post(f"{own.url}/v1/chat/completions", json=BODY, headers=bearer(secret))
                assert sent.status_code == 401
            as_the_program = await keyed.services_with(own.key)
            with pytest.raises(Unauthenticated):
                await as_the_program.access.who_am_i(WhoAmIRequest())
            with pytest.raises(Unauthenticated):
                await as_the_program.rollouts.finish_rollout(FinishRolloutRequest(key=own.key, reward=1))
            assert own.key not in (await own.close("Lima")).model_dump_json()
            assert (await post(http, own, gateway=gateway)).status_code == 401
            assert other.requests == 0
        assert (await post(http, other, gateway=gateway)).status_code == 401


@asynccontextmanager
async def replica(home, **changes):
    """Every service, and a gateway that calls only these."""
    settings = Settings(home=home, **KEYS, stop_grace_seconds=0, **changes)
    with Scratch.under(home) as scratch:
        async with (
            embedded_services(settings, scratch) as address,
            serve_gateway(address, 0, settings) as url,
            connect(address, settings=settings) as services,
        ):
            yield services, url, address


async def test_any_replica_takes_a_rollouts_calls_and_losing_its_own_is_an_outage(tmp_path, http, stand_ins):
    chat = await answering(stand_ins)
    policy = ScriptedChatPolicy(calling("Oslo"), "Lima", template="qwen2_5")
    async with replica(tmp_path) as (second, far, _), AsyncExitStack() as first_replica:
        _, near, address = await first_replica.enter_async_context(replica(tmp_path, gateway_url=far, chat_models=chat))
        async with connect(address, settings=AccessSettings(**KEYS)) as first:
            async with rollout_of(first, policy) as rollout:
                assert rollout.url.startswith(far)
                called = (await post(http, rollout, BODY | {"tools": TOOLS}, far)).json()["choices"][0]["message"]
                await post(http, rollout, {"messages": QUESTION + as_a_client_returns(called), "tools": TOOLS}, near)
                assert sampled_texts(await rollout.close("Lima")) == [[calling("Oslo"), "Lima"]]

            opened = await first.rollouts.open_rollout(OpenRolloutRequest(model="chat/m", run="trial"))
            await post(http, opened)
            finished = await second.rollouts.finish_rollout(FinishRolloutRequest(key=opened.key, reward=1))
            assert (finished.verdict, finished.messages[-1].content) == (Verdict.CORRECT, "Lima")

            async with rollout_of(first, policy) as rollout:
                await first_replica.aclose()
                await rollout.stopped()
                assert (await rollout.close("A guess")).stop_reason is StopReason.OUTAGE


async def test_what_fails_at_the_gateway_reaches_the_rollout(services, http, monkeypatch):
    async with rollout_of(services, ScriptedChatPolicy("Lima"), limits={"calls": 1}) as rollout:
        assert (await post(http, rollout, BODY | {"top_k": 5})).status_code == 400
        assert (await post(http, rollout, path="/v1/embeddings")).status_code == 404
        assert [(await post(http, rollout)).status_code for _ in range(2)] == [200, 403]
        assert (await rollout.close("Lima")).stop_reason is StopReason.STEP_LIMIT
        assert (rollout.requests, rollout.refusal[:41]) == (4, "A rollout has no route POST /v1/embedding")

    async with rollout_of(services, ScriptedChatPolicy("Lima")) as rollout:
        with monkeypatch.context() as patch:
            patch.setattr(admission, "MAX_REQUESTS", 0)
            assert (await post(http, rollout)).status_code == 429
        trajectory = await rollout.close("A guess")
    assert (trajectory.stop_reason, trajectory.stop_detail) == (StopReason.OUTAGE, "0 requests are in flight")


async def test_a_gateway_that_the_program_could_not_reach_is_an_outage(start):
    with socket.socket() as taken:  # Ours, and it takes no connection.
        taken.bind(("127.0.0.1", 0))
        services = await start(gateway_url=f"http://127.0.0.1:{taken.getsockname()[1]}")
        async with rollout_of(services, ScriptedChatPolicy("Lima")) as rollout:
            trajectory = await rollout.close("A guess")
    assert (trajectory.stop_reason, "does not take" in trajectory.stop_detail) == (StopReason.OUTAGE, True)


async def test_a_client_that_times_out_stops_the_model_and_its_retry_is_trained_once(services, http):
    policy, started, cancelled = ScriptedChatPolicy("Lima", template="qwen2_5"), asyncio.Event(), asyncio.Event()

    async def hang(request):
        del policy.write_turn
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    policy.write_turn = hang
    async with rollout_of(services, policy) as rollout:
        call = asyncio.create_task(post(http, rollout))
        await started.wait()
        call.cancel()
        await cancelled.wait()
        await post(http, rollout)
        trajectory = await rollout.close("Lima")
    assert (sampled_texts(trajectory), trajectory.stop_reason) == ([["Lima"]], StopReason.ANSWERED)


async def test_over_tls_the_gateway_is_checked_by_the_name_in_its_certificate(tmp_path):
    authority, files = trustme.CA(), {f"tls_{part}_file": tmp_path / part for part in ("cert", "key", "ca")}
    certificate = authority.issue_cert("afm.example.org")
    authority.cert_pem.write_to_path(files["tls_ca_file"])
    certificate.cert_chain_pems[0].write_to_path(files["tls_cert_file"])
    certificate.private_key_pem.write_to_path(files["tls_key_file"])
    settings = Settings(home=tmp_path / "home", tls_name="afm.example.org", **files)
    async with (
        open_platform(settings, "default") as platform,
        rollout_of(platform.services, ScriptedChatPolicy()) as one,
    ):
        assert (one.url[:6], (await one.close()).stop_reason) == ("https:", StopReason.ANSWERED)


async def test_a_teachers_calls_are_budgeted_recorded_and_replayed(services, http, stand_ins):
    def teach(body):
        call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Lima"}'}}
        message = {"content": "Lima"} if body["messages"][-1]["role"] == "tool" else {"tool_calls": [call]}
        usage = {"prompt_tokens": 100 * len(body["messages"]), "completion_tokens": 10}
        return reply(200, {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage})

    provider = await stand_ins(chat_server(teach))
    teacher = ChatPolicy("chat/m", ChatModelSettings(**chat_entry(provider, agent={"dialect": "native"})))
    options = EpisodeOptions(seed=3, prices=Prices(input_per_thousand=1, output_per_thousand=10))

    async def taught(seed=3, **terms):
        async with rollout_of(services, teacher, replace(options, seed=seed), upstream=Upstream(**terms)) as rollout:
            try:
                answer = await agent(client_of(rollout, http, max_retries=0))
            except openai.InternalServerError:
                answer = "A guess"
            return await rollout.close(answer), rollout

    recorded, rollout = await taught(record="first")
    assert ([one.role for one in recorded.messages[2:]], recorded.earlier_branches) == (
        ["assistant", "tool", "assistant"],
        (),
    )
    assert [(call.usage.input_tokens, call.usage.output_tokens) for call in rollout.calls] == [(200, 10), (400, 10)]
    replayed, _ = await taught(replay="first")
    assert (replayed.messages, replayed.answer) == (recorded.messages, "Lima")
    for terms, cause in [({"seed": 4, "replay": "first"}, "has no reply"), ({"max_dollars": 0.5}, "budget of $0.5")]:
        failed, _ = await taught(**terms)
        assert (failed.stop_reason, cause in failed.stop_detail) == (StopReason.OUTAGE, True)
    spent = await services.store.get_spending(GetSpendingRequest(run="trial"))
    assert (len(provider.requests), spent.calls) == (2, 2)
    assert spent.dollars == pytest.approx(rollout.usage.cost) == pytest.approx(0.8)
    await teacher.aclose()


async def test_a_team_opens_a_rollout_and_reports_its_reward_through_the_sdk(platform, checkpoint, http, monkeypatch):
    stored = await platform.artifacts.put(checkpoint, Kind.CHECKPOINT)
    await platform.services.store.register_version(RegisterVersionRequest(model="tiny", checkpoint=stored))
    body = BODY | {"max_tokens": 8, "temperature": 0, "top_p": 0.1}

    def drive():
        with sdk.Client(platform.address) as client, httpx.Client(trust_env=False, verify=TLS) as program:
            with client.rollout("own", model="tiny:1", task_id="7", temperature=0.7, seed=1) as rollout:
                program.post(f"{rollout.url}/v1/chat/completions", json=body, headers=bearer(rollout.key))
                with pytest.raises(InvalidInput, match="reward"):
                    rollout.finish(2)
                rollout.finish(0.75, answer="Lima")
                with pytest.raises(NotFound):
                    rollout.finish(1)
            return rollout.trajectory

    trajectory = await asyncio.to_thread(drive)
    prompt, turn = trajectory.segments
    expected = plain_logprobs(plain_model(checkpoint), prompt.token_ids + turn.token_ids, 0.7)[prompt.size - 1 :]
    assert turn.author is Author.MODEL
    assert turn.logprobs == pytest.approx(expected.tolist(), abs=1e-3)

    monkeypatch.setattr(served, "FINISH_SECONDS", 0)
    async with sdk.AsyncClient(platform.address) as client:
        async with client.rollout("own", model="tiny:1", task_id="left"):
            pass
        async with client.rollout("own", model="tiny:1", task_id="failed") as rollout:
            await rollout.finish(failure="The reply was no JSON")
    await platform.services.rollouts.open_rollout(
        OpenRolloutRequest(model="tiny:1", run="own", task_id="lost", limits={"seconds": 0.01})
    )
    while (
        len(found := (await platform.services.store.list_trajectories(ListTrajectoriesRequest(run="own"))).trajectories)
        < 4
    ):
        await asyncio.sleep(0.02)
    assert {one.task_id: (one.stop_reason, one.verdict, one.score, one.model) for one in found} == {
        "7": ("answered", "correct", 0.75, "tiny:1"),
        "left": ("answered", "unscored", 0, "tiny:1"),
        "failed": ("crashed", "wrong", 0, "tiny:1"),
        "lost": ("time_limit", "unscored", 0, "tiny:1"),
    }


async def test_a_reward_that_the_store_did_not_take_is_sent_again_when_the_block_is_left(
    tmp_path, stand_ins, monkeypatch
):
    def fail(*arguments):
        monkeypatch.setattr(trajectory_rows, "put", put)
        raise Exhausted("The store is busy")

    put = trajectory_rows.put
    async with (
        replica(tmp_path, chat_models=await answering(stand_ins)) as (_, _, address),
        sdk.AsyncClient(address, api_key=KEYS["admin_key"]) as client,
    ):
        async with client.rollout("own", model="chat/m") as rollout:
            monkeypatch.setattr(trajectory_rows, "put", fail)
            with pytest.raises(Outage, match="busy"):
                await rollout.finish(0.75, answer="Lima")
        assert (rollout.trajectory.score, rollout.trajectory.answer) == (0.75, "Lima")
        with pytest.raises(InvalidInput, match=r"limits: A rollout has no such option.*calls"):
            await client.rollout("own", model="chat/m", limits={"calls": 1}).__aenter__()


async def answering(stand_ins):
    return {"m": chat_entry(await stand_ins(chat_server(lambda body: "Lima")), agent={"dialect": "native"})}


async def test_a_call_that_names_a_user_recalls_no_stored_note(tmp_path, stand_ins, http):
    provider = await stand_ins(chat_server(calling_in_chat("recall", query="cat")))
    chat = {"m": chat_entry(provider, agent={"tools": {"offered": ["recall"]}})}
    async with replica(tmp_path, chat_models=chat) as (services, gateway, _):
        await services.notes.put_notes(PutNotesRequest(user="ann", texts=["My cat is called Miso."]))
        body = BODY | {"model": "chat/m", "user": "ann"}
        when_served = await http.post(f"{gateway}/v1/chat/completions", json=body, headers=bearer(KEYS["admin_key"]))
        opened = await services.rollouts.open_rollout(OpenRolloutRequest(model="chat/m", run="own"))
        in_a_rollout = await post(http, opened, body)
        trajectory = await services.rollouts.finish_rollout(FinishRolloutRequest(key=opened.key))
    assert "Miso" in when_served.json()["choices"][0]["message"]["content"]
    assert NO_NOTES in in_a_rollout.json()["choices"][0]["message"]["content"]
    assert "Miso" not in trajectory.model_dump_json()


async def test_rollouts_that_are_open_when_their_replica_stops_are_stored_as_unscored(tmp_path, stand_ins, http):
    async with replica(tmp_path, chat_models=await answering(stand_ins)) as (services, _, _):
        await post(http, await services.rollouts.open_rollout(OpenRolloutRequest(model="chat/m", run="own")))
    async with replica(tmp_path) as (services, _, _):
        (stored,) = (await services.store.list_trajectories(ListTrajectoriesRequest(run="own"))).trajectories
    assert (stored.verdict, stored.stop_reason, stored.messages[-1].content) == ("unscored", "outage", "Lima")
    assert stored.stop_detail == "The agent service stopped before the rollout was finished."


async def test_no_project_takes_all_of_a_replicas_rollouts(services, monkeypatch):
    monkeypatch.setattr(relay, "MAX_ROLLOUTS", 8)
    for _ in range(2):  # Those that have ended count no longer.
        async with AsyncExitStack() as stack:
            for project, share in (("red", 4), ("blue", 2), ("green", 1)):
                for _ in range(share):
                    rollout = await stack.enter_async_context(
                        rollout_of(services, ScriptedChatPolicy(), project=project)
                    )
                    stack.push_async_callback(rollout.close)
                with pytest.raises(Exhausted, match=f"has {share} rollouts open"):
                    await stack.enter_async_context(rollout_of(services, ScriptedChatPolicy(), project=project))


async def test_a_project_whose_open_rollouts_hold_too_many_tokens_leaves_room_for_others(
    start, stand_ins, http, monkeypatch
):
    rollouts = (await start(chat_models=await answering(stand_ins))).rollouts

    async def called(project):
        opened = await rollouts.open_rollout(OpenRolloutRequest(project=project, model="chat/m", run="own"))
        return opened, await post(http, opened)

    first, answered = await called("red")
    monkeypatch.setattr(served, "MAX_HELD_TOKENS", 2 * answered.json()["usage"]["total_tokens"])
    _, refused = await called("red")
    assert (refused.status_code, "its share" in refused.text) == (503, True)
    other, answered = await called("blue")
    assert answered.status_code == 200
    for project, opened in (("red", first), ("blue", other)):
        await rollouts.finish_rollout(FinishRolloutRequest(project=project, key=opened.key))
    assert (await called("red"))[1].status_code == 200


@pytest.fixture
async def keyed(tmp_path, checkpoint, stand_ins):
    """With the models tiny:1 and chat/m in the project red."""
    async with (
        platform_with_keys(tmp_path, chat_models=await answering(stand_ins)) as keyed,
        open_platform(Settings(home=tmp_path, address=keyed.address, **KEYS), "red") as red,
    ):
        stored = await red.artifacts.put(checkpoint, Kind.CHECKPOINT)
        await keyed.own.store.register_version(RegisterVersionRequest(project="red", model="tiny", checkpoint=stored))
        yield keyed


async def spent_by(keyed, key):
    """Once the store has heard of any spending."""
    async with asyncio.timeout(60):
        while True:
            keys = await keyed.own.access.list_keys(ListKeysRequest(project="red"))
            if dollars := next(one.spent_dollars for one in keys if one.id == key.key.id):
                return dollars
            await asyncio.sleep(0.02)


async def test_the_key_that_opens_a_rollout_pays_for_each_call_and_only_its_project_can_finish_it(keyed, http):
    key = await keyed.key(Role.TRAINER)
    stranger = await keyed.services_with((await keyed.key(Role.TRAINER, "blue")).secret)
    body = BODY | {"max_tokens": 2, "logprobs": True}
    async with (
        sdk.AsyncClient(keyed.address, api_key=key.secret) as client,
        client.rollout("own", model="tiny:1") as rollout,
    ):
        cost = (await post(http, rollout, body)).json()["afm"]["usage"]["cost"]
        assert await spent_by(keyed, key) == pytest.approx(cost, abs=1e-9)
        for project, refusal in (("blue", NotFound), ("red", Forbidden)):
            with pytest.raises(refusal):
                await stranger.rollouts.finish_rollout(FinishRolloutRequest(project=project, key=rollout.key))
    assert await spent_by(keyed, key) == pytest.approx(cost, abs=1e-9)


@pytest.mark.parametrize("model", ["tiny:1", "chat/m"])
async def test_the_rollouts_of_a_key_that_is_spent_or_revoked_go_no_further(keyed, http, model):
    poor, revoked = await keyed.key(Role.TRAINER, monthly_dollars=1e-8), await keyed.key(Role.TRAINER)
    request, body = OpenRolloutRequest(project="red", model=model, run="own"), BODY | {"max_tokens": 2}
    first, second, third = [
        await (await keyed.services_with(key.secret)).rollouts.open_rollout(request) for key in (poor, poor, revoked)
    ]
    await post(http, first, body)
    assert await spent_by(keyed, poor) > 1e-8
    assert (await post(http, third, body)).status_code == 200
    await keyed.own.access.revoke_key(RevokeKeyRequest(project="red", id=revoked.key.id))
    for rollout, cause in ((second, "has spent its $1e-08"), (third, "has been revoked")):
        refused = await post(http, rollout, body | {"max_tokens": 3})
        ended = await keyed.own.rollouts.finish_rollout(FinishRolloutRequest(project="red", key=rollout.key, reward=1))
        assert (refused.status_code, cause in refused.text, ended.verdict) == (503, True, Verdict.UNSCORED)


@pytest.mark.parametrize(("model", "is_finished_first"), [("tiny:1", False), ("chat/m", False), ("chat/m", True)])
async def test_a_stream_that_is_cut_short_is_paid_for(keyed, http, monkeypatch, model, is_finished_first):
    async def write_and_hang(policy, request):
        request.on_text("Lima is")
        await asyncio.Event().wait()

    for kind in (ServedPolicy, ChatPolicy):
        monkeypatch.setattr(kind, "write_turn", write_and_hang)
    key = await keyed.key(Role.TRAINER)
    rollouts = (await keyed.services_with(key.secret)).rollouts
    opened = await rollouts.open_rollout(OpenRolloutRequest(project="red", model=model, run="own"))
    url, prices = f"{opened.url}/v1/chat/completions", Prices()
    async with http.stream("POST", url, json=BODY | {"stream": True}, headers=bearer(opened.key)):
        if is_finished_first:
            await rollouts.finish_rollout(FinishRolloutRequest(project="red", key=opened.key))
    dollars = await spent_by(keyed, key)
    assert dollars > len("Lima is") * prices.output_per_thousand / 1000
    if model == "chat/m":
        spent = await keyed.own.store.get_spending(GetSpendingRequest(project="red", run="own"))
        assert (spent.calls, spent.dollars) == (1, pytest.approx(dollars, abs=1e-9))
