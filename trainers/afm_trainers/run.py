"""What every stage is given, and what it gives back."""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from pydantic import Field

from afm.client.artifacts import Artifacts
from afm.habits import Habits, ToolName
from afm.ports.services import Services
from afm.ports.store import RegisterVersionRequest
from afm.recipe.manifest import PipelineSpec, Recipe
from afm.records import Record, seed_of


class Progress(Protocol):
    def start(self, stage: str) -> None: ...

    def update(self, done: int, total: int, note: str = "") -> None: ...

    def say(self, message: str) -> None: ...

    def finish(self, stage: str, result: "StageResult", reused: bool) -> None: ...


class StageOutput(Record):
    headline: str
    artifacts: dict[str, str] = Field(default_factory=dict)
    """Ids, by the role they play for later stages."""
    details: dict[str, Any] = Field(default_factory=dict)
    finished: bool = True
    """False when outages spoilt the result. It is reported, and the stage runs again next time."""


class StageResult(StageOutput):
    version: Literal[1] = 1
    id: str
    """New each time that the stage runs."""
    after: str
    """The id of the result before it."""
    fingerprint: str
    """A digest of the stage's settings and of `after`."""
    seconds: float


@dataclass
class Run:
    recipe: Recipe
    services: Services
    artifacts: Artifacts
    progress: Progress
    device: str = ""
    results: dict[str, StageResult] = field(default_factory=dict)
    missing_tools: frozenset[ToolName] = frozenset()
    """Those that the recipe offers and this machine cannot run."""
    fingerprint: str = ""
    """The running stage's."""

    @property
    def spec(self) -> PipelineSpec:
        return self.recipe.spec

    @property
    def project(self) -> str:
        return self.spec.project

    def seed_for(self, *purpose: object) -> int:
        return seed_of(self.spec.seed, *purpose)

    def artifact(self, stage: str, role: str) -> str:
        """Blank if the recipe has no such stage, or the stage made no such thing."""
        return self.results[stage].artifacts.get(role, "") if stage in self.results else ""

    def habits(self) -> Habits:
        tools = self.spec.agent.tools
        offered = tuple(tool for tool in tools.offered if tool not in self.missing_tools)
        return self.spec.agent.model_copy(update={"tools": tools.model_copy(update={"offered": offered})}).habits()

    async def register(self, checkpoint: str, stage: str) -> str:
        """Returns the checkpoint's reference, as NAME:VERSION."""
        request = RegisterVersionRequest(
            project=self.project, model=self.recipe.model_name, checkpoint=checkpoint, run=self.recipe.name, stage=stage
        )
        return (await self.services.store.register_version(request)).reference
