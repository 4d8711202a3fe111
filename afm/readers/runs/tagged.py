"""Reads a whole trajectory in any of the dialects, and finds the question in its prompt."""

import re
from collections.abc import Iterable, Iterator
from itertools import zip_longest

from afm.agent.dialects import tag_dialect_named
from afm.agent.dialects.a2fm import MODES_BY_LABEL
from afm.agent.dialects.base import Round
from afm.agent.dialects.blocks import block
from afm.agent.dialects.roles import call_of
from afm.core.habits import OWN_TOOLS, ToolName
from afm.core.messages import Message, Role
from afm.core.teacher_run import StepKind, ToolExchange
from afm.core.trajectory import StopReason, ToolCall
from afm.readers.runs.builder import NO_RESULT, RunBuilder, json_of
from afm.readers.runs.calls import FINAL_ANSWER, LoggedCall, as_built_in, split_results
from afm.readers.runs.foreign_tags import holds_call_and_result, names_a_result

Block = tuple[str, str | None]
"""A name and a body. What stands between blocks has no name, and a block that is never closed has no body."""

_STEP_KINDS = {
    "": StepKind.THINK,
    "think": StepKind.THINK,
    "reasoning": StepKind.THINK,
    "plan": StepKind.PLAN,
    "reflection": StepKind.REFLECT,
    "summary": StepKind.REFLECT,
    "suggested_answer": StepKind.SUGGEST,
    "double_check": StepKind.CHECK,
    "answer": StepKind.ANSWER,
}
_DIALECT_OF_CALL = {
    "web_search": "web",
    "crawl_page": "web",
    "wiki_search": "mhqa",
    "code": "code",
    "tool_call": "a2fm",
}
_CALLS = (*_DIALECT_OF_CALL, "search", "python")
_RESULTS = ("observation", "tool_response", "information")
_OPENING = re.compile(f"<({'|'.join(filter(None, (*_STEP_KINDS, *_CALLS, *_RESULTS, 'classification')))})>")
_MAX_SIDE_BY_SIDE = 100
_NEXT_TAG = re.compile(r"\s*<(\w{1,40})>")
_CALL_END = re.compile(f"</(?:{'|'.join(_CALLS)})>")

_NUMBERED_RESULT = re.compile(r"^Results for tool call \d+:\n?", re.MULTILINE)
_NEXT_PAGE = re.compile(r"\n(?=Page \d+ \[)|\n\n(?=\[[^\n\]]{0,500}\]\(\S{1,2000}\)\n|Error: )")
_SCALE = re.compile(r"\b1 ?(?:-|\N{EN DASH}|to) ?4\b|(?:/|out of) ?4\b")
_SCORE = re.compile(r"(?:\bscore\b[^\d\n]{0,20}\n?|\A\W{0,5}(?!\d[.)] ))([1-4])(?!\.?\d)", re.IGNORECASE)
_QUESTION_LABEL = re.compile(
    r"(?:^[#* ]{0,6}(?:(?:here is|now,? answer) )?(?:the |your |user )?|(?<=[.!] ))(?:question|task|problem)\**:\**",
    re.IGNORECASE | re.MULTILINE,
)
_OWN_OPENINGS = tuple(
    tag_dialect_named(name).instructions(()).removesuffix("None.") for name in sorted(set(_DIALECT_OF_CALL.values()))
)


def is_tagged(text: str) -> bool:
    return any(f"</{name}>" in text for name in ("answer", "plan", "classification"))


def ends_in_a_call(text: str) -> bool:
    return text.rstrip().endswith(tuple(f"</{name}>" for name in _CALLS))


def has_calls(text: str) -> bool:
    """Tags such as <code> are also HTML, so they count only with a result."""
    return "</tool_call>" in text or bool(_CALL_END.search(text) and holds_call_and_result(text))


def are_instructions(text: str) -> bool:
    return "<answer>" in text and len(set(_OPENING.findall(text))) > 1


def question_in(prompt: str) -> str:
    """What follows our own instructions, or a label after someone else's. Failing that, the whole prompt."""
    for opening in _OWN_OPENINGS:
        if prompt.startswith(opening):
            rest = prompt.removeprefix(opening).partition("\n\n")[2]
            return rest.partition("\n\n")[2] if rest.startswith(OWN_TOOLS) else rest
    if are_instructions(prompt) and (label := _QUESTION_LABEL.search(prompt, prompt.rindex("<answer>"))):
        return prompt[label.end() :]
    return prompt


def without_tag_instructions(messages: Iterable[Message]) -> list[Message]:
    """A log's instructions on its tags would contradict those of the student's dialect."""
    return [
        message.model_copy(update={"content": question_in(message.content)}) if message.role is Role.USER else message
        for message in messages
        if not (message.role is Role.SYSTEM and are_instructions(message.content))
    ]


def read_tagged(text: str) -> RunBuilder:
    builder = RunBuilder()
    read_blocks(blocks_in(text), builder)
    return builder


