"""What a program's calls become: branches, retries, limits, and whose fault a failure was."""

import asyncio
import json
from itertools import chain

import pytest

from afm.agent.dialects.a2fm import call_block
from afm.agent.dialects.blocks import block
from afm.agent.loop import EpisodeOptions
from afm.agent.recording import recorder as recorder_module
from afm.agent.recording.recorder import MAX_FAILED_CALLS
from afm.agent.rendering import Renderer
from afm.core.cost import Prices
from afm.core.errors import Forbidden, InvalidInput, Outage
from afm.core.habits import Limits
from afm.core.trajectory import Author, Mode, Sampling, StopReason, Verdict
from afm.recipe.rl import RlSpec
from afm_trainers.rl.advantages import RolloutGroup
from afm_trainers.rl.loss_rows import rows_of
from tests.support.models import PLAN, ScriptedPolicy
from tests.support.recording import Model, Program, said
from tests.support.rollouts import QUESTION, TOOLS, as_a_client_returns, calling, ids_of, sampled_texts


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
async def test_ten_turns_are_one_branch_of_the_very_ids_that_were_sampled(template):
    thought = "<think>\nHm.\n</think>\n\n" * (template == "qwen3")
    turns = [f"{thought}Next. {calling(f'A{number}', f'B{number}')}" for number in range(9)] + [f"{thought}Lima"]
    program = Program(model := Model(*turns, template=template))
    await program.converse()
    trajectory = program.end()
    assert sampled_texts(trajectory) == [turns]
    assert ids_of(trajectory.segments[:-1]) == ids_of(model.requests[-1].context)
    assert len({request.context[0].text for request in model.requests}) == 1
    results = next(one.text for one in trajectory.segments if one.author is Author.TOOL)
    assert 0 < results.index("Sun in A0") < results.index("Sun in B0")
    assert (trajectory.given_messages, len(trajectory.messages), len(trajectory.tool_calls)) == (2, 30, 18)
    first, *_, last = program.recorder.calls
    assert first.conversation.messages[0] is last.conversation.messages[0]
    assert (trajectory.question, trajectory.answer, trajectory.well_formed) == ("Where is it warm?", "Lima", True)


async def test_a_tag_dialect_appends_results_too():
    turns = [PLAN + call_block("weather", city="Oslo"), call_block("weather", city="Lima"), block("answer", "Lima")]
    program = Program(model := ScriptedPolicy(*turns))
    await program.converse()
    trajectory = program.end()
    assert (sampled_texts(trajectory), trajectory.well_formed) == ([turns], True)
    assert ids_of(trajectory.segments[:-1]) == ids_of(model.requests[-1].context)


async def test_the_users_next_message_is_appended_unless_the_template_drops_the_thinking_before_it():
    for template, first, branches in [("qwen2_5", "Which?", 1), ("qwen3", "<think>\nHm.\n</think>\n\nWhich?", 2)]:
        program = Program(Model(first, "Lima", template=template))
        reply = await program.ask()
        await program.ask([*QUESTION, *as_a_client_returns(reply), *said("In Peru."), *said("Quickly.")])
        trajectory = program.end()
        assert (len(trajectory.branches), [*chain(*sampled_texts(trajectory))]) == (branches, [first, "Lima"])
        assert "In Peru." in (last := "".join(one.text for one in trajectory.segments))
        assert ("Quickly." in last, "Hm." in last) == (True, False)


@pytest.mark.parametrize(
    "change",
    [
        lambda messages: {"messages": [{"role": "system", "content": "Be long."}, *messages[1:]]},
        lambda messages: {"messages": json.loads(json.dumps(messages).replace("Oslo", "Bergen"))},
        lambda messages: {"messages": [*messages[:2], messages[2] | {"content": "I look."}, *messages[3:]]},
        lambda messages: {"messages": messages, "tools": [{"name": "weather", "description": "Another."}]},
        lambda messages: {"messages": messages, "tool_choice": "none"},
    ],
)
async def test_a_rewritten_conversation_starts_a_branch_that_shows_what_was_sent(change):
    program = Program(model := Model(calling("Oslo"), "Lima"))
    sent = change([*QUESTION, *as_a_client_returns(await program.ask())])
    await program.ask(**sent)
    assert sampled_texts(program.end()) == [[calling("Oslo")], ["Lima"]]
    assert max(ids_of(model.requests[-1].context)) < model.SAMPLED


async def test_sub_agents_and_forks_are_branches_in_which_each_reply_is_trained_once():
    program = Program(model := Model(calling("Oslo"), "Cold", "Warm", "Not Oslo", "Lima"))
    first = await program.ask()
    await asyncio.gather(program.ask(said("Oslo?"), None), program.ask(said("Lima?"), None))
    sent_back, result = as_a_client_returns(first)
    for content in ("Snow.", "Rain."):
        await program.ask([*QUESTION, sent_back, result | {"content": content}])
    trajectory = program.end()
    assert sampled_texts(trajectory) == [[calling("Oslo"), "Not Oslo"], ["Cold"], ["Warm"], ["Lima"]]
    assert [call.branch for call in program.recorder.calls] == [0, 1, 2, 0, 3]
    assert ids_of(trajectory.segments[:-1]) == ids_of(model.requests[-1].context)
    assert max(trajectory.segments[0].token_ids) > model.SAMPLED
    renderer = Renderer(model.habits, model.tokenizer, model.template)
    for_sft = [renderer.branches(one.conversation, one.given_messages)[0] for one in trajectory.branches]
    assert [sum(one.author is Author.MODEL for one in branch.segments) for branch in for_sft] == [2, 1, 1, 1]


