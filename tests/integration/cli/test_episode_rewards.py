"""Tasks that are conversations, each with a verifier of its own, through the commands and the stages."""

import asyncio
import json

import pytest

from afm.core.errors import InvalidInput, Outage
from afm.core.messages import Message, ToolCall, ToolDescription
from afm.core.tasks import Task
from afm.core.trajectory import StopReason, Trajectory
from afm.ports.requests import KeepRequestRequest, PutFeedbackRequest
from afm.ports.reward import CheckVerifierRequest
from afm.recipe.loading import load_recipe
from afm_trainers.core.run import Run
from afm_trainers.core.scoring import EpisodeScorer
from afm_trainers.data.production import production_tasks
from tests.support.chat import bodies_at, chat_server, instant, using
from tests.support.chat_models import write_chat_checkpoint
from tests.support.command import afm
from tests.support.runs import RecordedProgress
from tests.support.stand_ins import chat_model, chat_settings
from tests.support.team import write_lines, write_recipe

PLUGINS = """
from afm.sdk import Episode, Score

def polite(episode: Episode):
    roles = [message.role for message in episode.messages]
    parts = {"messages": len(roles), "calls": len(episode.tool_calls)}
    return Score(score=float(episode.metadata["word"] in episode.prediction and roles[-1] == "assistant"), parts=parts)

def echo(episode):
    return episode.metadata
"""
TRACK = {"name": "track", "parameters": {"type": "object", "properties": {"order": {"type": "integer"}}}}
TRACKED = [{"name": "track", "arguments": {"order": 17}}]


def said(system, user):
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


ROWS = [
    {"id": "call", "messages": said("Use a tool.", "17?"), "tools": [TRACK], "answer": TRACKED},
    {"id": "idle", "messages": said("Use a tool.", "Hi"), "tools": [TRACK], "answer": []},
    {"id": "text", "messages": said("Chat.", "17?"), "tools": [TRACK], "answer": TRACKED},
    {"id": "own", "messages": said("Chat.", "Hi"), "verifier": "polite", "metadata": {"word": "track"}},
    {"id": "sum", "question": "Add.", "answer": "0.5", "verifier": "math"},
]


@pytest.fixture
def installed(tmp_path):
    folder = tmp_path / "plugins/team-1.dist-info"
    folder.mkdir(parents=True)
    (folder.parent / "team.py").write_text(PLUGINS)
    (folder / "METADATA").write_text("Name: team\nVersion: 1")
    (folder / "entry_points.txt").write_text("[afm.verifiers]\npolite = team:polite\necho = team:echo")
    return {"PYTHONPATH": str(folder.parent)}


def write(body):
    shown = json.dumps(body["messages"])
    if "Use a tool." in shown:
        return using("track", order=17)
    return instant("1/2" if "Add." in shown else json.dumps(TRACKED))


async def test_eval_and_infer_score_each_task_with_its_own_verifier(stand_ins, tmp_path, installed):
    server, path = await stand_ins(chat_server(write)), tmp_path / "tasks.jsonl"
    write_lines(path, ROWS)
    model, place = ["--model-url", f"{server.url}/v1", "--model", "a"], {"home": tmp_path / "home", "env": installed}
    done = await asyncio.to_thread(afm, "eval", path, *model, "--no-forced-modes", "--json", **place)
    report = json.loads(done.stdout)
    measured = report["models"][0]["adaptive"]
    assert (report["verifier"], measured["accuracy"]) == ("calls, math, polite", 0.6)
    assert measured["part_scores"] == {"calls": 0, "messages": 3}
    assert "Mean part scores" in (tmp_path / "home/evaluations/tasks/report.html").read_text()

    files = ["--input_file", path, "--output_file", tmp_path / "out.jsonl"]
    await asyncio.to_thread(afm, "infer", *files, *model, **place)
    write_lines(path, ROWS[::-1])
    await asyncio.to_thread(afm, "infer", *files, *model, **place)
    rows = [json.loads(line) for line in (tmp_path / "out.round_0.jsonl").read_text().splitlines()]
    verdicts = [(row["raw"]["id"], row["llm_judge"]) for row in rows]
    assert verdicts == [("sum", 1), ("own", 1), ("text", 0), ("idle", 0), ("call", 1)]
    assert (rows[1]["part_scores"], len(bodies_at(server))) == (measured["part_scores"], 10)

    write_lines(path, [*ROWS, ROWS[-2] | {"id": "typo", "verifier": "maths"}])
    refused = await asyncio.to_thread(afm, "eval", path, *model, code=2, **place)
    assert "Task 'typo': There is no verifier 'maths'" in refused.stderr
    assert len(bodies_at(server)) == 10


def test_score_takes_calls_and_a_plugins_bad_result_is_unscored(tmp_path, installed):
    truth = [{"track": {"order": [17]}}]
    results = [{"score": 0.25, "parts": {"a/b": -3}}, {"score": 1, "parts": {"a b": 1}}, {"parts": {}}]
    rows = [
        {"prediction": TRACKED, "answer": truth},
        {"prediction": json.dumps(TRACKED), "ground_truth": json.dumps(truth)},
        {"prediction": TRACKED, "answer": []},
        {"prediction": [], "answer": []},
        *({"prediction": "x", "verifier": "echo", "metadata": result} for result in results),
    ]
    write_lines(tmp_path / "rows", rows)
    done = afm("score", tmp_path / "rows", "--verifier", "calls", home=tmp_path / "home", code=1, env=installed)
    lines = list(map(json.loads, done.stdout.splitlines()))
    assert [line["score"] for line in lines] == [1, 1, 0, 1, 0.25, None, None]
    assert lines[4]["part_scores"] == {"a/b": -3}


