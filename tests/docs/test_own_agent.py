"""Follows the guides to one's own agent. recipes/own-agent-cpu.yaml runs with a tiny model and few tasks."""

import asyncio
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from unittest import mock

from safetensors.torch import load_file, save_file

from afm.core.openai_format import read_conversation
from afm.core.trajectory import Trajectory, Verdict
from afm_cli.host import serving
from tests.docs.test_manual import examples
from tests.support.chat_models import our_tokenizer, write_chat_checkpoint
from tests.support.command import ROOT, afm_here, overrides, report_of
from tests.support.programs import play_with, task_to
from tests.support.team import write_lines

TINY = [
    "agent.limits.contextLength=2048",  # A byte is a token.
    "rl.steps=1",
    "rl.queriesPerStep=2",
    "rl.groups.size=2",
    "rl.validationTasks=2",
    "evaluate.maxTasks=8",
    "promote={floor: 0, minTasks: 8}",
]


def model_that_answers_4(folder):
    """Its layers add nothing, so each token decides the next. A random model would never end its turn."""
    file = write_chat_checkpoint(folder, "qwen2_5") / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    for name in weights:
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            weights[name].zero_()
    for token, following in pairwise(our_tokenizer("qwen2_5").encode("\n4<|im_end|>")):
        weights["lm_head.weight"][following] = 10 * weights["model.embed_tokens.weight"][token]
    save_file(weights, file, {"format": "pt"})
    return folder


def shell(script):
    result = subprocess.run(script, shell=True, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


@contextmanager
def agents_server(command):
    """Gives its port, which the system has chosen."""
    with subprocess.Popen(shlex.split(command.replace("8300", "0")), stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(found[1] for line in server.stderr if (found := re.search(r"running on \S+:(\d+)", line)))
        finally:
            server.kill()


def test_an_agent_from_a_framework_gets_a_promoted_model_and_calls_it(tmp_path, monkeypatch):
    blocks = (text for _, text, _ in examples(pages=[ROOT / "docs/guides/frameworks.md"]))
    prepare, shown, start_agent, train, up, ask, _ = blocks
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    init, _, make_tasks = prepare.splitlines()
    afm_here(*shlex.split(init)[1:])
    recipe = Path("recipe.yaml")
    assert re.search(r"--port (\d+)", start_agent)[1] == re.search(r":(\d+)/episodes", recipe.read_text())[1]

    assert shell(make_tasks) == shown
    tasks, demonstrations = (
        [json.loads(line) for line in Path(f"data/atlas-{name}.jsonl").read_text().splitlines()]
        for name in ("tasks", "demonstrations")
    )
    demonstrated = {re.match(r"Country: (.+)\. Population", row["messages"][3]["content"])[1] for row in demonstrations}
    assert demonstrated.isdisjoint(task["source"] for task in tasks)
    assert all(f": {row['messages'][-1]['content']}." in row["messages"][-2]["content"] for row in demonstrations)

    write_lines(Path("data/atlas-demonstrations.jsonl"), demonstrations[:8])
    with agents_server(start_agent) as port:
        changes = [*TINY, f"model.pretrained={model_that_answers_4(tmp_path / 'model')}"]
        afm_here(*shlex.split(train)[1:], *overrides(*changes, f"agent.program.url=http://127.0.0.1:{port}/episodes"))
    report = report_of(tmp_path / ".afm", "own-agent-cpu")
    assert {name: found["unscored"] for name, found in report["evaluations"].items()} == {"base": 0, "sft": 0, "rl": 0}
    assert (report["promotion"]["decision"], report["stages"]["distill"]["funnel"]["rows"]) == ("pass", 8)

    # SFT must show the model the very prompt that the agent gives it.
    played = Trajectory.model_validate_json(afm_here("trajectories", "--stage", "evaluate", "--json").splitlines()[0])
    taught = read_conversation(demonstrations[0]["messages"], demonstrations[0]["tools"])
    assert (played.messages[0], played.tools) == (taught.messages[0], taught.tools)

    async def call_it(ready_line):
        gateway = re.search(r"http://[\d.]+:\d+", ready_line)[0]
        answers.append(json.loads(await asyncio.to_thread(shell, ask.replace("http://127.0.0.1:8080", gateway))))

    answers = []
    with mock.patch.object(serving, "_until_stopped", call_it):
        afm_here(*shlex.split(up)[1:], "--grpc-port", "0", "--http-port", "0")
    assert answers == [{"answer": "4"}]


async def test_the_shortest_agent_works(services):
    agent, _ = (text for _, text, _ in examples("python", pages=[ROOT / "docs/guides/own-agent.md"]))
    assert (await play_with(services, task_to(), "4", command=[sys.executable, "-c", agent])).verdict is Verdict.CORRECT
