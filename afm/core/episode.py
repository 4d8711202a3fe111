"""What a verifier is given, and what it returns. Both are public, through afm.sdk."""

from typing import Annotated

from pydantic import Field, JsonValue

from afm.core.messages import Message, ToolCall, ToolDescription
from afm.core.records import Prose, Record, Share
from afm.core.trajectory import MAX_PART_SCORES, Mode

PartName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_./-]{1,64}$")]
PartScores = Annotated[dict[PartName, float], Field(max_length=MAX_PART_SCORES)]


class Episode(Record):
    """A task, and all that the model did on it."""

    task_id: str = ""
    question: str = ""
    """The user's last message."""
    prediction: str = ""
    """The final answer, or the JSON list of the calls to the task's tools with which the episode ended."""
    answers: tuple[str, ...] = ()
    messages: tuple[Message, ...] = ()
    """The task's messages, then the model's turns and the results of its calls."""
    given_messages: int = 0
    """How many of the messages are the task's."""
    tools: tuple[ToolDescription, ...] = ()
    """The task's own."""
    metadata: dict[str, JsonValue] = Field(default_factory=dict)
    mode: Mode | None = None
    output_tokens: int = 0
    well_formed: bool = True

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """Every call that the model made in this episode."""
        return tuple(call for message in self.messages[self.given_messages :] for call in message.tool_calls)


class Score(Record):
    score: Share
    """It alone decides the verdict and the reward."""
    parts: PartScores = Field(default_factory=dict)
    """Named numbers, whose means are shown in reports and in RL's metrics."""
    reason: Prose = ""
