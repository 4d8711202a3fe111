"""Reads the memory of a smolagents agent, or of OAgents, which is built on it."""

import re
from typing import Any

from pydantic import Field, NonNegativeFloat

from afm.core.errors import InvalidInput
from afm.core.records import validated
from afm.core.teacher_run import MAX_STEPS, StepKind
from afm.core.trajectory import StopReason
from afm.readers.row import Row, parse_if_json
from afm.readers.runs.builder import LoggedText, LogRecord, RunBuilder, TokenCounts, text_of
from afm.readers.runs.calls import LoggedCall, split_results
from afm.readers.runs.code_actions import ANSWER_CALL, CodeAction

KEYS = ("steps", "intermediate_steps", "memory.steps", "memory", "messages")

_STEP_KEYS = ("step_number", "model_output", "model_output_message", "observations", "plan", "task_images", "step_type")
_BEST_SCORE = 10
_ENDINGS = {"AgentMaxStepsError": StopReason.STEP_LIMIT, "AgentGenerationError": StopReason.OUTAGE}
_WRAPPED_PLAN = re.compile(r"^Here are the facts I know and [^\n]*:\n```\n", re.MULTILINE)
_CODE_OPENING = re.compile(r"(?:Code: ?\n?)?(?:<code>|```(?:py|python)\b)")


class _Error(LogRecord):
    type: LoggedText = ""
    message: LoggedText = ""


class _Completion(LogRecord):
    model: LoggedText = ""


class _ModelOutput(LogRecord):
    tool_calls: list[LoggedCall] | None = None
    raw: Any = None


class _Timing(LogRecord):
    duration: NonNegativeFloat | None = None


class _Step(_Timing):
    """A task, a planning step or an action."""

    task: LoggedText = ""
    task_images: Any = None
    facts: LoggedText = ""
    plan: LoggedText = ""
    model_output: LoggedText = ""
    model_output_message: _ModelOutput | str | None = None
    tool_calls: list[LoggedCall] | None = None
    observations: Any = None
    error: _Error | None = None
    action_output: LoggedText = ""
    is_final_answer: bool | None = None
    score: float | None = None
    evaluate_thought: LoggedText = ""
    token_usage: TokenCounts | None = None
    timing: _Timing | None = None

    @property
    def reply(self) -> _ModelOutput:
        return self.model_output_message if isinstance(self.model_output_message, _ModelOutput) else _ModelOutput()


class _Memory(LogRecord):
    steps: list[_Step] = Field(max_length=MAX_STEPS)
    agent_name: LoggedText = ""
    token_usage: TokenCounts | None = None


def is_step(item: Any) -> bool:
    if not isinstance(item, dict) or any(key in item for key in (*KEYS, "role", "output")):
        return False
    return item.keys() == {"task"} or any(key in item for key in _STEP_KEYS)


def holds_steps(row: Row) -> bool:
    steps = parse_if_json(row.first_of(*KEYS))
    return row.first_of("intermediate_steps") is not None or (isinstance(steps, list) and any(map(is_step, steps)))


def read_memory(row: Row) -> RunBuilder:
    about = {key: parse_if_json(row.first_of(key)) for key in ("agent_name", "token_usage")}
    memory = validated(_Memory, {"steps": parse_if_json(row.required(*KEYS)), **about})
    tasks = [step for step in memory.steps if step.task]
    if len(tasks) > 1:
        raise InvalidInput(f"the memory holds {len(tasks)} tasks; a run has one question")
    if tasks and tasks[0].task_images:
        raise InvalidInput("the task comes with an image")
    builder = RunBuilder(question=tasks[0].task if tasks else text_of(row.first_of("task")))
    for step in memory.steps:
        since = len(builder.steps)
        builder.add_text(StepKind.THINK, step.facts)
        builder.add_text(StepKind.PLAN, _unwrapped(step.plan))
        if not (step.plan or step.task):
            _read_action(step, builder)
        completion = step.reply.raw if isinstance(step.reply.raw, dict) else {}
        builder.attribute_steps(since, step.token_usage, validated(_Completion, completion).model)
        builder.seconds += (step.timing or step).duration or 0
    builder.attribute_steps(0, None if builder.has_tokens else memory.token_usage, agent=memory.agent_name)
    if not builder.stopped and (failure := text_of(row.first_of("agent_error"))):
        builder.stopped = StopReason.OUTAGE, failure
    return builder


