"""Plays a task with a program, and decides whose fault its failure is.

Until the model has replied, nothing can be the model's fault: a failure then stops the run, or is unscored if the
program has worked on other tasks. After that it is wrong. An outage of ours leaves the episode unscored, whatever the
program made of it.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import dataclass, field

from afm.agent.loop import EpisodeOptions
from afm.agent.toolbox import Toolbox
from afm.client.environment import RemoteEnvironment
from afm.client.rollout import Rollout, open_rollout
from afm.core.concurrency import until_first_ends
from afm.core.errors import AgentFault, Outage
from afm.core.messages import Message, Role
from afm.core.records import MAX_TEXT_CHARACTERS
from afm.core.tasks import Task
from afm.core.trajectory import StopReason, Trajectory, Verdict
from afm.ports.environment import HIDDEN, SHORTEST_SECRET
from afm.ports.policy import Policy
from afm.ports.services import Services
from afm.recipe.program import ProgramSpec
from afm.runtime.settings import Settings
from afm.text.control_codes import printable
from afm_trainers.core.programs.contract import ProgramResult, program_input
from afm_trainers.core.programs.faults import FaultStreak, ProgramFault
from afm_trainers.core.programs.launchers import Launch, Launcher, open_launcher
from afm_trainers.core.scoring import EpisodeScorer

NO_CALL = "The program gave its result without calling the model."
MAX_STARTING_PODS = 16
"""Of those that wait for an environment. Its pod shares their quota, so without a limit they could take all of that."""

_SHOWN_STDERR_CHARACTERS = 3000
_STORED_STDERR_CHARACTERS = 1000
_PROGRAMS_OWN_FAILURES = (StopReason.CRASHED, StopReason.TIME_LIMIT, StopReason.NO_ANSWER)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Place:
    """Where one episode's program can start at once."""

    launch: Launch
    release: Callable[[], Awaitable[None]]