@pytest.mark.parametrize("mean", ["token", "sequence"])
async def test_an_episode_weighs_the_same_however_many_branches_it_has(mean):
    whole, split = Program(Model("aaaaaaaaaaa")), Program(Model("bbb", "ccc", "ddd"))
    await whole.ask()
    for number in range(3):
        await split.ask(said(f"Part {number}?"))
    scored = [
        program.end().model_copy(update={"verdict": Verdict.of(score), "score": score})
        for program, score in ((whole, 1), (split, 0))
    ]
    spec = RlSpec.model_validate({"algorithm": "grpo", "steps": 1, "objective": {"mean": mean}})
    first, *others = rows_of([RolloutGroup.of(scored, spec, 1000)], spec.objective)
    assert len(others) == 3
    assert first.positive_weight * first.example.trained_tokens == pytest.approx(0.5)
    assert sum(row.negative_weight * row.example.trained_tokens for row in others) == pytest.approx(-0.5)


async def test_a_turn_that_the_programs_stop_string_ended_goes_on_with_what_the_program_added():
    program = Program(model := Model(*["<code>\nlook()\n</code>\nObservation: made up"] * 3))
    messages = list(QUESTION)
    for _ in range(3):
        reply = await program.ask(messages, None, stop=["</code>"])
        messages += [{"role": "assistant", "content": f"{reply['content']}</code>\nI ran it."}, *said("Sun.")]
    trajectory = program.end()
    assert sampled_texts(trajectory) == [["<code>\nlook()\n</code>"] * 3]
    assert trajectory.messages[2].content == messages[2]["content"]
    assert trajectory.segments[2].text.startswith("\nI ran it.<|im_end|>\n<|im_start|>user\nSun.")
    assert ids_of(trajectory.segments[:-1]) == ids_of(model.requests[-1].context)


@pytest.mark.parametrize(
    ("tools", "fields"), [(None, {"stop": ["STOP"]}), (TOOLS, {"stop": ["STOP"]}), (None, {"max_output_tokens": 4})]
)
async def test_what_the_program_never_saw_of_a_turn_is_not_in_the_next_context(tools, fields):
    program = Program(model := Model("Oslo STOP or not", "Lima"))
    reply = await program.ask(tools=tools, **fields)
    await program.ask([*QUESTION, reply, *said("Sure?")], tools)
    assert len(program.end().branches) == 2
    assert "Oslo<|im_end|>" in model.requests[-1].context[0].text


async def test_a_malformed_call_that_the_program_never_saw_stays_in_the_branch():
    turns = ["<tool_call>\n{weather}\n</tool_call>", calling("Oslo"), "Lima"]
    program = Program(Model(*turns))
    assert len(await program.converse()) == 5
    trajectory = program.end()
    assert (sampled_texts(trajectory), trajectory.well_formed) == ([turns], False)


@pytest.mark.parametrize(("retries", "trained"), [(1, [["b"]]), (None, [["b"]]), (0, [["a"], ["b"]])])
async def test_a_retry_replaces_the_reply_that_was_lost_and_a_second_first_try_does_not(retries, trained):
    program = Program(model := Model("a", "b"), EpisodeOptions(seed=1))
    await program.ask(retries=retries and 0)
    await program.ask(retries=retries)
    assert sampled_texts(program.end()) == trained
    assert model.requests[0].seed != model.requests[1].seed
    assert program.recorder.usage.output_tokens == 4


async def test_equal_calls_that_run_together_are_branches_unless_one_is_a_retry():
    for retries, branches in [(None, 2), (1, 1)]:
        program = Program(Model(slow := asyncio.Event(), "a", "b"))
        first = await program.start()
        await program.ask(retries=retries)
        slow.set()
        await first
        assert len(program.end().branches) == branches


async def test_a_reply_that_the_program_went_on_from_is_kept_when_its_call_is_made_again():
    program = Program(Model(calling("Oslo"), "Cold", "Lima"))
    await program.converse()
    await program.ask()
    assert sampled_texts(program.end()) == [[calling("Oslo"), "Cold"], ["Lima"]]


async def test_in_training_or_with_sampling_of_ours_the_program_cannot_change_how_tokens_are_drawn():
    theirs, ours = {"temperature": 0, "top_p": 0.5, "presence_penalty": 1}, Sampling(temperature=0.9)
    for sampling, trains, expected in [
        (ours, True, ours),
        (ours, False, ours),
        (None, True, Model().habits.sampling),
        (None, False, Sampling(**theirs)),
    ]:
        program = Program(model := Model("Lima"), EpisodeOptions(sampling=sampling), trains)
        await program.ask(sampling=theirs, seed=7)
        assert model.requests[0].sampling == program.end().sampling == expected
        assert (model.requests[0].seed is None) == bool(sampling or trains)


