"""Metrics against a real Prometheus, and traces and logs across real processes."""

import asyncio
import json
import re
import subprocess
import time
from collections import Counter
from contextlib import contextmanager, suppress

import httpx
import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families
from ruamel.yaml import YAML

from afm.client.bulk_upload import index_documents
from afm.ports.reward import ScoreRequest
from afm.ports.sandbox import ExecuteRequest
from afm.ports.search import Document, IndexCorpusRequest
from afm.telemetry import prometheus as exposition
from afm.telemetry.metrics import COST, METRICS
from afm.telemetry.settings import TelemetrySettings
from afm.telemetry.setup import telemetry
from afm_operator.agent_model import KIND
from afm_operator.core.controller import Controller
from afm_operator.core.leader_election import lead
from afm_trainers.metrics.log import metrics_log
from tests.support.chat import calling, chat_entry, chat_server
from tests.support.command import ROOT, afm_serve
from tests.support.fake_jobs import fake_items, fake_job
from tests.support.postgres import free_port
from tests.support.runs import run_on
from tests.support.stand_ins import serper, serper_settings
from tests.support.with_keys import platform_with_keys

PROGRAMS, FILES = ROOT / ".venv/programs/bin", ROOT / "charts/afm/files"
RULES = {rule["alert"]: rule for rule in YAML(typ="safe").load(FILES / "alerts.yaml")["groups"][0]["rules"]}
QUESTION = {"model": "chat/m", "messages": [{"role": "user", "content": "Where do otters live?"}]}


@pytest.fixture
async def chat(stand_ins):
    return {"m": chat_entry(await stand_ins(chat_server(calling("web_search", query="otters"))))}


async def readings_at(port):
    async with httpx.AsyncClient(trust_env=False) as http:
        text = (await http.get(f"http://127.0.0.1:{port}/metrics")).text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


