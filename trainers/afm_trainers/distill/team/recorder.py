"""Prompts a role, and records each step of a teacher run: who acted, what it saw and what it cost."""

from collections.abc import Callable
from typing import Any, TypeVar

from afm.core.cost import usage_so_far
from afm.core.records import seed_of
from afm.core.tasks import Task
from afm.core.teacher_run import StepKind, TeacherStep
from afm.core.trajectory import Mode, StopReason
from afm.recipe.distill import TeamRole
from afm_trainers.distill.team.backends import RoleBackend
from afm_trainers.distill.team.prompts import RolePrompt, TeamContext, question_as_text, step_as_text
from afm_trainers.distill.team.replies import OutOfFormat, split_thinking

ReadT = TypeVar("ReadT")


class Unfinished(Exception):
    """Ends a run without an answer. Its arguments are the stop reason and the detail."""


class RunRecorder:
    def __init__(
        self,
        task: Task,
        mode: Mode,
        seed: int,
        context: TeamContext,
        backend_of: Callable[[TeamRole], RoleBackend],
        retries: int,
    ) -> None:
        self.steps: list[TeacherStep] = []
        self.thinking = ""
        """What came before the latest reply, from a reasoning model."""
        self._task = task
        self._mode = mode
        self._seed = seed
        self._context = context
        self._backend_of = backend_of
        self._retries = retries

    async def ask(
        self, role: TeamRole, sees: Callable[[TeacherStep], bool], read: Callable[[str], ReadT], request: str = ""
    ) -> ReadT:
        """The reply is recorded at once, so its cost counts whatever follows. Its kind is MISFIRE until `settle`."""
        backend, instructions, format_error = self._backend_of(role), self._context.instructions(role, self._mode), ""
        saw = self._visible_steps(
            sees, backend.context_bytes - len((instructions + question_as_text(self._task) + request).encode())
        )
        if sum(bool(step.exchanges) and sees(step) for step in self.steps) > sum(
            bool(self.steps[at].exchanges) for at in saw
        ):
            instructions += " The earliest calls and their results are left out below, for lack of room."
        for _ in range(1 + self._retries):
            told = (
                f"{instructions}\nYour last reply could not be used. {format_error}" if format_error else instructions
            )
            seen, seed = [self.steps[index] for index in saw], seed_of(self._seed, len(self.steps))
            response = await backend.generate(RolePrompt(role, self._mode, self._task, told, seen, request, seed))
            usage = usage_so_far(response.segments, (), backend.prices)
            self.steps.append(
                TeacherStep(
                    act=StepKind.MISFIRE,
                    agent=role,
                    model=backend.name,
                    brief=request,
                    saw=saw,
                    text=response.text,
                    usage=usage,
                )
            )
            try:
                if response.cut_off:
                    raise OutOfFormat("It was too long for the room that there is")
                self.thinking, said = split_thinking(self.steps[-1].text)
                return read(said)
            except OutOfFormat as error:
                format_error = str(error)
        reason = StopReason.TOKEN_LIMIT if response.cut_off else StopReason.BAD_FORMAT
        raise Unfinished(reason, f"No reply of the {role} could be used. {format_error}")

    def settle(self, act: StepKind, text: str = "", **fields: Any) -> None:
        """Says what the latest reply was."""
        self.steps[-1] = self.steps[-1].model_copy(update={"act": act, "text": text, **fields})

    def add(self, act: StepKind, text: str, like: TeacherStep) -> None:
        """A further part of a reply, which is paid for already."""
        self.steps.append(TeacherStep(act=act, agent=like.agent, model=like.model, text=text))

    def _visible_steps(self, sees: Callable[[TeacherStep], bool], context_bytes: float) -> tuple[int, ...]:
        """The oldest results give way first, and the latest never."""
        sizes = {
            index: len(step_as_text(step).encode())
            for index, step in enumerate(self.steps)
            if step.act is not StepKind.MISFIRE and (step.text or step.exchanges) and sees(step)
        }
        excess = sum(sizes.values()) - context_bytes
        for index in [index for index in sizes if self.steps[index].exchanges][:-1]:
            if excess > 0:
                excess -= sizes.pop(index)
        return tuple(sizes)
