"""A team's own program plays a task: what it is given, what ends it, and whose fault its failure is."""

import asyncio
import json
import shlex
import socket
import sys

import pytest
from aiohttp import web

from afm.core.errors import AfmError, InvalidInput, Outage
from afm.core.trajectory import StopReason, Verdict
from afm.recipe.program import ProgramSpec
from afm.recipe.rl import RlSpec
from afm.runtime.settings import Settings
from afm_trainers.core.programs import faults
from afm_trainers.core.programs.launchers import open_launcher
from afm_trainers.core.programs.program import NO_CALL
from afm_trainers.rl.rewards import rewards_of
from tests.support import own_agent
from tests.support.chat_models import ScriptedChatPolicy
from tests.support.environments import task_in
from tests.support.programs import AGENT, COMMAND, play_with, player, task_to, until_ended


class BrokenPolicy(ScriptedChatPolicy):
    async def write_turn(self, request):
        raise Outage("The sampler is down")


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def outcome(episode):
    return episode.verdict, episode.stop_reason


async def test_it_gets_the_task_and_its_rollout_and_neither_answers_nor_secrets(services, monkeypatch, tmp_path):
    for name in ("AFM_SERVICE_KEY", "OPENAI_API_KEY", "AWS_SECRET_ACCESS_KEY", "AN_MCP_TOKEN", "TOOL_KEY"):
        monkeypatch.setenv(name, f"secret-of-the-{name}")
    task = task_to("show", answers=("zebra",), shop=3, GroundTruth="zebra", rubric=["Says zebra"])
    given = {"env": {"REGION": "north"}, "pass_env": ["TOOL_KEY"], "folder": tmp_path}
    episode = await play_with(services, task, command=shlex.join(COMMAND), **given)

    seen = json.loads(episode.answer)
    messages = [{"role": "user", "content": "What is 2+2?"}]
    metadata = {"do": "show", "shop": 3}
    assert seen["task"] == {"id": "sum", "question": "What is 2+2?", "messages": messages, "metadata": metadata}
    assert [value for value in seen["env"].values() if value.startswith("secret")] == ["secret-of-the-TOOL_KEY"]
    assert (seen["env"]["REGION"], seen["folder"]) == ("north", str(tmp_path))
    assert seen["env"]["OPENAI_BASE_URL"] == seen["env"]["ANTHROPIC_BASE_URL"] + "/v1"
    with pytest.raises(RuntimeError):  # The key has died with the rollout.
        await asyncio.to_thread(own_agent.ask, seen["env"], messages)


async def test_its_last_line_is_an_answer_or_a_reward(services):
    for line, answers, answer, score in (
        ("4", ["4"], "4", 1),
        ("5", ["4"], "5", 0),
        ('{"answer": 4}', ["4"], "4", 1),
        ('{"total": 4}', ["4"], '{"total": 4}', 0),
        ('{"reward": 0.75, "loss": NaN, "answer": "\\ud83d"}', [], "\N{REPLACEMENT CHARACTER}", 0.75),
        ('{"reward": 0.75}', [], "", 0.75),
        ('{"answer": "4", "reward": 0.25}', ["4"], "4", 0.25),
    ):
        episode = await play_with(services, task_to(line=line, answers=answers))
        assert (episode.answer, episode.score, episode.verdict) == (answer, score, Verdict.of(score))
    assert outcome(await play_with(services, task_to(line='{"answer": null}'))) == (
        Verdict.WRONG,
        StopReason.NO_ANSWER,
    )
    for line, message in (
        ('{"reward": 5}', "from 0 to 1, and is 5"),
        ("4", "the program gave no reward"),
        ('{\n  "answer": "4"\n}', "last line is }. Print the result as JSON on one line"),
        ("{'answer': '4'}", "Print the result as JSON on one line"),
    ):
        with pytest.raises(InvalidInput, match=message):
            await play_with(services, task_to(line=line, answers=()))


async def test_a_model_cannot_award_itself_the_reward(services):
    for answers, written in ((["4"], '{"reward": 1}'), ([], 'Well.\n{ "reward": 1 }'), ([], '{"reward": 99}')):
        episode = await play_with(services, task_to(answers=answers), written)
        assert (episode.verdict, episode.score) == (Verdict.WRONG, 0)


