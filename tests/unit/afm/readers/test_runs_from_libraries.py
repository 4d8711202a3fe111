"""Imports what the real openai and smolagents libraries write. Only the model behind them is a stand-in."""

import asyncio
import json

import openai
import pytest
import smolagents

from afm.core.openai_format import read_conversation
from afm.core.trajectory import Mode, StopReason
from afm.readers.runs import read_runs
from tests.support.conversations import TOOLS
from tests.support.recorded_runs import outline
from tests.support.stand_ins import reply

QUESTION = "When was the Zürich tower built?"


def calling(*calls, **more):
    listed = [
        {"id": f"call_{name}_{number}", "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for number, (name, given) in enumerate(calls)
    ]
    return {"content": None, "tool_calls": listed, **more}


def saying(text):
    return {"content": text}


@pytest.fixture
def teacher(stand_ins):
    async def start(*messages):
        script = list(messages)

        async def handle(request):
            message = {"role": "assistant", **script.pop(0)}
            choice = {"index": 0, "message": message, "finish_reason": message.pop("finish_reason", "stop")}
            usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
            about = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "teacher"}
            return reply(200, {**about, "choices": [choice], "usage": usage})

        return f"{(await stand_ins(handle)).url}/v1"

    return start


def read_back(tmp_path, *rows):
    path = tmp_path / "log.jsonl"
    path.write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
    return list(read_runs(path))


async def test_a_conversation_that_the_openai_package_logged_is_kept_whole(teacher, tmp_path):
    both = calling(("find_order", {"query": "4711"}), ("search", {"query": "Zürich", "limit": 2}))
    url = await teacher(saying("Which order?"), both, saying("It has shipped."), saying("You are welcome."))
    messages = [{"role": "system", "content": "You serve a shop."}]
    async with openai.AsyncOpenAI(base_url=url, api_key="none") as client:
        for said in ("Where is my order?", "4711", "Thanks"):
            messages.append({"role": "user", "content": said})
            while messages[-1]["role"] != "assistant":
                completion = await client.chat.completions.create(model="teacher", messages=messages, tools=TOOLS)
                message = completion.choices[0].message
                messages.append(message.model_dump())
                messages += [
                    {"role": "tool", "tool_call_id": one.id, "content": "OK"} for one in message.tool_calls or []
                ]

    request = {"messages": messages[:-1], "tools": TOOLS}
    rows = [{"messages": messages, "tools": TOOLS}, {"request": request, "response": completion.model_dump()}]
    whole = read_conversation(messages, TOOLS)
    for run in read_back(tmp_path, *rows):
        assert tuple(one for turn in run.turns for one in (*turn.asked, *turn.logged)) == whole.messages
        assert (len(whole.messages), run.tools, run.stop_reason) == (10, whole.tools, StopReason.ANSWERED)


async def test_an_openai_tool_loop_is_read_however_it_was_logged(teacher, tmp_path):
    url = await teacher(
        calling(("search", {"q": "Zürich tower"}), ("weather", {"days": 2}), reasoning_content="Look it up."),
        calling(("fetch_url", {"link": "https://a.example"}), content="Read on."),
        saying("1887"),
    )
    asked = [
        {"role": "developer", "content": "Help."},
        {"role": "user", "content": [{"type": "text", "text": QUESTION}]},
    ]
    messages, completions = list(asked), list(asked)
    async with openai.AsyncOpenAI(base_url=url, api_key="none") as client:
        while True:
            completion = await client.chat.completions.create(model="teacher", messages=messages)
            message = completion.choices[0].message
            results = [
                {"role": "tool", "tool_call_id": call.id, "content": f"From {call.function.name}"}
                for call in reversed(message.tool_calls or [])
            ]
            messages += [message.model_dump(), *results]
            completions += [completion.model_dump(), *results]
            if not results:
                break

    runs = read_back(
        tmp_path,
        messages,
        {"messages": completions, "answer": 1887},
        {"request": {"messages": messages[:-1]}, "response": completion.to_dict()},
        {"messages": messages, "response": completion.to_dict()},
    )

    assert outline(runs[0]) == [
        ("think", "Look it up."),
        ("call", ("web_search", {"query": "Zürich tower"}, "From search"), ("weather", {"days": 2}, "From weather")),
        ("think", "Read on."),
        ("call", ("crawl_page", {"url": "https://a.example"}, "From fetch_url")),
        ("answer", "1887"),
    ]
    assert {(run.id, run.question, run.mode, run.stop_reason) for run in runs} == {
        (runs[0].id, QUESTION, Mode.AGENTIC, StopReason.ANSWERED)
    }
    assert [(run.usage.input_tokens, run.usage.output_tokens) for run in runs] == [
        (0, 0),
        (300, 30),
        (100, 10),
        (100, 10),
    ]
    assert (runs[1].answers, runs[1].usage.tool_calls, runs[1].steps[0].model) == (("1887",), 3, "teacher")


