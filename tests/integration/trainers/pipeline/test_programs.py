"""Every stage and command with a team's own program as the agent."""

import asyncio
import json
import re
import shlex
import shutil
import sys
from itertools import cycle
from unittest.mock import AsyncMock

import pytest

from afm.core.errors import AfmError, Exhausted, InvalidInput, Outage
from afm.core.trajectory import Author, StopReason, Trajectory, Verdict
from afm.ports.access import CreateKeyRequest, Role
from afm.ports.store import Kind, ListTrajectoriesRequest
from afm.recipe.program import ProgramSpec
from afm.runtime.settings import Settings
from afm_cli.commands.program_options import program_of
from afm_cli.host.platform import open_platform
from afm_services.gateway.server import serve_gateway
from afm_trainers.data.datasets import DataSet
from afm_trainers.evaluation import promotion
from afm_trainers.pipeline import runner
from afm_trainers.pipeline.dry_run import describe_run
from afm_trainers.pipeline.preflight import check_recipe
from afm_trainers.pipeline.report import RunReport
from afm_trainers.pipeline.stored_gate import reopen_gate
from afm_trainers.rl.first_pass import FirstPass
from tests.support import own_agent
from tests.support.chat import chat_entry
from tests.support.chat_models import write_chat_checkpoint
from tests.support.command import afm_here
from tests.support.programs import AGENT, COMMAND, large_model, task_to
from tests.support.runs import run_on
from tests.support.team import sums, write_lines, write_recipe

PROGRAM = {"command": f"{shlex.quote(sys.executable)} -S own_agent.py"}
NO_GATE = {"floor": 0, "minTasks": 2}


def recipe_in(folder, tasks, **spec):
    shutil.copy(AGENT, folder)
    return ["run", write_recipe(folder, tasks, **spec)]


def told_to(do, rows, **more):
    return [row | {"metadata": {"do": do, **more}} for row in rows]


async def finish(run):
    await runner.execute(run, await runner.plan(run, check_recipe(run.spec)))
    return run


async def pending(run):
    return [stage.name for stage in await runner.plan(run, False)]


async def rows_of(run):
    return list((await DataSet.fetch(run.artifacts, run.artifact("distill", "dataset"))).trajectories())


@pytest.fixture
async def teacher(stand_ins):
    return await stand_ins(large_model)


@pytest.fixture
async def taught(teacher, tmp_path):
    """The platform, with the stand-in as chat/large."""
    settings = Settings(home=tmp_path / "home", chat_models={"large": chat_entry(teacher)})
    async with open_platform(settings, "default") as platform:
        yield platform


async def test_rl_trains_on_the_programs_reward_and_the_same_agent_uses_the_promoted_model(platform, tmp_path):
    questions = [{"id": str(number), "question": f"Word {number}?"} for number in range(60)]
    command = recipe_in(
        tmp_path,
        told_to("grade", questions, fields={"temperature": 0.1, "top_p": 0.5, "max_tokens": 8}),
        splits={"validationShare": 0.03, "testShare": 0.34},
        agent={"program": PROGRAM, "limits": {"contextLength": 256}},
        model={"pretrained": str(write_chat_checkpoint(tmp_path / "model"))},
        rl={"algorithm": "grpo", "steps": 2, "queriesPerStep": 2, "groups": {"size": 3}, "learningRate": 1e-3},
        evaluate={},
        promote=NO_GATE,
    )
    run = await finish(run_on(platform, command=command))

    details = run.results["rl"].details
    assert details["weights_changed"]
    assert all(step["sampler_gap"] < 1e-3 for step in details["steps"])  # Whatever sampling the program asked for.
    stored = (await run.services.store.list_trajectories(ListTrajectoriesRequest(page_size=1000))).trajectories
    assert {(one.stage, one.sampling.temperature) for one in stored} == {("rl", 1), ("evaluate", 0.1)}
    assert all(
        one.score == sum(map(str.isalpha, one.messages[-1].content)) / len(one.messages[-1].content or " ")
        for one in stored
    )
    assert (await run.resolve("distilled@production")).reference == details["version"]

    async with serve_gateway(platform.address, 0, platform.settings) as url:
        served = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "none", "AFM_MODEL": "distilled"}
        task = {
            "messages": [{"role": "user", "content": "Word?"}],
            "metadata": {"do": "grade", "fields": {"max_tokens": 8}},
        }
        assert json.loads(await asyncio.to_thread(own_agent.play, task, served))["answer"]

    assert await pending(run_on(platform, command=command)) == []
    (tmp_path / "own_agent.py").write_text(AGENT.read_text() + "# Changed.\n")
    assert await pending(run_on(platform, command=command)) == ["rl", "evaluate", "promote"]