def read_blocks(blocks: Iterable[Block], builder: RunBuilder) -> None:
    is_classified = False
    rounds: list[Round] = []
    results: list[str] = []
    for name, body in blocks:
        if body is None:
            builder.stopped = StopReason.BAD_FORMAT, f"<{name}> is never closed."
            break
        if name in _RESULTS:
            if not rounds or len(results) >= max(len(rounds), len(rounds[0])):
                builder.stopped = StopReason.BAD_FORMAT, f"<{name}> follows no call."
                break
            results.append(body)
            continue
        calls = _calls_in(name, body) if name in _CALLS else ()
        is_final = [call.name for call in calls] == [FINAL_ANSWER]
        if rounds and (results or is_final or not calls or len(rounds) == _MAX_SIDE_BY_SIDE):
            builder.call(_paired(rounds, results))
            rounds, results = [], []
        if is_final:
            builder.add_text(
                StepKind.ANSWER, LoggedCall(name=FINAL_ANSWER, arguments=calls[0].arguments_json).final_answer or ""
            )
            break
        if calls:
            rounds.append(calls)
        elif name == "classification" and not is_classified:
            builder.mode, is_classified = MODES_BY_LABEL.get(body.lower()), True
            # What led up to it is the reason for the mode, and no part of the work.
            builder.steps = [step for step in builder.steps if step.act is not StepKind.THINK]
        elif name in _STEP_KINDS:
            builder.add_text(_STEP_KINDS[name], body, _score_in(body) if name == "double_check" else None)
    if rounds:
        builder.call(_paired(rounds, results))


def blocks_in(text: str, rest: str = "") -> Iterator[Block]:
    """Unlike a model's turn, this text may hold tools' results, so tags inside any block are its text.

    `rest` names what follows the last block. That is left out after an answer, and after a call unless it is named.
    """
    at, name = 0, ""
    while opening := (name in _CALLS and _result_opening(text, at)) or _OPENING.search(text, at):
        if between := text[at : opening.start()].strip():
            yield "", between
        name, closing = opening[1], f"</{opening[1]}>"
        if (end := text.find(closing, opening.end())) < 0:
            yield name, None
            return
        if names_a_result(name):
            # A page may hold the closing tag itself, so the result runs to the last one before the next result.
            following = text.find(f"<{name}>", end)
            end = text.rfind(closing, end, following if following >= 0 else None)
            name = name if name in _RESULTS else _RESULTS[0]
        body, at = text[opening.end() : end].strip(), end + len(closing)
        if name in ("think", "reasoning") and _CALL_END.search(body) and holds_call_and_result(body):
            yield from blocks_in(body)
        elif body or name != "think":
            yield name, body
    if name != "answer" and (rest or name not in _CALLS) and (after := text[at:].strip()):
        yield rest, after


def results_in(text: str, is_from_a_tool: bool) -> list[Block]:
    """All of such a message is what came back, whatever tags it holds. Empty for a user's own words."""
    opening = _result_opening(text, 0)
    if not opening or (is_from_a_tool and opening[1] not in _RESULTS):
        return [(_RESULTS[0], text)] if is_from_a_tool else []
    inside, _, after = text[opening.end() :].rpartition(f"</{opening[1]}>")
    return [(_RESULTS[0], part.strip()) for part in re.split(rf"</{opening[1]}>\s*<{opening[1]}>", inside + after)]


def _result_opening(text: str, at: int) -> re.Match[str] | None:
    tag = _NEXT_TAG.match(text, at)
    return tag if tag and names_a_result(tag[1]) else None


def _calls_in(tag: str, body: str) -> Round:
    if tag == "python" and not body.startswith("```"):
        return (call_of(ToolName.CODE, code=body),)
    tag = {"search": "web_search", "python": "code"}.get(tag, tag)
    return tag_dialect_named(_DIALECT_OF_CALL[tag]).read_turn(block(tag, body)).calls


def _paired(rounds: list[Round], results: list[str]) -> list[ToolExchange]:
    """Results come in order: one for each block of calls, or one for each call of a single block."""
    if len(results) > len(rounds):
        rounds = [(call,) for calls in rounds for call in calls]
    return [exchange for calls, result in zip_longest(rounds, results) for exchange in _exchanges(calls, result)]


def _exchanges(calls: Round, observed: str | None) -> list[ToolExchange]:
    whole = observed or ""
    parts = _NUMBERED_RESULT.split(whole)[1:] if _NUMBERED_RESULT.match(whole) else _NEXT_PAGE.split(whole)
    results = split_results(parts[0] if len(parts) == 1 else whole, parts, len(calls))
    return [
        ToolExchange(
            tool=call.name,
            arguments_json=call.arguments_json or "{}",
            result=result.strip(),
            error=NO_RESULT if observed is None else call.error,
        )
        for call, result in zip(map(_under_our_name, calls), results, strict=True)
    ]


def _under_our_name(call: ToolCall) -> ToolCall:
    ours = as_built_in(call.name, call.arguments_json)
    return call.model_copy(update={"name": ours[0], "arguments_json": json_of(ours[1])}) if ours else call


def _score_in(check: str) -> int | None:
    """The last one: a check may score each criterion first."""
    scores = _SCORE.findall(_SCALE.sub("", check))
    return int(scores[-1]) if scores else None
