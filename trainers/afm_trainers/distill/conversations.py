"""A teacher run as a conversation: its messages, and the tools that they call."""

from collections.abc import Iterable, Iterator, Sequence

from afm.core.habits import NATIVE, Habits
from afm.core.messages import Message, Role, ToolCall, ToolDescription
from afm.core.openai_format import call_id
from afm.core.tasks import Task
from afm.core.teacher_run import StepKind, TeacherRun, TeacherStep
from afm.core.trajectory import Mode, StopReason, Trajectory
from afm.readers.runs.calls import built_in_named
from afm.readers.runs.tagged import without_tag_instructions
from afm_trainers.distill.rendering import teachable_steps, words_of


def is_kept_as_logged(run: TeacherRun, habits: Habits) -> bool:
    """Its tools then keep their own names and arguments, and need not be among those that the student is offered."""
    return habits.dialect == NATIVE and (bool(run.conversations) or any(turn.logged for turn in run.turns))


def messages_of(run: TeacherRun, habits: Habits) -> tuple[list[Message], int]:
    """Also returns how many of them come before the teacher's first."""
    messages: list[Message] = []
    given = 0
    for number, (turn, steps) in enumerate(run.steps_by_turn()):
        if habits.dialect == NATIVE:
            messages += turn.asked
        else:
            messages += without_tag_instructions(
                [*turn.asked, *(one for one in turn.logged if one.role is Role.SYSTEM)]
            )
        given = given or len(messages)
        if habits.dialect == NATIVE and turn.logged:
            messages += turn.logged
        else:
            thinks = habits.dialect != NATIVE or Mode.REASONING in habits.forced_prefixes
            messages += messages_of_steps(steps, number, thinks and run.mode is not Mode.INSTANT)
    return messages, given


def tools_of(run: TeacherRun, habits: Habits) -> list[ToolDescription]:
    """Those of its log, but for any that the student is offered, or that its steps call by a built-in tool's name."""
    if run.environment:  # Its tools take the place of any with the same names.
        return list(run.tools)
    called = set() if is_kept_as_logged(run, habits) else {made.tool for made in run.exchanges}
    return [
        tool
        for tool in run.tools
        if tool.name not in habits.tools.offered and (tool.name in called or built_in_named(tool.name) not in called)
    ]


def as_episode(task: Task, work: Iterable[Message], mode: Mode) -> Trajectory:
    """A teacher's work on a task, for a verifier that reads more than the answer."""
    messages = (*task.conversation.messages, *work)
    return Trajectory(mode=mode, stop_reason=StopReason.ANSWERED, well_formed=True, messages=messages)


def messages_of_steps(steps: Sequence[TeacherStep], turn: int = 0, thinks: bool = True) -> Iterator[Message]:
    """Plans, reflections and checks become the reasoning of the next message."""
    thoughts: list[str] = []
    for index, step in enumerate(teachable_steps(steps, keeps_bare_checks=False)):
        if thinks and (words := words_of(step, step.text.strip(), as_thought=True)):
            thoughts.append(words)
        calls = tuple(
            ToolCall(id=call_id(turn, index, number), name=made.tool, arguments_json=made.arguments_json)
            for number, made in enumerate(step.exchanges)
        )
        if calls:
            yield Message(role=Role.ASSISTANT, reasoning="\n".join(thoughts), tool_calls=calls)
            thoughts = []
        for call, made in zip(calls, step.exchanges, strict=True):
            yield Message(role=Role.TOOL, content=made.shown, tool_call_id=call.id)
    if answers := [step.text.strip() for step in steps if step.act is StepKind.ANSWER]:
        yield Message(role=Role.ASSISTANT, reasoning="\n".join(thoughts), content=answers[-1])