@pytest.mark.parametrize(("tools", "trained"), [(None, [[]]), (TOOLS, [["Lima"], []])])
async def test_in_training_what_was_drawn_under_a_schema_is_forced(tools, trained):
    program = Program(Model(*chain(*trained), '{"city": "Lima"}'))
    assert (await program.ask(tools=tools, json_schema='{"type": "object"}'))["content"] == '{"city": "Lima"}'
    trajectory = program.end()
    assert sampled_texts(trajectory) == trained
    assert (trajectory.segments[-1].author, trajectory.segments[-1].logprobs) == (Author.FORCED, ())


async def test_a_call_is_forced_only_once():
    call = calling("Oslo").removeprefix('<tool_call>\n{"name":"')
    program = Program(model := Model(call, "Lima"), EpisodeOptions(Mode.AGENTIC))
    assert (await program.converse())[-1]["content"] == "Lima"
    assert [request.context[-1].author for request in model.requests] == [Author.FORCED, Author.TOOL]


async def test_an_outage_that_the_program_hides_stands_unless_a_retry_was_answered():
    for next_call, reason in [(said("Something else?"), StopReason.OUTAGE), (QUESTION, StopReason.ANSWERED)]:
        program = Program(Model(Outage("The sampler is gone"), "Lima"), calls=1)
        with pytest.raises(Outage):
            await program.ask(retries=0)
        await program.ask(next_call, retries=0)
        trajectory = program.end()
        assert (trajectory.stop_reason, "sampler is gone" in trajectory.stop_detail) == (reason, not trajectory.answer)


async def test_a_program_that_tries_again_for_ever_is_stopped():
    program = Program(Model(*[Outage("Down")] * MAX_FAILED_CALLS))
    for _ in range(MAX_FAILED_CALLS):
        with pytest.raises(Outage):
            await program.ask()
    assert program.recorder.stopped.is_set()
    assert program.end().stop_reason is StopReason.OUTAGE


async def test_giving_up_on_a_slow_model_is_an_outage_and_crashing_on_another_reply_is_not():
    impatient = Program(Model(asyncio.Event()))
    await impatient.give_up()
    assert impatient.end(StopReason.CRASHED).stop_reason is StopReason.OUTAGE

    team = Program(Model(asyncio.Event(), "Nonsense"))
    waiting = await team.start(said("Oslo?"))
    await team.ask(said("Lima?"))
    waiting.cancel()
    await asyncio.wait([waiting])
    assert team.end(StopReason.CRASHED).stop_reason is StopReason.CRASHED


@pytest.mark.parametrize(
    ("limits", "options", "reason", "calls"),
    [
        ({"calls": 3}, {}, StopReason.STEP_LIMIT, 3),
        ({"output_tokens": 12}, {}, StopReason.TOKEN_LIMIT, 3),
        (
            {},
            {"max_cost": 0.012, "prices": Prices(input_per_thousand=0, output_per_thousand=1)},
            StopReason.COST_LIMIT,
            3,
        ),
    ],
)
async def test_past_a_limit_calls_are_refused_and_the_answer_does_not_count(limits, options, reason, calls):
    program = Program(model := Model("Oslo"), EpisodeOptions(**options), **limits)
    for number in range(calls):
        await program.ask(said(f"{number}?"))
    with pytest.raises(Forbidden, match="No answer"):
        await program.ask()
    trajectory = program.end()
    assert (trajectory.stop_reason, trajectory.answer, len(model.requests)) == (reason, "", calls)


async def test_the_clock_stops_while_the_model_is_waited_for():
    program = Program(Model(slow := asyncio.Event(), "Lima"), seconds=0.05)
    call = await program.start()
    await asyncio.sleep(0.1)
    assert not program.recorder.stopped.is_set()
    slow.set()
    await call
    await program.recorder.stopped.wait()
    assert program.end().stop_reason is StopReason.TIME_LIMIT


async def test_a_rollout_ends_before_it_is_too_large_to_store(monkeypatch):
    monkeypatch.setattr(recorder_module, "MAX_RECORDED_ITEMS", 7)
    program = Program(Model("Oslo"))
    for number in range(4):
        assert not program.recorder.stopped.is_set()
        await program.ask(said(f"{number}?"), None)
    assert program.end().stop_reason is StopReason.TOKEN_LIMIT


async def test_a_refused_call_is_explained_and_neither_counted_nor_recorded():
    program = Program(Model("Lima", limits=Limits(context_length=400)), calls=1)
    with pytest.raises(InvalidInput, match="samples"):
        await program.ask(samples=2)
    await program.ask(said("Where? " * 100), None)
    assert "the context holds 400" in program.recorder.refusal
    await program.ask(tools=None)
    trajectory = program.end()
    assert (sampled_texts(trajectory), trajectory.answer, program.recorder.requests) == ([["Lima"]], "Lima", 3)