async def test_a_failure_before_the_first_reply_is_a_fault_of_the_set_up(services, monkeypatch):
    monkeypatch.setenv("TOOL_KEY", "a key of the team's")
    for task, spec, message in (
        (task_to("fail first"), {"pass_env": ["TOOL_KEY"]}, r"with 1\.\n.*\nNo module .* \[hidden\] and \[hidden\]$"),
        (task_to(fields={"temperature": 7}), {}, "Its call was refused: .*temperature"),
        (
            task_to(),
            {"command": "echo Importing >&2; sleep 600", "limits": {"seconds": 1}},
            "1 seconds.\n.*\nImporting",
        ),
        (task_to(), {"command": "true"}, "neither an answer nor a reward"),
        (task_to(), {"command": "no-such-agent"}, "no-such-agent: .*not found"),
        (task_to(), {"command": ["no-such-agent"]}, "cannot be started: no-such-agent: No such file"),
        (task_to(), {"pass_env": ["UNSET_KEY"]}, "inherits the variable UNSET_KEY, which is not set"),
        (task_to(), {"settings": Settings(programs_in_pods=True)}, "name its `image`"),
        (task_to(), {"settings": Settings(programs_in_pods=True), "image": "ours"}, "programs.enabled is false"),
    ):
        with pytest.raises(InvalidInput, match=message):
            await play_with(services, task, **spec)


async def test_what_the_model_caused_is_wrong_and_an_outage_is_unscored(services):
    crashed = await play_with(services, task_to("parse"), "four")
    assert outcome(crashed) == (Verdict.WRONG, StopReason.CRASHED)
    assert crashed.stop_detail.endswith("invalid literal for int() with base 10: 'four'")
    looping = await play_with(services, task_to("loop"), limits={"calls": 3})
    assert (*outcome(looping), len(looping.branches)) == (Verdict.WRONG, StopReason.STEP_LIMIT, 3)
    wordy = await play_with(services, task_to(), "a long reply", limits={"output_tokens": 5})
    assert outcome(wordy) == (Verdict.WRONG, StopReason.TOKEN_LIMIT)
    too_long = await play_with(services, task_to(), policy=ScriptedChatPolicy("4", limits={"context_length": 16}))
    assert outcome(too_long) == (Verdict.WRONG, StopReason.REFUSED)

    for do in ("reply", "hide errors"):
        episode = await play_with(services, task_to(do), policy=BrokenPolicy())
        assert (*outcome(episode), episode.score) == (Verdict.UNSCORED, StopReason.OUTAGE, 0)


async def test_a_result_for_which_no_call_arrived_is_unscored(services, caplog):
    with socket.socket() as taken:  # Ours, and it takes no connection.
        taken.bind(("127.0.0.1", 0))
        cut_off = Settings(gateway_url=f"http://127.0.0.1:{taken.getsockname()[1]}")
        for task, settings, cause in (
            (task_to("hide errors"), cut_off, "can it reach that URL"),
            (task_to("hide errors", fields={"temperature": 7}), None, "Its call was refused"),
            (task_to("skip the model"), None, "Does it read OPENAI_BASE_URL"),
        ):
            episode = await play_with(services, task, settings=settings)
            assert (*outcome(episode), episode.score) == (Verdict.UNSCORED, StopReason.OUTAGE, 0)
            assert episode.stop_detail.startswith(NO_CALL)
            assert cause in episode.stop_detail
    assert "neither measures nor trains" in caplog.text


async def test_once_it_has_worked_only_failures_in_a_row_stop_the_run(services, monkeypatch, caplog):
    def failing(name):
        return task_to("fail first").model_copy(update={"id": name})

    monkeypatch.setattr(faults, "MAX_FAILED_TASKS", 2)
    async with player(services) as play:
        early, good = await asyncio.gather(play(failing("a")), play(task_to()))  # Whichever ends first.
        assert (outcome(early), good.verdict) == ((Verdict.UNSCORED, StopReason.OUTAGE), Verdict.CORRECT)
        assert "No module named 'tools'" in early.stop_detail
        assert "No module named 'tools'" in caplog.text
        await play(task_to())
        for line, answers in (('{"reward": NaN}', ["4"]), ("4", ())):  # Both are one task's.
            assert (await play(task_to(line=line, answers=answers))).verdict is Verdict.UNSCORED
        with pytest.raises(AfmError, match=r"(?s)failed on 2 tasks in a row.*No module") as stopped:
            await play(failing("b"))
        assert stopped.type is AfmError
    async with player(services) as play:
        stops = await asyncio.gather(play(failing("a")), play(failing("b")), return_exceptions=True)
        assert [type(stop) for stop in stops] == [InvalidInput] * 2
    async with player(services, policy=BrokenPolicy()) as play:  # A call that meets an outage has still arrived.
        await play(task_to())
        assert (await play(failing("a"))).verdict is Verdict.UNSCORED


