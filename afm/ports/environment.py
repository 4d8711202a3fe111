"""The environment service: starts an episode, takes its steps, scores it and closes it."""

import json
from collections.abc import AsyncIterator
from enum import StrEnum
from functools import cache
from importlib.metadata import entry_points
from typing import Annotated, Protocol, Self

from pydantic import Field, model_validator

from afm.core.episode import PartScores
from afm.core.messages import CallerTools, Messages, ToolCall
from afm.core.records import Label, Name, Prose, Record, Request, Share, Text, validated
from afm.core.tasks import EnvironmentSeed, Task
from afm.core.trajectory import MAX_ATTACHMENTS, Attachment
from afm.core.upstream import Upstream, UpstreamRequest
from afm.ports.reward import Answers, JsonObjectText

PLUGINS = "afm.environments"
MAX_CHECKED_TASKS = 1000
MAX_OPERATION_SECONDS = 4 * 3600
MAX_QUEUE_SECONDS = 3600
LAST_WORDS = "Done."
"""What a solution says once it has run out of actions."""
MAX_LAST_WORDS = 10
PROGRAM_STDOUT_BYTES = 2**22
PROGRAM_STDERR_BYTES = 2**14
HIDDEN = "[hidden]"
"""What stands for a secret in a program's standard error."""
SHORTEST_SECRET = 8  # Hiding a value such as `1` would make it unreadable.

Argument = Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=30_000)]
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", max_length=200)]
Image = Annotated[str, Field(pattern=r"^\S+$", max_length=512)]


@cache
def environment_names() -> frozenset[str]:
    return frozenset(entry_points(group=PLUGINS).names)


def no_such_environment(name: str) -> str:
    return f"There is no environment {name!r} on this machine; there are: {', '.join(sorted(environment_names()))}"


class Operation(StrEnum):
    START = "start"
    STEP = "step"
    SOLVE = "solve"
    SCORE = "score"
    CLOSE = "close"


class EpisodeTask(Record):
    environment: Name
    options_json: JsonObjectText = ""
    seed: EnvironmentSeed = 0
    id: Label = ""
    question: Text = ""
    messages: Messages = ()
    answers: Answers = ()
    metadata_json: JsonObjectText = ""
    has_verifier: bool = False

    @classmethod
    def of(cls, task: Task, *, has_verifier: bool = False) -> "EpisodeTask":
        assert task.environment is not None
        fields = {
            "environment": task.environment.name,
            "options_json": json.dumps(task.environment.options, ensure_ascii=False),
            "seed": task.environment.seed,
            "metadata_json": json.dumps(task.metadata, ensure_ascii=False),
            "has_verifier": has_verifier,
        }
        fields |= {name: getattr(task, name) for name in ("id", "question", "messages", "answers")}
        return validated(cls, fields, f"Task {task.id!r}")

    def task(self) -> Task:
        environment = {"name": self.environment, "options": json.loads(self.options_json or "{}"), "seed": self.seed}
        said = {"question": self.question, "messages": self.messages, "answers": self.answers}
        unsaid = {"id": self.id or "task", "metadata": json.loads(self.metadata_json or "{}")}
        return validated(Task, {**said, **unsaid, "environment": environment})


class Action(Record):
    """A call, or else a reply."""

    call: ToolCall | None = None
    reply: Prose = ""


class Opening(Record):
    instructions: Text = ""
    question: Text = ""
    tools: CallerTools = ()
    scores_unfinished: bool = False
    seconds: float = Field(gt=0, le=MAX_OPERATION_SECONDS)


class CheckTasksRequest(Request):
    tasks: tuple[EpisodeTask, ...] = Field(default=(), max_length=MAX_CHECKED_TASKS)
    dialect: Label = ""
    needs_solution: bool = False
    upstream: Upstream = Field(default_factory=Upstream)


class GetCodeDigestsRequest(Request):
    tasks: tuple[EpisodeTask, ...] = Field(default=(), max_length=MAX_CHECKED_TASKS)


class GetCodeDigestsResponse(Record):
    digests: tuple[str, ...] = ()


class RunEpisodeRequest(UpstreamRequest):
    operation: Operation
    task: EpisodeTask | None = None
    wants_attachments: bool = False
    action: Action = Field(default_factory=Action)

    @model_validator(mode="after")
    def _starts_a_task(self) -> Self:
        if (self.operation is Operation.START) != (self.task is not None):
            raise ValueError("task: The request that starts an episode has one, and no other does")
        return self


class RunEpisodeResponse(Record):
    opening: Opening | None = None
    observation: Prose = ""
    transient: bool = False
    done: bool = False
    fault: Prose = ""
    action: Action = Field(default_factory=Action)
    score: Share | None = None
    part_scores: PartScores = Field(default_factory=dict)
    reason: Prose = ""
    attachments: tuple[Attachment, ...] = Field(default=(), max_length=MAX_ATTACHMENTS)


class RunProgramRequest(Request):
    """The first names the image, and each later one runs a command."""

    image: Image | None = None
    secrets: tuple[Label, ...] = Field(default=(), max_length=20)
    arguments: tuple[Argument, ...] = Field(default=(), max_length=1000)
    variables: dict[VariableName, Argument] = Field(default_factory=dict, max_length=200)
    stdin: bytes = b""

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        if bool(self.image) == bool(self.arguments):
            raise ValueError("image: The request that starts the pod has one, and the others have arguments")
        return self


class RunProgramResponse(Record):
    exit_code: int = 0
    stdout: bytes = b""
    stderr: bytes = b""
    fault: Prose = ""


class Environments(Protocol):
    async def check_tasks(self, request: CheckTasksRequest) -> None: ...

    async def get_code_digests(self, request: GetCodeDigestsRequest) -> GetCodeDigestsResponse: ...

    def run_episode(self, requests: AsyncIterator[RunEpisodeRequest]) -> AsyncIterator[RunEpisodeResponse]: ...

    def run_program(self, requests: AsyncIterator[RunProgramRequest]) -> AsyncIterator[RunProgramResponse]: ...
