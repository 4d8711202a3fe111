"""Drives a recorder directly, as a program's calls would."""

import asyncio

from afm.agent.loop import EpisodeOptions
from afm.agent.recording.recorder import Recorder
from afm.agent.toolbox import Toolbox
from afm.core.openai_format import read_conversation, write_message
from afm.core.rollouts import RolloutLimits
from afm.core.trajectory import StopReason, Trajectory
from afm.ports.agent import AskRequest
from afm.ports.model import FinishReason
from tests.support.chat_models import ScriptedChatPolicy
from tests.support.rollouts import QUESTION, TOOLS, as_a_client_returns


class Model(ScriptedChatPolicy):
    """A turn may be an error to raise, or an event to wait for. Like an engine, it ends a turn at a stop string."""

    def __init__(self, *turns, template="qwen2_5", **agent):
        super().__init__(*(turn for turn in turns if isinstance(turn, str)), template=template, **agent)
        self.script = list(turns)

    async def write_turn(self, request):
        turn = self.script.pop(0) if self.script else ""
        if isinstance(turn, Exception):
            raise turn
        if isinstance(turn, asyncio.Event):
            await turn.wait()
        sample = await super().write_turn(request)
        for stop in request.stop:
            if stop in sample.text:
                text = sample.text.partition(stop)[0] + stop
                size = len(self.tokenizer.encode(text))
                cut = {"token_ids": sample.token_ids[:size], "logprobs": sample.logprobs[:size]}
                return sample.model_copy(update={**cut, "text": text, "finish_reason": FinishReason.STOP_STRING})
        return sample


class Program:
    def __init__(self, policy, options=None, trains=True, environment=None, **limits):
        tools = environment or Toolbox(None, policy.habits.tools)
        self.recorder = Recorder(policy, tools, options or EpisodeOptions(), RolloutLimits(**limits), trains=trains)

    async def ask(self, messages=QUESTION, tools=TOOLS, retries=None, **fields):
        conversation = read_conversation(messages, tools)
        request = AskRequest(messages=conversation.messages, caller_tools=conversation.tools, **fields)
        return write_message((await self.recorder.answer(request, None, retries)).message)

    async def converse(self, messages=QUESTION, **fields):
        messages = list(messages)
        while (reply := await self.ask(messages, **fields)).get("tool_calls"):
            messages += as_a_client_returns(reply, len(messages))
        return [*messages, reply]

    async def give_up(self, *arguments, **fields):
        call = await self.start(*arguments, **fields)
        call.cancel()
        await asyncio.wait([call])

    async def start(self, *arguments, **fields):
        call = asyncio.create_task(self.ask(*arguments, **fields))
        await asyncio.sleep(0)
        return call

    def end(self, reason=StopReason.ANSWERED):
        self.recorder.stop(reason)
        trajectory = self.recorder.trajectory("", "Lima")
        assert Trajectory.model_validate_json(trajectory.model_dump_json()) == trajectory
        return trajectory


def said(text):
    return [{"role": "user", "content": text}]