def _unwrapped(plan: str) -> str:
    """smolagents puts words of its own around the model's plan."""
    wrapper = _WRAPPED_PLAN.search(plan)
    return (plan[wrapper.end() :].removesuffix("```") if wrapper else plan).strip().removesuffix("<end_plan>")


def _read_action(step: _Step, builder: RunBuilder) -> None:
    # A step whose tool failed has its calls only in the model's message.
    calls = step.tool_calls or step.reply.tool_calls or []
    if step.error and step.error.type in _ENDINGS:
        builder.stopped = _ENDINGS[step.error.type], step.error.message
    if not calls:
        builder.add_text(StepKind.MISFIRE, step.model_output)
        return
    observed = None if step.observations is None else text_of(step.observations)
    if calls[0].name == "python_interpreter" and isinstance(calls[0].arguments, str):
        action = CodeAction(calls[0].arguments)
        builder.add_text(StepKind.THINK, _thought_before_code(step.model_output))
        # OAgents marks no step as final, and smolagents none whose answer failed a check.
        is_unmarked = step.action_output and (step.is_final_answer is None or step.error)
        is_final = step.is_final_answer or (is_unmarked and ANSWER_CALL.search(action.code))
        answer = step.action_output if is_final else None
        calls = [] if answer is not None and action.only_answers else action.calls
        observed = observed and _printed(observed)
    else:
        builder.add_text(StepKind.THINK, _thought_before_call(step.model_output, calls[0].name))
        answer = calls[0].final_answer if len(calls) == 1 else None
        calls = calls if answer is None else []
    if step.error and answer is None:
        observed = "\n".join(filter(None, (observed, f"Error: {step.error.message}")))
    if calls:
        results = split_results(observed or "", [] if step.error else (observed or "").split("\n"), len(calls))
        builder.call(
            [call.exchange(None if observed is None else text) for call, text in zip(calls, results, strict=True)]
        )
    _read_ending(step, answer, builder)


def _read_ending(step: _Step, answer: str | None, builder: RunBuilder) -> None:
    """A verdict on an answer is a check, and one on any other action is a reflection."""
    if answer is None:
        builder.add_text(StepKind.REFLECT, step.evaluate_thought)
    elif step.error:
        builder.add_text(StepKind.SUGGEST, answer)
        builder.add_text(StepKind.CHECK, step.error.message, score=1)
    else:
        if step.evaluate_thought:
            share = None if step.score is None else min(max(step.score / _BEST_SCORE, 0), 1)
            builder.add_text(StepKind.SUGGEST, answer)
            builder.add_text(StepKind.CHECK, step.evaluate_thought, None if share is None else 1 + round(3 * share))
        builder.add_text(StepKind.ANSWER, answer)


def _thought_before_code(output: str) -> str:
    if isinstance(structured := parse_if_json(output), dict):
        return text_of(structured.get("thought"))
    return _CODE_OPENING.split(output, maxsplit=1)[0].strip().removeprefix("Thought:")


def _thought_before_call(output: str, tool: str) -> str:
    """A model with no tool calls of its own writes them into its text, as JSON."""
    thought = output.partition("{")[0] if f'"{tool}"' in output.partition("{")[2] else output
    return thought.strip().removesuffix("```json").strip().removesuffix("Action:").removeprefix("Thought:")


def _printed(observed: str) -> str:
    logs, marker, value = observed.removeprefix("Execution logs:\n").rpartition("Last output from code snippet:\n")
    return (logs if marker and value == "None" else logs + value).rstrip()