async def test_an_openai_reply_that_is_refused_or_cut_short_is_no_answer(teacher, tmp_path):
    url = await teacher(
        {"content": None, "refusal": "I cannot help."},
        {"content": "It was bui", "finish_reason": "length"},
        {"content": "", "finish_reason": "content_filter"},
    )
    asked = [{"role": "user", "content": QUESTION}]
    async with openai.AsyncOpenAI(base_url=url, api_key="none") as client:
        replies = [await client.chat.completions.create(model="teacher", messages=asked) for _ in range(3)]

    runs = read_back(tmp_path, *({"messages": asked, "response": reply.model_dump()} for reply in replies))

    assert [run.stop_reason for run in runs] == [StopReason.REFUSED, StopReason.TOKEN_LIMIT, StopReason.REFUSED]
    assert [run.answer for run in runs] == ["", "", ""]
    assert runs[0].stop_detail == "I cannot help."


def web_search(query: str) -> str:
    """Searches.

    Args:
        query: What to look for.
    """
    if query == "broken":
        raise ValueError("No connection")
    return f"About {query}"


async def run_agent(kind, url, tmp_path, **options):
    """The run, which must be the same from the full steps, the succinct ones and the result."""
    model = smolagents.OpenAIServerModel("teacher", api_base=url, api_key="none")
    agent = kind([smolagents.tool(web_search)], model, verbosity_level=smolagents.LogLevel.OFF, **options)
    result = await asyncio.to_thread(agent.run, QUESTION, return_full_result=True)
    model.client.close()
    runs = read_back(
        tmp_path, agent.memory.get_full_steps(), {"steps": agent.memory.get_succinct_steps()}, result.dict()
    )
    assert [run.model_copy(update={"origin": ""}) for run in runs] == [runs[0].model_copy(update={"origin": ""})] * 3
    assert runs[0].question == QUESTION
    assert runs[0].usage.input_tokens == result.token_usage.input_tokens
    assert runs[0].usage.output_tokens == result.token_usage.output_tokens
    return runs[0]


async def test_a_tool_calling_agents_memory_is_read(teacher, tmp_path):
    url = await teacher(
        saying("1. Search.\n2. Answer."),
        calling(("web_search", {"query": "tower"}), ("web_search", {"query": "Zürich"}), content="Two searches."),
        saying("No call here."),
        calling(("web_search", {"query": "broken"})),
        saying("Try the year."),
        saying('Thought: The year.\nAction:\n{"name": "web_search", "arguments": {"query": "year"}}'),
        calling(("final_answer", {"answer": "1887"})),
    )

    run = await run_agent(smolagents.ToolCallingAgent, url, tmp_path, planning_interval=3)

    steps = outline(run)
    (_, (tool, arguments, failure)) = steps.pop(4)
    assert (tool, arguments) == ("web_search", {"query": "broken"})
    assert failure.startswith("Error: ")
    assert "No connection" in failure
    assert steps == [
        ("plan", "1. Search.\n2. Answer."),
        ("think", "Two searches."),
        (
            "call",
            ("web_search", {"query": "tower"}, "About tower"),
            ("web_search", {"query": "Zürich"}, "About Zürich"),
        ),
        ("misfire", "No call here."),
        ("plan", "Try the year."),
        ("think", "The year."),
        ("call", ("web_search", {"query": "year"}, "About year")),
        ("answer", "1887"),
    ]
    assert (run.mode, run.stop_reason, run.steps[1].model) == (Mode.AGENTIC, StopReason.ANSWERED, "teacher")
    assert run.seconds > 0


async def test_a_code_agents_memory_is_read(teacher, tmp_path):
    url = await teacher(
        saying('Thought: Search.\n<code>\nfound = web_search(query="tower")\nprint(found)\n'),
        saying("Thought: Divide.\n<code>\nprint('before')\n1 / 0\n</code>"),
        saying("Thought: Guess.\n<code>\nfinal_answer(1900)\n</code>"),
        saying("Thought: Add.\n<code>\nprint('adding')\nfinal_answer(1800 + 87)\n</code>"),
    )

    def is_odd(answer, memory, agent):
        return answer % 2

    run = await run_agent(smolagents.CodeAgent, url, tmp_path, final_answer_checks=[is_odd])

    steps = outline(run)
    (_, (tool, arguments, failure)) = steps.pop(3)
    assert (tool, arguments) == ("code_execute", {"code": "print('before')\n1 / 0"})
    assert failure.startswith("before\nError: ")
    assert "ZeroDivisionError" in failure
    assert steps == [
        ("think", "Search."),
        ("call", ("web_search", {"query": "tower"}, "About tower")),
        ("think", "Divide."),
        ("think", "Guess."),
        ("suggest", "1900"),
        ("check", "Check is_odd failed with error:", 1),
        ("think", "Add."),
        ("call", ("code_execute", {"code": "print('adding')\nprint(1800 + 87)"}, "adding\n1887")),
        ("answer", "1887"),
    ]


async def test_an_agent_that_runs_out_of_steps_has_not_answered(teacher, tmp_path):
    url = await teacher(saying('{"thought": "Count.", "code": "6 * 7"}'), saying("Perhaps 1887."))

    run = await run_agent(smolagents.CodeAgent, url, tmp_path, max_steps=1, use_structured_outputs_internally=True)

    assert outline(run) == [("think", "Count."), ("call", ("code_execute", {"code": "6 * 7"}, "42"))]
    assert run.stop_reason is StopReason.STEP_LIMIT
