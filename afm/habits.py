"""How a checkpoint expects to be talked to. This travels with the weights."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from afm.records import DEFAULT_CORPUS, NAME, Record, Spec, Text
from afm.trajectory import Mode, Sampling

HABITS_FILE = "afm_habits.json"


class ToolName(StrEnum):
    SEARCH = "web_search"
    CRAWL = "crawl_page"
    CODE = "code_execute"


class Limits(Spec):
    steps: int = Field(default=60, ge=1, le=1000)
    """Turns of the model in one episode."""
    output_tokens: int = Field(default=8192, ge=1, le=1_048_576)
    """Sampled tokens in one episode."""
    context_length: int = Field(default=8192, ge=16, le=1_048_576)
    seconds: float = Field(default=1200, gt=0, le=3000)


class ToolHabits(Spec):
    offered: tuple[ToolName, ...] = tuple(ToolName)
    corpus: Annotated[str, Field(pattern=NAME, max_length=64)] = DEFAULT_CORPUS
    """A name, an artifact's id, or `web`."""
    search_results: int = Field(default=5, ge=1, le=100)
    snippet_characters: int = Field(default=400, ge=1, le=20_000)
    page_characters: int = Field(default=4000, ge=1, le=200_000)


class Framing(Record):
    """The chat template's text around the user's message, up to where the model starts to write."""

    before: str = ""
    after: str = "\n"


class Habits(Record):
    version: Literal[1] = 1
    dialect: str
    instructions: Text
    forced_prefixes: dict[Mode, str]
    framing: Framing = Field(default_factory=Framing)
    sampling: Sampling = Field(default_factory=Sampling)
    limits: Limits = Field(default_factory=Limits)
    tools: ToolHabits = Field(default_factory=ToolHabits)

    def prompt(self, escaped_question: str) -> str:
        message = f"{self.instructions}\n\n{escaped_question}" if self.instructions else escaped_question
        return self.framing.before + message + self.framing.after

    def save(self, checkpoint: Path) -> None:
        (checkpoint / HABITS_FILE).write_text(self.model_dump_json(indent=2), encoding="utf-8")

    @classmethod
    def load(cls, checkpoint: Path) -> "Habits":
        return cls.model_validate_json((checkpoint / HABITS_FILE).read_bytes())