@dataclass
class Program:
    spec: ProgramSpec
    launcher: Launcher
    gateway_url: str
    starting: AbstractAsyncContextManager[None]
    """Held from the wait for a place until the episode's environment has opened."""
    has_warned: bool = False
    faults: FaultStreak = field(default_factory=FaultStreak)

    @asynccontextmanager
    async def place(self) -> AsyncIterator[Place]:
        """Raises Outage if none can be had."""
        async with AsyncExitStack() as stack:
            yield Place(await stack.enter_async_context(self.launcher()), stack.aclose)

    async def play(
        self,
        place: Place,
        task: Task,
        policy: Policy,
        tools: Toolbox,
        scorer: EpisodeScorer,
        options: EpisodeOptions,
        environment: RemoteEnvironment | None,
        *,
        trains: bool,
    ) -> tuple[Trajectory, Rollout]:
        """Raises InvalidInput for a fault of the set-up, and Outage if the episode could not begin.

        Sampling that `options` set replaces the program's own.
        """
        launch, limits = place.launch, self.spec.limits
        with self.faults.running():
            async with open_rollout(
                policy,
                tools,
                options,
                limits,
                question=task.question,
                environment=environment,
                trains=trains,
                gateway_url=self.gateway_url,
            ) as rollout:
                ending = await _until_stopped(rollout, _run(rollout, launch, task, environment, limits.calls))
                trajectory = await _closed(rollout, ending, environment)
            await place.release()
            result = ending if isinstance(ending, ProgramResult) else ProgramResult()
            try:
                trajectory = self._explained(task, trajectory, rollout, launch.stderr)
                scored = await _with_verdict(task, trajectory, result, scorer, environment)
            except ProgramFault as raised:
                fault = raised
            else:
                if rollout.calls or (rollout.requests and not rollout.had_invalid_call):
                    self.faults.end()
                return scored, rollout
        await self.faults.add(task.id, fault)
        return _unscored(trajectory, str(fault)), rollout

    def _explained(self, task: Task, trajectory: Trajectory, rollout: Rollout, stderr: bytes) -> Trajectory:
        """Raises ProgramFault if the program failed before the model had seen the task."""
        was_unseen = not rollout.calls and (rollout.had_invalid_call or not rollout.requests)
        if trajectory.stop_reason in _PROGRAMS_OWN_FAILURES:
            written = self._without_secrets(stderr, rollout.key)
            if was_unseen:
                raise ProgramFault(_early_failure(task, trajectory, rollout.refusal, written))
            details = (trajectory.stop_detail, rollout.refusal, written[-_STORED_STDERR_CHARACTERS:])
            # With no reply, it is this task that the model would not take, as when it does not fit the context.
            reason = trajectory.stop_reason if rollout.calls else StopReason.REFUSED
            changes = {"stop_reason": reason, "stop_detail": "\n".join(filter(None, details))}
            return trajectory.model_copy(update=changes)
        if trajectory.stop_reason is StopReason.ANSWERED and not rollout.calls:
            self._warn_of_no_call(task, rollout.refusal)
            # It may have hidden that it cannot reach the gateway, or have asked another model.
            if was_unseen:
                return _unscored(trajectory, f"{NO_CALL} {_why_no_call(rollout.refusal)}")
            return trajectory.model_copy(update={"stop_detail": NO_CALL})
        return trajectory

    def _without_secrets(self, stderr: bytes, key: str) -> str:
        text = stderr.decode(errors="replace")
        for secret in (key, *(os.environ.get(name, "") for name in self.spec.pass_env)):
            text = text.replace(secret, HIDDEN) if len(secret) >= SHORTEST_SECRET else text
        return printable(text).strip()

    def _warn_of_no_call(self, task: Task, refusal: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            logger.warning(
                "Task %r: %s Such an episode neither measures nor trains it. %s",
                task.id,
                NO_CALL,
                _why_no_call(refusal),
            )


@asynccontextmanager
async def open_program(
    spec: ProgramSpec | None, project: str, services: Services, settings: Settings
) -> AsyncIterator[Program | None]:
    """None stands for the agent loop."""
    if spec is None:
        yield None
    else:
        async with open_launcher(spec, project, services.environment, settings) as launcher:
            starting = asyncio.Semaphore(MAX_STARTING_PODS) if settings.programs_in_pods and not spec.url else None
            yield Program(spec, launcher, settings.gateway_url or "", starting or nullcontext())


_Ending = ProgramResult | AgentFault | Outage


async def _until_stopped(rollout: Rollout, running: Coroutine[None, None, ProgramResult]) -> _Ending:
    """A program that passes a limit, or whose environment has failed, is killed."""
    task = asyncio.create_task(running)
    try:
        await until_first_ends(task, rollout.stopped())
        return ProgramResult() if task.cancelled() else task.result()
    except (AgentFault, Outage) as failure:
        return failure


async def _run(
    rollout: Rollout, launch: Launch, task: Task, environment: RemoteEnvironment | None, most_runs: int
) -> ProgramResult:
    """Where an environment answers the program's reply, the program runs again on the longer conversation."""
    messages = list(task.conversation.messages)
    for _ in range(most_runs):
        line = await launch.run(program_input(task, messages), rollout.variables)
        if len(line) > MAX_TEXT_CHARACTERS:
            raise AgentFault(f"The program's last line has over {MAX_TEXT_CHARACTERS:,} characters.")
        result = ProgramResult.of(line)
        if environment is None or environment.is_done or not result.answer or result.reward is not None:
            return result
        with rollout.paused():
            said = await environment.reply(result.answer)
        if said is None:
            return result
        messages += [Message(role=Role.ASSISTANT, content=result.answer), Message(role=Role.USER, content=said)]
        task = task.model_copy(update={"question": said})
    raise AgentFault(f"The conversation had not ended after {most_runs:,} replies.")


def _written_by_model(trajectory: Trajectory) -> Iterator[str]:
    """With the turns inside a call, whose text reaches a program that streams."""
    for turn in (one for branch in trajectory.branches for one in branch.messages[branch.given_messages :]):
        if turn.role is Role.ASSISTANT:
            yield from (turn.content, turn.reasoning, *(made.arguments_json for made in turn.tool_calls))


async def _closed(rollout: Rollout, ending: _Ending, environment: RemoteEnvironment | None) -> Trajectory:
    changes: dict[str, object] = {}
    if isinstance(ending, ProgramResult):
        trajectory = await rollout.close(answer=ending.answer)
        has_result = ending.answer or ending.reward is not None or (environment and environment.is_done)
        if trajectory.stop_reason is StopReason.ANSWERED and not has_result:
            detail = "The program gave neither an answer nor a reward."
            changes |= {"stop_reason": StopReason.NO_ANSWER, "stop_detail": detail, "well_formed": False}
    else:
        trajectory = await rollout.close(failure=str(ending))
        if isinstance(ending, Outage):
            changes |= {"stop_reason": StopReason.OUTAGE, "stop_detail": str(ending)}
    return trajectory.model_copy(update=changes)


def _unscored(trajectory: Trajectory, detail: str) -> Trajectory:
    changes = {"stop_reason": StopReason.OUTAGE, "stop_detail": detail, "verdict": Verdict.UNSCORED, "answer": ""}
    return trajectory.model_copy(update=changes)


def _why_no_call(refusal: str) -> str:
    if refusal:
        return f"Its call was refused: {refusal}"
    return "Does it read OPENAI_BASE_URL or ANTHROPIC_BASE_URL, and can it reach that URL?"


def _early_failure(task: Task, trajectory: Trajectory, refusal: str, stderr: str) -> str:
    lines = [
        f"It failed on task {task.id!r} before the model had replied. {trajectory.stop_detail}",
        refusal and f"Its call was refused: {refusal}",
        stderr and f"It wrote:\n{stderr[-_SHOWN_STDERR_CHARACTERS:]}",
    ]
    return "\n".join(filter(None, lines))


async def _with_verdict(
    task: Task,
    trajectory: Trajectory,
    result: ProgramResult,
    scorer: EpisodeScorer,
    environment: RemoteEnvironment | None,
) -> Trajectory:
    """The program's reward comes first, then the environment's score, and then the verifier."""
    if trajectory.stop_reason is StopReason.ANSWERED:
        if result.is_misprinted and not result.is_among(_written_by_model(trajectory)):
            raise ProgramFault(
                f"Its last line is {printable(result.line[:100])}. Print the result as JSON on one line, as "
                "json.dumps and `jq -c` do"
            )
        has_scorer = environment or scorer.takes(task)
        if result.reward is not None:
            if not result.is_among(_written_by_model(trajectory)):
                return trajectory.model_copy(update={"verdict": Verdict.of(result.score), "score": result.score})
            trajectory = trajectory.model_copy(update={"answer": result.line, "verdict": Verdict.WRONG})
            if not has_scorer:
                return trajectory
        elif not has_scorer:
            raise ProgramFault(f"Task {task.id!r} has no answer to check against, and the program gave no reward")
    return await scorer.with_verdict(task, trajectory, environment)