async def test_the_gate_plays_both_models_in_one_agent_and_only_in_one_that_is_trusted(platform, tmp_path, monkeypatch):
    monkeypatch.setenv("TOOL_KEY", "a key of the team's")
    program = PROGRAM | {"env": {"REGION": "far north"}, "passEnv": ["TOOL_KEY"], "limits": {"calls": 7}}
    command = recipe_in(
        tmp_path,
        told_to("reply", sums(*[2] * 4), fields={"max_tokens": 1}),
        splits={"testShare": 0.5},
        agent={"program": program, "limits": {"contextLength": 256}},
        model={"pretrained": str(write_chat_checkpoint(tmp_path / "model"))},
        evaluate={},
        promote=NO_GATE,
    )
    run = await finish(run_on(platform, command=command))
    candidate, shared = await run.resolve("distilled:1"), Settings(address=platform.address)
    measure = AsyncMock(wraps=promotion.evaluate_checkpoint)
    monkeypatch.setattr(promotion, "evaluate_checkpoint", measure)

    def reopen(settings=platform.settings, given=None):
        return reopen_gate("distilled", run.services, run.artifacts, run.progress, settings, given)

    async def measures_again(*arguments):
        measure.reset_mock()
        reopened, gate = await reopen(*arguments)
        await promotion.run_gate(reopened, candidate, gate)
        return measure.called

    assert not await measures_again()
    with pytest.raises(InvalidInput, match=f"here unasked.*copy of its folder .{tmp_path}.") as refused:
        await reopen(shared)
    flags = shlex.split(str(refused.value).partition(", and add ")[2])
    assert flags[::2] == ["--agent-command", "--agent-env", "--agent-env"]
    monkeypatch.chdir(tmp_path)
    assert not await measures_again(shared, program_of(flags[1], None, flags[3::2], None, None))  # It is the same.
    assert not any("Warning: the run's own" in message for message in run.progress.messages)

    other = (await reopen(shared, program_of("other", None, None, 5, None)))[0].spec.agent.program
    assert other == ProgramSpec(command="other", limits={"seconds": 5, "calls": 7})
    assert "had REGION, TOOL_KEY, which this one gets only by --agent-env" in run.progress.messages[-1]
    (tmp_path / "own_agent.py").write_text(AGENT.read_text() + "# Changed.\n")
    assert await measures_again()

    await runner.store_recipe(run_on(platform, "agent.program={url: 'http://me:word@127.0.0.1/a'}", command=command))
    await reopen(Settings(address=platform.address, programs_in_pods=True))  # A Promotion's Job has nobody to ask.
    await run.services.access.create_key(CreateKeyRequest(name="colleague", role=Role.TRAINER))
    for settings in (shared, platform.settings):
        with pytest.raises(InvalidInput, match=r"here unasked.*add --agent-url http://127.0.0.1/a$"):
            await reopen(settings)


async def test_an_edited_script_repeats_the_first_pass(platform, tmp_path):
    command = recipe_in(
        tmp_path,
        sums(2),
        agent={"program": PROGRAM},
        model={"scratch": {}},
        rl={"algorithm": "grpo", "selection": {"tries": 2}},
    )
    requests = []

    async def every_other_passes(asked):
        requests.extend(asked)
        verdicts = cycle((Verdict.CORRECT, Verdict.WRONG))
        return [Trajectory(stop_reason=StopReason.ANSWERED, verdict=next(verdicts)) for _ in asked]

    async def sampled():
        run = run_on(platform, command=command)
        await FirstPass(run, run.spec.rl, "start", every_other_passes).select([task_to()])
        return len(requests)

    assert [await sampled(), await sampled()] == [2, 2]
    (tmp_path / "own_agent.py").write_text(AGENT.read_text() + "# Changed.\n")
    assert await sampled() == 4


async def test_a_two_agent_system_is_recorded_folded_and_trained_on(taught, teacher, tmp_path):
    command = recipe_in(
        tmp_path,
        told_to("delegate", sums(*[2] * 6)),
        splits={"testShare": 0.3},
        agent={"dialect": "code", "instructions": "", "limits": {"outputTokens": 16, "contextLength": 512}},
        distill={"team": {"model": "chat/large", "program": PROGRAM}},
        model={"scratch": {"layers": 1, "width": 32, "heads": 2}},
        sft={"epochs": 1},
        evaluate={},
    )
    limits = "agent.limits={outputTokens: 400, turnTokens: 100, contextLength: 1024, steps: 2}"
    run = await finish(run_on(taught, limits, command=command))

    rows = await rows_of(run)
    terms = rows[0].question.split()[-1].rstrip("?")
    assert (len(rows), len(teacher.requests)) == (4, 16)
    assert [segment.text.split() for segment in rows[0].segments if segment.author is Author.MODEL] == [
        f"<plan> Add up {terms} </plan> <code> ```py print({terms}) ``` </code>".split(),
        f"<reflection> It is {rows[0].answer} </reflection> <answer> {rows[0].answer} </answer>".split(),
    ]
    assert run.artifact("sft", "checkpoint")
    report = await RunReport.of("distilled", run.services, run.artifacts)
    assert report.tokens_per_task["team"] == 4 * 520
    assert 0 < report.tokens_per_task["sft"] < report.tokens_per_task["team"]
    usage = report.stages["distill"]["funnel"]["usage"]
    assert {agent: used["output_tokens"] for agent, used in usage.items()} == {"agent 1": 160, "agent 2": 160}

    with pytest.raises(AfmError, match="tool_not_offered 4"):
        await finish(run_on(taught, limits, "agent.tools.offered=[]", command=command))


