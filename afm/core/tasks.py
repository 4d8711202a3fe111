"""Tasks, which are questions or conversations to reply to, and their split into training, validation and test sets."""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, JsonValue, TypeAdapter, model_validator

from afm.core.memory import MAX_NOTES, NoteText
from afm.core.messages import (
    MAX_JSON_NESTING,
    CallerTools,
    Conversation,
    Message,
    Messages,
    Role,
    ToolId,
    is_json_object,
    question_in,
    why_no_reply_is_due,
)
from afm.core.records import MAX_ANSWER_CHARACTERS, Label, Name, Record, Text, digest_of, is_empty, seed_of

MAX_METADATA_CHARACTERS = 1_000_000
MAX_OPTIONS_CHARACTERS = 100_000
SOLUTION = "solution"  # The key of a worked solution in a task's metadata.

_MESSAGES = TypeAdapter(tuple[Message, ...])


def wording_of(question: str) -> str:
    """The question, whatever its case, spacing and way of writing accents."""
    return " ".join(unicodedata.normalize("NFKC", question).casefold().split())


def _fit_as_options(options: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if len(text := json.dumps(options, ensure_ascii=False)) > MAX_OPTIONS_CHARACTERS or not is_json_object(text):
        raise ValueError(f"Holds at most {MAX_OPTIONS_CHARACTERS:,} characters of JSON, {MAX_JSON_NESTING} levels deep")
    return options


EnvironmentOptions = Annotated[dict[str, JsonValue], AfterValidator(_fit_as_options)]
EnvironmentSeed = Annotated[int, Field(ge=0, lt=2**31)]  # Any language's generator takes it.


class TaskEnvironment(Record):
    """What a task's episodes act on."""

    name: Name
    options: EnvironmentOptions = Field(default_factory=dict)
    seed: EnvironmentSeed = 0
    """Every episode of the task starts from it, whatever model plays and however it samples."""


class Task(Record):
    id: Annotated[Label, Field(min_length=1)]
    question: Text
    """Where there are messages, it defaults to the last of the user's. It is empty if the environment asks."""
    answers: tuple[Annotated[str, Field(pattern=r"\S", max_length=MAX_ANSWER_CHARACTERS)], ...] = Field(
        default=(), max_length=1000
    )
    """Empty only if the verifier needs none."""
    tags: tuple[Label, ...] = Field(default=(), max_length=32)
    """Tasks that share a tag form a slice."""
    source: Label = ""
    """Tasks that share a source, such as an article, are split and resampled together."""
    needs: tuple[ToolId, ...] = ()
    """The task is left out where one of these tools cannot be had."""
    messages: Messages = Field(default=(), exclude_if=is_empty)
    tools: CallerTools = Field(default=(), exclude_if=is_empty)
    verifier: Label = Field(default="", exclude_if=is_empty)
    """Empty means the run's."""
    metadata: dict[str, JsonValue] = Field(default_factory=dict, exclude_if=is_empty)
    """For the verifier, the environment and a scripted teacher. The model never sees it."""
    environment: TaskEnvironment | None = Field(default=None, exclude_if=is_empty)
    remembered: tuple[NoteText, ...] = Field(default=(), max_length=MAX_NOTES, exclude_if=is_empty)
    """The notes that each of its episodes can recall from the start, oldest first."""

    @model_validator(mode="before")
    @classmethod
    def _with_question(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("messages") and not given.get("question"):
            messages = _MESSAGES.validate_python(given["messages"])
            return given | {"messages": messages, "question": question_in(messages)}
        return {"question": ""} | given if isinstance(given, dict) and given.get("environment") else given

    @model_validator(mode="after")
    def _can_be_answered(self) -> Self:
        if not (self.question.strip() or self.environment):
            raise ValueError("question: Must not be blank")
        if self.tools and self.environment:
            raise ValueError("tools: A task with an environment gets its tools from there")
        if reason := why_no_reply_is_due(self.messages):
            raise ValueError(f"messages: {reason}")
        if self.metadata and len(json.dumps(self.metadata, ensure_ascii=False)) > MAX_METADATA_CHARACTERS:
            raise ValueError(f"metadata: Holds at most {MAX_METADATA_CHARACTERS:,} characters of JSON")
        return self

    def __hash__(self) -> int:
        return hash((self.id, self.question))

    @property
    def conversation(self) -> Conversation:
        messages = self.messages or (Message(role=Role.USER, content=self.question),)
        return Conversation.model_construct(messages=messages, tools=self.tools)

    @property
    def wording(self) -> str:
        """What makes two tasks the same one: all that is said, the names of the tools, and any starting state."""
        said = [message.content for message in self.messages] or [self.question]
        if self.environment:
            said.append(digest_of(self.environment.model_dump(), self.metadata))
        return wording_of(" ".join([*said, *self.remembered, *sorted(tool.name for tool in self.tools)]))

    @property
    def cluster(self) -> str:
        return f"source:{self.source}" if self.source else f"task:{self.id}"


def production_task_id(asked: Task) -> str:
    """The id of the task that requests with this wording become. Erasure finds what was made from a request by it."""
    return f"production-{digest_of(asked.wording)[:20]}"


@dataclass(frozen=True)
class Splits:
    train: list[Task]
    validation: list[Task]
    test: list[Task]


def split_by_source(tasks: Iterable[Task], validation_share: float, test_share: float) -> Splits:
    """Assigns whole source groups in an order that no seed changes, so that every run holds out the same tasks."""
    clusters: dict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        clusters[task.cluster].append(task)
    total = sum(map(len, clusters.values()))
    splits = Splits([], [], [])
    for cluster in sorted(clusters, key=digest_of):
        if len(splits.test) < test_share * total:
            splits.test.extend(clusters[cluster])
        elif len(splits.validation) < validation_share * total:
            splits.validation.extend(clusters[cluster])
        else:
            splits.train.extend(clusters[cluster])
    return splits


def split_by_wording(tasks: Iterable[Task], validation_share: float, test_share: float) -> Splits:
    """A question's split follows from its wording alone, so it stays there whatever other tasks come and go."""
    splits = Splits([], [], [])
    for task in tasks:
        place = seed_of("split", task.wording) / 2**64
        held_out = splits.test if place < test_share else splits.validation
        (held_out if place < test_share + validation_share else splits.train).append(task)
    return splits


def without_leaks(splits: Splits) -> Splits:
    """Drops each task whose question a more held-out split also asks."""
    held_out = {task.wording for task in splits.test}
    validation = [task for task in splits.validation if task.wording not in held_out]
    held_out.update(task.wording for task in validation)
    return Splits([task for task in splits.train if task.wording not in held_out], validation, splits.test)
