import json
import re
import subprocess
import sys

import grpc
import httpx
import pytest

from afm.text.control_codes import printable
from afm.v1 import agent_pb2, agent_pb2_grpc, search_pb2, search_pb2_grpc, trajectory_pb2
from tests.support.command import ROOT, afm, afm_json, afm_up

QUESTION = "Please name the emblem of Belava."


@pytest.fixture(scope="module")
def served(finished_run):
    with afm_up(finished_run[0]) as (_, address, _):
        yield finished_run[0], address


def test_up_starts_with_no_model_and_no_corpus_and_stops_cleanly(tmp_path):
    with afm_up(tmp_path) as (process, address, url), grpc.insecure_channel(address) as channel:
        assert address.startswith("127.0.0.1:")
        health = httpx.get(f"{url}/health", trust_env=False)
        assert (health.status_code, set(health.json()["services"].values())) == (200, {True})
        assert "no model in production" in afm("ask", "Hello?", home=tmp_path, code=2).stderr
        assert "already running" in afm("up", "--grpc-port", 0, "--http-port", 0, home=tmp_path, code=1).stderr

        (tmp_path / "corpus.jsonl").write_text('{"title": "Otters", "text": "They swim."}')
        assert "Indexed 1 documents" in afm("index", tmp_path / "corpus.jsonl", home=tmp_path).stdout
        found = search_pb2_grpc.SearchServiceStub(channel).Search(search_pb2.SearchRequest(query="otter"))
        assert [hit.snippet for hit in found.hits] == ["They swim."]
        process.terminate()
        assert process.wait() == 0


@pytest.mark.parametrize("mode", ["instant", "reasoning", "agentic"])
def test_ask_shows_an_answer_in_each_mode(served, mode):
    shown = afm("ask", QUESTION, "--mode", mode, "--temperature", 0, home=served[0]).stdout
    assert re.search(
        rf"\nAnswer: \w+\n(Sources: .*\n)?Mode: {mode}\. Tool calls: {int(mode == 'agentic')}\. .* Model: quickstart:2",
        shown,
    )
    assert ("<tool_response>" in shown) == (mode == "agentic")


def test_the_stream_ends_with_what_the_unary_call_returns(served):
    request = agent_pb2.AskRequest(question="Now compute 123*45.", sampling=trajectory_pb2.Sampling(temperature=0))
    with grpc.insecure_channel(served[1]) as channel:
        agent = agent_pb2_grpc.AgentServiceStub(channel)
        whole, events = agent.Ask(request), list(agent.AskStream(agent_pb2.AskStreamRequest(ask=request)))
        refusals = [
            agent.Ask.future(agent_pb2.AskRequest(**fields)).code().name
            for fields in ({}, {"question": "?", "model": "none"}, {"question": "?", "corpus": "none"})
        ]
    assert [event.WhichOneof("event") for event in events if not event.text] == [
        "mode",
        "segment",
        "tool_call",
        "segment",
        "segment",
        "result",
    ]
    assert (events[-1].result.answer, events[-1].result.usage) == (whole.answer, whole.usage)
    assert refusals == ["INVALID_ARGUMENT", "NOT_FOUND", "NOT_FOUND"]


def test_the_readmes_program_gets_an_answer(served):
    program = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert len(program.splitlines()) <= 10
    printed = subprocess.check_output([sys.executable, "-c", program.replace("127.0.0.1:50051", served[1])], text=True)
    assert "quickstart:2" in printed


def test_ask_needs_no_running_server_and_ignores_the_address_of_a_killed_one(trained_home):
    with afm_up(trained_home) as (process, _, _):
        process.kill()
    assert afm_json("ask", QUESTION, "--temperature", 0, home=trained_home)["stop_reason"] == "answered"


def test_doctor_says_why_the_jail_cannot_start_and_how_to_mend_it(tmp_path):
    assert all(finding["ok"] for finding in afm_json("doctor", home=tmp_path))
    missing = afm("doctor", home=tmp_path, env={"AFM_NSJAIL": "/nowhere/nsjail"}, code=1).stdout
    assert re.search(r"FAILED sandbox: .*/nowhere/nsjail was not found\n +To mend it: Point AFM_NSJAIL", missing)

    # The limit is set inside a user namespace of our own, and binds only that.
    forbid = ["unshare", "-Ur", "sh", "-c", 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"', "-"]
    forbidden = afm("doctor", "--json", home=tmp_path, launcher=[*forbid, sys.executable, "-m", "afm_cli"], code=1)
    (failure,) = [finding for finding in json.loads(forbidden.stdout) if not finding["ok"]]
    assert "clone" in failure["detail"]
    assert "sysctl user.max_user_namespaces" in failure["remedy"]


def test_help_imports_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "afm_cli", "--help"], capture_output=True, text=True
    )
    assert "rollback" in result.stdout
    assert not re.search(r"\| +(torch|grpc|sqlalchemy|numpy)$", result.stderr, re.MULTILINE)


def test_a_missing_extra_and_a_bad_variable_are_named(tmp_path):
    without = [sys.executable, "-c", "import sys; sys.modules['tantivy'] = None; import afm_cli.__main__"]
    assert "'services' extra" in afm("models", home=tmp_path, launcher=without, code=1).stderr
    assert "AFM_SANDBOX_SECONDS" in afm("models", home=tmp_path, env={"AFM_SANDBOX_SECONDS": "soon"}, code=2).stderr


def test_a_models_text_cannot_steer_the_terminal():
    assert printable("a\x1b[2Jb\rc\r\n\td") == "a\ufffd[2Jb\ufffdc\n\td"