async def test_in_an_environment_only_repeats_of_the_programs_own_tools_are_penalised(services, sample_environments):
    program = (
        "import os; from own_agent import *; "
        "print(work(os.environ, 'Count.', 'Go.', 'look_up', 'word', str.upper) or 'Done')"
    )
    spec = {"command": [sys.executable, "-S", "-c", program], "folder": AGENT.parent}
    rewards = []
    for repeated in (call("add", amount=0), call("look_up", word="two")):
        episode = await play_with(services, task_in("tally"), repeated, repeated, call("add", amount=2), "Done", **spec)
        assert episode.program_tools == ("look_up",)
        rewards += rewards_of([episode], RlSpec(algorithm="grpo", reward={"repetition_penalty": 0.25}), 1000)
    assert rewards == [1, 0.75]


async def pids_in(file):
    async with asyncio.timeout(60):
        while not (file.exists() and file.read_text().endswith("\n")):
            await asyncio.sleep(0.02)
    return file.read_text().split()


async def test_its_process_group_ends_with_it(services, tmp_path):
    finished = await play_with(services, task_to("leave a child", pids=str(tmp_path / "left")))
    assert finished.verdict is Verdict.CORRECT
    await until_ended(await pids_in(tmp_path / "left"))

    playing = asyncio.create_task(play_with(services, task_to("hang", pids=str(tmp_path / "cancelled"))))
    pids = await pids_in(tmp_path / "cancelled")
    playing.cancel()
    await asyncio.wait([playing])
    await until_ended(pids)

    late = await play_with(services, task_to("hang", pids=str(tmp_path / "late")), limits={"seconds": 3})
    assert outcome(late) == (Verdict.WRONG, StopReason.TIME_LIMIT)
    await until_ended(await pids_in(tmp_path / "late"))


async def test_its_process_group_ends_when_we_are_killed(tmp_path):
    command = ["sh", "-c", "read -r task; trap '' TERM; kill -TERM 0; sleep 600 & echo $$ $! > pids; wait"]
    code = (
        "import asyncio, os; from afm.runtime.processes.group import *; "
        f"asyncio.run(run_in_group({command}, os.environ, {str(tmp_path)!r}, b'', Tail(1), Tail(1)))"
    )
    ours = await asyncio.create_subprocess_exec(sys.executable, "-c", code)
    pids = await pids_in(tmp_path / "pids")
    ours.kill()
    await ours.wait()
    await until_ended(pids)


async def test_only_so_many_run_at_once_and_a_flood_of_output_is_not_kept():
    spec = ProgramSpec(command="head -c 20000000 /dev/zero | tee /dev/stderr; printf '\\nlast\\r\\n'")
    async with open_launcher(spec, "default", None, Settings(program_processes=1)) as launcher:
        async with launcher() as launch:
            waiting = asyncio.create_task(launcher().__aenter__())
            line = await launch.run({"unread": "a" * 2**20}, {"OPENAI_BASE_URL": "http://127.0.0.1/v1"})
            assert (line, len(launch.stderr), waiting.done()) == ("last", 2**14, False)
        await waiting


async def test_an_environment_asks_offers_its_tools_replies_and_scores(services, sample_environments):
    task = task_in("customer", question="I want a refund.", metadata={"order": 7, "do": "fail first"})
    episode = await play_with(services, task, "Which order?", call("refund", order=7), "It is refunded.")
    assert (episode.verdict, episode.environment) == (Verdict.CORRECT, "customer")
    assert [one.content for one in episode.messages[:3]] == ["I want a refund.", "Which order?", "It is 7."]
    assert ([tool.name for tool in episode.tools], len(episode.branches)) == (["refund"], 1)

    for how, verdict in (("fault", Verdict.WRONG), ("down", Verdict.UNSCORED)):
        assert (await play_with(services, task_in("tally"), call("misbehave", how=how))).verdict is verdict


async def test_an_agent_at_a_url_is_posted_each_episode(services, stand_ins):
    async def agent(request):
        assert request.headers["Authorization"] == "Bearer its-own-key"
        task = await request.json()
        try:
            return web.json_response(await asyncio.to_thread(own_agent.play, task, task["env"]))
        except ValueError as error:
            return web.Response(status=500, text=str(error))

    server = await stand_ins(agent)
    where = {"url": server.url, "settings": Settings(program_key="its-own-key")}
    assert (await play_with(services, task_to(), **where)).verdict is Verdict.CORRECT
    crashed = await play_with(services, task_to("parse"), "four", **where)
    assert (crashed.verdict, "'four'" in crashed.stop_detail) == (Verdict.WRONG, True)
    server.first = [web.Response(status=503), web.Response(status=404, text="No route for its-own-key")]
    assert (await play_with(services, task_to(), **where)).verdict is Verdict.UNSCORED
    with pytest.raises(InvalidInput, match=r"answered 404.\nIt wrote:\nNo route for \[hidden\]"):
        await play_with(services, task_to(), **where)
    await server.stop()
    with pytest.raises(InvalidInput, match="cannot be reached"):
        await play_with(services, task_to(), **where)