async def test_a_systems_calls_are_kept_within_a_budget_and_replayed(taught, teacher, tmp_path):
    command = recipe_in(
        tmp_path,
        told_to("delegate", sums(2, 2, 2)),
        agent={"program": PROGRAM},
        distill={"team": {"model": "chat/large"}, "concurrency": 1},
        model={"pretrained": str(write_chat_checkpoint(tmp_path / "model"))},
        sft={"epochs": 1},
    )
    recording = ["upstream.record=first", "agent.limits.contextLength=2048"]
    with pytest.raises(Exhausted, match="1 of 3 tasks done"):
        await finish(run_on(taught, *recording, "distill.maxDollars=0.0001", command=command))
    run = await finish(run_on(taught, *recording, command=command))
    assert len(teacher.requests) == 12

    rows = await rows_of(run)
    assert len({row.id for row in rows}) == run.results["distill"].details["funnel"]["rows"] == 6
    assert {(row.messages[0].content, row.tools[0].name, row.given_messages, len(row.messages)) for row in rows} == {
        ("You manage.", "ask_calculator", 2, 5),
        ("You calculate.", "run_python", 2, 5),
    }
    assert await run.artifacts.fetch(Kind.CHECKPOINT, run.artifact("sft", "checkpoint"))

    alone = ["model=null", "sft=null"]
    again = await finish(run_on(taught, "metadata.name=again", "upstream.replay=first", *alone, command=command))
    assert [row.messages for row in await rows_of(again)] == [row.messages for row in rows]
    assert len(teacher.requests) == 12
    with pytest.raises(Outage, match="budget of 2 external calls"):
        await finish(run_on(taught, "metadata.name=capped", "upstream.maxCalls=2", *alone, command=command))


async def test_a_program_that_cannot_start_is_found_before_the_teacher_is_paid(taught, teacher, tmp_path):
    command = recipe_in(
        tmp_path,
        told_to("delegate", sums(2, 2, 2)),
        splits={"testShare": 0.3},
        agent={"program": {"command": "echo 'No module named tools' >&2; exit 3"}},
        distill={"team": {"model": "chat/large", "program": PROGRAM}},
        model={"scratch": {}},
        evaluate={},
    )
    for start in (finish, lambda run: describe_run(run, ())):
        with pytest.raises(InvalidInput, match=r"exited with 3.\nIt wrote:\nNo module named tools"):
            await start(run_on(taught, command=command))
    described = await describe_run(
        run_on(
            taught,
            f"agent.program={json.dumps(PROGRAM | {'folder': str(tmp_path)})}",
            "model=null",
            "evaluate=null",
            command=command,
        ),
        (),
    )
    assert ("Would run: tasks, distill." in described, teacher.requests) == (True, [])


async def test_eval_and_promote_measure_a_model_inside_the_command(teacher, tmp_path, monkeypatch):
    async def afm(*arguments, code=0):
        return await asyncio.to_thread(afm_here, *arguments, "--home", tmp_path / "home", code=code)

    rows = [{"id": str(number), "question": f"Sum {number}?", "answer": 4 + number % 2} for number in range(4)]
    tasks, agent = write_lines(tmp_path / "tasks.jsonl", rows), ("--agent-command", shlex.join(COMMAND))
    monkeypatch.setenv("AFM_CHAT_MODELS", json.dumps({"large": chat_entry(teacher)}))
    monkeypatch.setenv("AFM_BROKER_URL", f"redis://127.0.0.1:{teacher.port}")  # No worker is asked to run it.
    evaluating = ("eval", tasks, "--model", "chat/large")
    assert "4 episodes to run" in await afm(*evaluating, *agent, "--dry-run")
    report = json.loads(await afm(*evaluating, *agent, "--json"))
    assert '"accuracy": 0.5' in json.dumps(report)
    assert [json.loads(request.body)["messages"][0]["content"][:3] for request in teacher.requests] == ["Sum"] * 4
    for flags, message in (
        (("--agent-command", "exit 3"), "its set-up is at fault"),
        ((*agent, "--forced-modes"), "--forced-modes is for"),
        (("--agent-seconds", "5"), "--agent-seconds needs --agent-command"),
    ):
        with pytest.raises(InvalidInput, match=message):
            await afm(*evaluating, *flags)

    await afm("register", write_chat_checkpoint(tmp_path / "model"), "--name", "own")
    rewarded = [{"question": f"Sum {number}?"} for number in range(20)]
    write_lines(tasks, told_to("reply", rewarded, line='{"reward": 1}', fields={"max_tokens": 2}))
    sampled = await afm(*evaluating, *agent, "--samples", 2, "--limit", 2, "--json")
    assert re.findall(r'"(?:vote|best_of_n)": *(\w+|{)', sampled) == ["null", "null"]  # There are no answers to pick.
    gate = json.loads(
        await afm("promote", "own:1", "--tasks", tasks, *agent, "--floor", 0.5, "--min-tasks", 20, "--json")
    )
    assert (gate["decision"], gate["verifier"]) == ("pass", "program")
