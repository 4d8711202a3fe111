"""Rollouts that a team records through the SDK, from their calls to SFT's examples."""

import httpx
import pytest

from afm import sdk
from afm.core.errors import InvalidInput
from afm.recipe.loading import load_recipe
from afm.runtime.settings import Settings
from afm.text.tokenizer import Tokenizer
from afm_cli.host.platform import open_platform
from afm_trainers.core.run import Run
from afm_trainers.pipeline import runner
from afm_trainers.pipeline.preflight import check_recipe
from afm_trainers.sft.data import load_examples
from tests.support.chat import chat_entry, chat_server
from tests.support.chat_models import write_chat_checkpoint
from tests.support.conversations import assistant, user
from tests.support.runs import RecordedProgress
from tests.support.team import write_lines
from tests.support.with_keys import bearer


def recipe_in(folder, source, **spec):
    about = {"apiVersion": "afm.dev/v1alpha1", "kind": "AgentPipeline", "metadata": {"name": "student"}}
    spec = {"agent": {"dialect": "native", "limits": {"contextLength": 2048}}, "distill": {"imports": [source]}, **spec}
    return load_recipe(write_lines(folder / "recipe.yaml", [{**about, "spec": spec}]))


async def test_each_reply_of_the_rewarded_rollouts_is_trained_once_and_new_ones_start_a_round(tmp_path, stand_ins):
    teacher = await stand_ins(chat_server(lambda body: f"On {body['messages'][-1]['content']}"))
    settings = Settings(home=tmp_path / "home", chat_models={"m": chat_entry(teacher, agent={"dialect": "native"})})
    student = write_chat_checkpoint(tmp_path / "student", "qwen2_5")

    async with (
        open_platform(settings, "default") as platform,
        sdk.AsyncClient(platform.address) as client,
        httpx.AsyncClient(trust_env=False) as http,
    ):

        async def record(task, reward):
            """A conversation, a sub-agent, and two ways in which the conversation goes on."""
            first = [user(task), assistant(f"On {task}")]
            async with client.rollout("shop", model="chat/m") as rollout:
                for messages in (first[:1], [user(f"{task}1")], [*first, user(f"{task}2")], [*first, user(f"{task}3")]):
                    url = f"{rollout.url}/v1/chat/completions"
                    await http.post(url, json={"messages": messages}, headers=bearer(rollout.key))
                await rollout.finish(reward)

        async def planned(source=(), **spec):
            recipe = recipe_in(
                tmp_path, {"rollouts": "shop", **dict(source)}, model={"pretrained": str(student)}, **spec
            )
            run = Run(recipe, platform.services, platform.artifacts, RecordedProgress(), settings)
            return run, await runner.plan(run, check_recipe(recipe.spec))

        async def trained(**source):
            await runner.execute(*(plan := await planned(source)))
            decode, examples = Tokenizer.load(student).decode, (await load_examples(plan[0], 0)).train
            ids = [
                token for one in examples for token, counts in zip(one.token_ids, one.trained, strict=True) if counts
            ]
            return sorted(decode(ids).replace("On ", "").split("<|im_end|>")[:-1])

        with pytest.raises(InvalidInput, match="has no rollouts named 'shop'"):
            await planned()
        for task, reward in (("A", 1), ("B", 0), ("C", None)):
            await record(task, reward)
        assert await trained() == ["A", "A1", "A2", "A3"]
        assert (await planned())[1] == []
        await record("D", 0.5)
        assert {reply[0] for reply in await trained()} == {"A", "D"}
        assert {reply[0] for reply in await trained(trusted=True)} == {"A", "C", "D"}
        with pytest.raises(InvalidInput, match=r"rollouts: Needs spec\.agent\.dialect"):
            await planned(agent={"dialect": "a2fm", "tools": {"offered": []}})


@pytest.mark.parametrize("source", [{}, {"rollouts": "a", "file": "a.jsonl"}, {"rollouts": "a", "layout": "alpaca"}])
def test_an_import_is_a_file_or_rollouts(tmp_path, source):
    with pytest.raises(InvalidInput, match=r"imports\.0: (Set file or rollouts|layout and encoding)"):
        recipe_in(tmp_path, source)