async def test_a_malformed_call_is_wrong_where_no_call_is_expected(services):
    task = Task(id="a", question="Hi", answers=("[]",), tools=(ToolDescription(name="track"),), verifier="calls")
    scorer, ended = EpisodeScorer(services.reward, "default", "run", "exact"), StopReason.ANSWERED
    for calls, score in (((), 1), ((ToolCall(error="Not JSON"),), 0)):
        trajectory = Trajectory(question="Hi", answer="Hello", stop_reason=ended, tool_calls=calls)
        assert (await scorer.with_verdict(task, trajectory)).score == score


async def test_a_judge_marks_each_criterion_of_a_rubric(start, stand_ins):
    cases = []

    def mark(case):
        cases.append(case)
        scores = {"polite": 1, "asks": 0.5} if "Sorry" in case["work"][0]["content"] else {"polite": 1}
        return f"```json\n{json.dumps({'scores': scores, 'rationale': 'Because.'})}\n```"

    services = await start(**chat_settings("judge", await stand_ins(chat_model(mark))))
    rubric = {"polite": "Apologises.", "asks": {"criterion": "Asks for the order.", "weight": 3}}
    task = Task(id="a", messages=said("Be kind.", "Late!"), verifier="rubric", metadata={"rubric": rubric})
    messages = (*task.messages, Message(role="assistant", content="Sorry.", reasoning="Hm."))
    trajectory = Trajectory(answer="Sorry.", stop_reason=StopReason.ANSWERED, messages=messages, given_messages=2)
    scorer = EpisodeScorer(services.reward, "default", "run", "exact")
    for _ in range(2):
        scored = await scorer.with_verdict(task, trajectory)
        assert (scored.score, scored.part_scores) == (0.625, {"polite": 1, "asks": 0.5})
    (case,) = cases
    assert (case["conversation"], case["work"]) == (
        said("Be kind.", "Late!"),
        [{"role": "assistant", "content": "Sorry."}],
    )
    with pytest.raises(Outage, match="none of 3 replies"):
        await scorer.score(task, "No.")
    with pytest.raises(InvalidInput, match="AFM_JUDGE_URL"):
        await (await start()).reward.check_verifier(CheckVerifierRequest(verifier="rubric"))


async def test_feedback_on_one_question_in_two_conversations_makes_two_tasks(platform, tmp_path):
    requests = platform.services.requests
    for name in "ab":
        messages = (*said(name, "17?"), {"role": "assistant", "content": "No."})
        fields = {"messages": messages, "given_messages": 2, "tools": [{"name": "track"}], "question": "17?"}
        trajectory = Trajectory(answer="No.", stop_reason=StopReason.ANSWERED, **fields)
        await requests.keep_request(KeepRequestRequest(id=name, trajectory=trajectory))
        await requests.put_feedback(PutFeedbackRequest(id=name, feedback={"right_answer": json.dumps(TRACKED)}))
    recipe = load_recipe(write_recipe(tmp_path, ROWS, splits={"production": {}}))
    run = Run(recipe, platform.services, platform.artifacts, RecordedProgress(), platform.settings)
    found = {(task.messages[0].content, task.verifier, *task.answers) for task in await production_tasks(run)}
    assert found == {(name, "calls", '[{"track":{"order":[17]}}]') for name in "ab"}


def test_the_evaluate_stage_and_the_gate_run_conversations_greedy_beside_sampled(tmp_path, installed):
    rows = [ROWS[3] | {"id": n, "messages": said("Chat.", f"Hi {n}"), "tools": [TRACK]} for n in range(16)]
    model = {"pretrained": str(write_chat_checkpoint(tmp_path / "model"))}
    agent = {"dialect": "native", "limits": {"outputTokens": 8}}
    stages = {"evaluate": {"greedy": True}, "promote": {"floor": 0.5, "minTasks": 4}}
    recipe = write_recipe(tmp_path, rows, splits={"testShare": 0.5}, model=model, agent=agent, **stages)
    afm("run", recipe, home=tmp_path / "home", env=installed, code=3)
    report = json.loads(next((tmp_path / "home").rglob("report.json")).read_text())
    assert {name: found["tasks"] for name, found in report["evaluations"].items()} == {"base": 8, "base_greedy": 8}
    assert report["promotion"]["decision"] == "fail"
    listed = afm("trajectories", "--stage", "evaluate", "--json", home=tmp_path / "home").stdout
    episodes = [json.loads(line) for line in listed.splitlines()]
    assert sorted(one["sampling"]["temperature"] == 0 for one in episodes) == [False] * 8 + [True] * 8
    assert {(one["messages"][0]["content"], one["tools"][0]["name"]) for one in episodes} == {("Chat.", "track")}