@contextmanager
def prometheus(folder, target):
    job = {
        "job_name": "afm",
        "honor_labels": True,
        "static_configs": [{"targets": [f"127.0.0.1:{target}"], "labels": {"namespace": "afm"}}],
    }
    config = {
        "global": {"scrape_interval": "200ms"},
        "scrape_configs": [job],
        "rule_files": [str(FILES / "alerts.yaml")],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    command = [PROGRAMS / "prometheus", f"--web.listen-address={address}", "--log.level=error"]
    command.append("--storage.tsdb.min-block-duration=1d")  # So that it takes samples that are hours old.
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            yield f"http://{address}"
        finally:
            process.kill()


async def test_every_query_of_the_dashboard_finds_data_in_a_real_prometheus(
    operator_harness, chat, stand_ins, tmp_path
):
    panels = [panel for panel in json.loads((FILES / "dashboard.json").read_text())["panels"] if "targets" in panel]
    variables = {"$namespace": "afm", "$project": ".*", "$__rate_interval": "1m"}
    empty = {
        panel["title"]: re.sub(r"\$\w+", lambda name: variables[name[0]], panel["targets"][0]["expr"])
        for panel in panels
    }
    assert len(empty) == len(panels) > 20
    port, platform, provider = free_port(), operator_harness.platform, serper_settings(await stand_ins(serper))
    await operator_harness.apply({"kind": "AgentModel", "metadata": {"name": "one"}, "spec": {"model": "nobody"}})
    loop = Controller(KIND, operator_harness.cluster, operator_harness.services, operator_harness.settings)

    with telemetry(TelemetrySettings(metrics_port=port), "up"), prometheus(tmp_path, port) as url:
        operating = asyncio.create_task(lead(operator_harness.cluster, operator_harness.settings, loop.run))
        async with (
            platform_with_keys(
                tmp_path / "served", service_key=None, chat_models=chat, cache_seconds=0.1, **provider
            ) as keyed,
            metrics_log(run_on(platform), "rl", 10) as log,
            httpx.AsyncClient(base_url=url, trust_env=False) as http,
            asyncio.timeout(180),
        ):
            await fake_job(platform, tmp_path, fake_items(2)).run(1)
            await keyed.own.reward.score(ScoreRequest(prediction="a", answers=["a"]))
            await keyed.own.sandbox.execute(ExecuteRequest(code="1"))
            log.add(1, {"reward": 0.5, "mode_share/instant": 0.25})
            while empty:
                (await keyed.http.post("/v1/chat/completions", json=QUESTION)).raise_for_status()
                await asyncio.sleep(0.3)
                with suppress(httpx.TransportError):
                    for title, query in list(empty.items()):
                        reply = await http.get("/api/v1/query", params={"query": query})
                        assert reply.status_code in (200, 503), reply.text
                        if reply.is_success and any(one["value"][1] != "NaN" for one in reply.json()["data"]["result"]):
                            del empty[title]
            (group,) = (await http.get("/api/v1/rules")).json()["data"]["groups"]
        operating.cancel()
        await asyncio.wait([operating])
        seen = {sample.name.removesuffix("_sum") for sample in await readings_at(port)}
    assert [rule["name"] for rule in group["rules"]] == list(RULES)
    assert set(METRICS) - seen == {"afm_lost_spans_total", "afm_sandbox_ready"}  # Nothing here traces or probes.


def series(name, values, **labels):
    """Only what the code could have written. It has a value for each minute."""
    assert set(labels) == set(METRICS[name].labels)
    return name, labels, values


async def test_each_alert_finds_its_problem_and_no_other(stand_ins, tmp_path):
    """Each problem is in a namespace of its own, and has lasted for 80 minutes."""
    rising, slowly, ones = range(0, 4800, 60), range(80), [1] * 80
    call, stage = {"service": "store", "method": "A"}, {"project": "p", "run": "r", "stage": "rl"}
    episode = {"purpose": "serve", "project": "p", "model": "m", "mode": "instant"}
    healthy = [
        series("afm_rpc_calls_total", rising, **call, code="OK"),
        series("afm_rpc_calls_total", rising, **call, code="NOT_FOUND"),
        series("afm_rpc_calls_total", slowly, **call, code="UNAVAILABLE"),
        series("afm_episodes_total", rising, **episode, stop_reason="answered"),
        series("afm_episodes_total", slowly, **episode, stop_reason="step_limit"),
        series("afm_provider_calls_total", slowly, provider="serper", outcome="answered"),
        series("afm_training_planned_steps", [100] * 80, **stage),
        series("afm_operator_turns_total", rising, kind="Promotion", outcome="done"),
    ]
    problems = {
        "none": [
            series("afm_sandbox_ready", ones),
            series("afm_operator_leader", ones),
            series("afm_training_step", slowly, **stage),
        ],
        "AfmServiceErrors": [series("afm_rpc_calls_total", rising, **call, code="INTERNAL")],
        "AfmCallsRefused": [series("afm_rpc_calls_total", rising, **call, code="RESOURCE_EXHAUSTED")],
        "AfmEpisodesLostToOutages": [series("afm_episodes_total", rising, **episode, stop_reason="outage")],
        "AfmModelGivesNoAnswer": [series("afm_episodes_total", rising, **episode, stop_reason="bad_format")],
        "AfmProviderFailing": [series("afm_provider_calls_total", rising, provider="serper", outcome="failed")],
        "AfmSandboxDown": [series("afm_sandbox_ready", [0] * 80)],
        "AfmTrainingStalled": [series("afm_training_step", ones, **stage)],
        "AfmOperatorHasNoLeader": [series("afm_operator_leader", ones[:60])],
        "AfmOperatorTurnsFailing": [series("afm_operator_turns_total", slowly, kind="Promotion", outcome="failed")],
    }
    start, lines = int(time.time()) - 80 * 60, []
    for namespace, more in problems.items():
        for name, labels, values in healthy + more:
            selector = ",".join(f'{label}="{value}"' for label, value in (labels | {"namespace": namespace}).items())
            lines += [f"{name}{{{selector}}} {value} {start + 60 * minute}000\n" for minute, value in enumerate(values)]

    async def history(request):
        return web.Response(text="".join(lines))

    async def namespaces_of(query):
        with suppress(httpx.TransportError, json.JSONDecodeError):  # While it starts.
            found = (await http.get("/api/v1/query", params={"query": query})).json()["data"]["result"]
            return [one["metric"]["namespace"] for one in found]

    with prometheus(tmp_path, (await stand_ins(history)).port) as url:
        async with httpx.AsyncClient(base_url=url, trust_env=False) as http:
            while not await namespaces_of("afm_sandbox_ready"):
                await asyncio.sleep(0.1)
            assert {name: await namespaces_of(rule["expr"]) for name, rule in RULES.items()} == {
                name: [name] for name in problems if name != "none"
            }


async def test_an_episode_is_one_trace_across_processes_and_its_log_line_and_cost_agree(chat, stand_ins, tmp_path):
    async def accept(request):
        return web.Response(content_type="application/x-protobuf")

    collector, port = await stand_ins(accept), free_port()
    told = {
        "AFM_TRACES_URL": f"{collector.url}/v1/traces",
        "AFM_TRACES_HEADERS": '{"x-key": "hidden"}',
        "AFM_LOG_FORMAT": "json",
    }

    logs = {service: tmp_path / f"{service}.log" for service in ("search", "gateway")}

    def ask_through_two_processes():
        with logs["search"].open("w") as log, afm_serve("search", home=tmp_path, env=told, stderr=log) as search:
            own = {"AFM_ADDRESSES__SEARCH": search, "AFM_CHAT_MODELS": json.dumps(chat), "AFM_METRICS_PORT": str(port)}
            with (
                logs["gateway"].open("w") as gateway_log,
                afm_serve("gateway", home=tmp_path, env=told | own, stderr=gateway_log) as url,
            ):
                reply = httpx.post(f"{url}/v1/chat/completions", json=QUESTION, trust_env=False, timeout=100)
                return reply, asyncio.run(readings_at(port))

    async with platform_with_keys(tmp_path, service_key=None) as keyed:
        await index_documents(
            keyed.own.search, IndexCorpusRequest(), [Document(url="doc:1", title="Otters", text="Oban.")]
        )
    reply, readings = await asyncio.to_thread(ask_through_two_processes)

    trace, cost = reply.headers["x-trace-id"], reply.json()["afm"]["usage"]["full_cost"]
    assert {request.headers["x-key"] for request in collector.requests} == {"hidden"}
    spans = {
        span.span_id: (
            next(one.value.string_value for one in sent.resource.attributes if one.key == "service.name"),
            span,
        )
        for request in collector.requests
        for sent in ExportTraceServiceRequest.FromString(request.body).resource_spans
        for span in sent.scope_spans[0].spans
    }
    assert {span.trace_id.hex() for _, span in spans.values()} == {trace}

    def path_to(span):
        return [*path_to(spans[span.parent_span_id][1]), span.name] if span.parent_span_id else [span.name]

    (searching,) = (
        span
        for service, span in spans.values()
        if (service, span.name) == ("afm-search", "afm.v1.SearchService/Search")
    )
    episode = ["POST /v1/chat/completions", "afm.v1.AgentService/Ask", "invoke_agent chat/m"]
    assert path_to(searching) == [*episode, "execute_tool web_search", searching.name]
    assert Counter(span.name for _, span in spans.values())["chat chat/m"] == 2
    (agent,) = (span for _, span in spans.values() if span.name == episode[-1])
    said = {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in agent.attributes}
    assert (said["gen_ai.operation.name"], said["gen_ai.usage.output_tokens"]) == (
        "invoke_agent",
        reply.json()["usage"]["completion_tokens"],
    )

    # All that either process wrote to stderr, from its start to its end, must be JSON.
    logged = "".join(path.read_text() for path in logs.values())
    (line,) = (line for line in map(json.loads, logged.splitlines()) if line["message"] == "An episode ended")
    (counted,) = (sample for sample in readings if sample.name == COST.name)
    assert (line["trace_id"], line["component"], line["cost"], counted.value) == (trace, "gateway", cost, cost)
    assert counted.labels == {"purpose": "serve", "project": "default", "model": "chat/m", "mode": "agentic"}
    everything = logged.encode() + b"".join(request.body for request in collector.requests)
    assert not any(private in everything for private in (b"otters", b"Oban", b"hidden"))


async def test_made_up_names_cannot_grow_the_metrics_and_totals_stay_right(monkeypatch):
    monkeypatch.setattr(exposition, "MAX_LABEL_SETS", 5)
    with telemetry(TelemetrySettings(metrics_port=(port := free_port())), "up"):
        for number in range(50):
            COST.record(1, "serve", f'project "{number}"\n', "m", "instant")
        costs = [sample.value for sample in await readings_at(port) if sample.name == COST.name]
    assert (len(costs), sum(costs)) == (6, 50)
