"""A recipe's `distill` section."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from afm.core.cost import Prices
from afm.core.records import CelRule, Label, Share, Spec
from afm.core.trajectory import Mode, Sampling
from afm.core.upstream import DollarBudget
from afm.readers.questions import ReadOptions
from afm.recipe.stages import Concurrency, Count, Options

ModelReference = Annotated[Label, Field(min_length=1)]
_Tries = Annotated[int, Field(ge=1, le=64)]
_Amount = Annotated[int, Field(ge=0, le=100_000_000)]


class TeamRole(StrEnum):
    PLANNER = "planner"
    THINKER = "thinker"
    REFLECTOR = "reflector"
    VERIFIER = "verifier"
    SEARCH = "search"
    CRAWL = "crawl"
    CODE = "code"
    TOOL = "tool"
    """Calls a team's own tools."""
    SOLVER = "solver"
    """Gives instant and reasoning answers, alone."""
    REVIEWER = "reviewer"


class TeamBehaviour(Spec):
    """How a team goes about a task."""

    max_rounds: int = Field(default=20, ge=1, le=1000)
    """The thinker's turns. The student's `limits.steps` caps them too."""
    reflect_every: int | None = Field(default=None, ge=0, le=1000)
    """Rounds of calls between reflections. 0 is never. Default: 1 for the code dialect, else 2."""
    retries: int = Field(default=2, ge=0, le=10)
    """Of a reply that is cut off or lacks its marker, as a polite refusal does."""
    review: bool = True
    """Whether a reviewer reads each right run for breaches of the instructions."""


class TeamSpec(TeamBehaviour):
    model: ModelReference
    """chat/NAME, or a registered version."""
    modes: dict[Mode, ModelReference] = Field(default_factory=dict)
    """Another model for a mode."""
    roles: dict[TeamRole, ModelReference] = Field(default_factory=dict)
    """Another model for a role. It comes before the mode's."""
    sampling: Sampling = Sampling(temperature=0.7)
    reply_tokens: int = Field(default=4096, ge=16, le=1_048_576)
    """At most half of the model's context. Where a brief does not fit, the oldest results are left out."""
    prices: Prices = Field(default_factory=Prices)
    """Set them: the budget counts in them."""
    model_prices: dict[ModelReference, Prices] = Field(default_factory=dict, max_length=100)
    """Other token prices, by model."""

    def model_of(self, role: TeamRole, mode: Mode) -> str:
        return self.roles.get(role) or self.modes.get(mode) or self.model

    def prices_of(self, model: str) -> Prices:
        return self.model_prices.get(model, self.prices).model_copy(update={"tool_fees": self.prices.tool_fees})


class RoutingSpec(Spec):
    modes: tuple[Mode, ...] | None = Field(default=None, min_length=1, max_length=len(Mode))
    """Default: all that the dialect has."""
    tries: _Tries | None = None
    """Of each task in each mode. Default: 4 for a2fm, else 1."""
    always_solved_share: Share = 0.25
    """Kept, of the tasks that their best mode solved in each of several tries."""
    runs_per_task: _Tries = 1
    """Kept, of a task's usable runs."""


class QualitySpec(Spec):
    min_score: Share = 0.0
    """The verifier's score, beside its verdict."""
    min_words: _Amount = 0
    """Of what the student would write, tool calls aside."""
    max_words: _Amount | None = None
    """Of what the student would write, tool calls aside."""
    low_check: int = Field(default=2, ge=1, le=3)
    """The highest score of the team's check that counts as low."""
    corrected_repeats: int = Field(default=2, ge=1, le=100)
    """How often a run is trained on whose first check was low."""


class AgenticFilterSpec(QualitySpec):
    min_interactions: _Amount | None = None
    """Tool calls that ran. Default: 5, or 1 for a scripted teacher."""
    max_repeated_calls: _Amount = 0
    """Calls that an earlier one has made already."""
    unreflected_share: Share | None = None
    """Kept, of the runs without reflection. Default: half, none for maths and code, all for a scripted teacher."""


class FiltersSpec(Spec):
    instant: QualitySpec = Field(default_factory=QualitySpec)
    reasoning: QualitySpec = Field(default_factory=QualitySpec)
    agentic: AgenticFilterSpec = Field(default_factory=AgenticFilterSpec)


class EvaluationSet(ReadOptions):
    file: Path
    """A task file."""


class OverlapSpec(Spec):
    sets: tuple[EvaluationSet, ...] = Field(default=(), max_length=100)
    """Task files to keep out of the data set, beside the recipe's own validation and test tasks."""
    words: int = Field(default=13, ge=3, le=100)
    """The length of the passages that are compared."""
    share: float = Field(default=0.5, gt=0, le=1)
    """Of a held-out question's passages. A question that has as many overlaps it."""


class ImportSpec(Spec):
    file: Path
    """Recorded runs."""
    layout: Literal["messages", "smolagents", "alpaca"] | None = None
    """Default: what each row looks like."""
    encoding: Label | None = None
    """Of a file that is not Unicode."""
    trusted: bool = False
    """Whether a run counts as right where no answer is known to check it by."""


class RlSelectionSpec(Spec):
    tasks: Count
    """How many are set aside for RL."""
    model: ModelReference | None = None
    """Default: the team's reasoning teacher."""
    tries: _Tries = 32
    """At each task, without tools."""
    max_pass_rate: Share = 0.3
    """A task that the model solves more often is not taken."""

    @property
    def most_passes(self) -> int:
        return int(self.max_pass_rate * self.tries + 1e-9)


class DistillSpec(Spec):
    team: TeamSpec | None = None
    teacher: Label | None = None
    """A script that plays the team's roles."""
    options: Options = Field(default_factory=dict)
    """The script's."""
    imports: tuple[ImportSpec, ...] = Field(default=(), max_length=1000)
    """Runs that you have. They may stand alone."""
    routing: RoutingSpec = Field(default_factory=RoutingSpec)
    filters: FiltersSpec = Field(default_factory=FiltersSpec)
    overlap: OverlapSpec = Field(default_factory=OverlapSpec)
    rl_selection: RlSelectionSpec | None = None
    max_tasks: Count | None = None
    """Of the training split. Default: all."""
    max_dollars: DollarBudget | None = None
    """The teacher's budget, over all restarts. Tasks that have begun are finished, so `concurrency` tasks can pass
    it."""
    concurrency: Concurrency = 32
    """Tasks at once."""

    rules = (
        CelRule("!has(self.team) || !has(self.teacher)", "Set team or teacher, not both"),
        CelRule(
            "has(self.team) || has(self.teacher) || has(self.imports) && self.imports.size() > 0",
            "Set team, teacher or imports",
        ),
        CelRule(
            "has(self.teacher) || !has(self.options) || size(dyn(self.options)) == 0",
            "are a scripted teacher's",
            ".options",
        ),
        CelRule(
            "has(self.team) || !has(self.rlSelection) && !has(self.?routing.modes) && !has(self.?routing.tries)",
            "rlSelection, routing.modes and routing.tries need a team",
        ),
    )

    @property
    def files(self) -> dict[str, list[Path]]:
        return {"imports": [it.file for it in self.imports], "overlap.sets": [it.file for it in self.overlap.sets]}

    @property
    def prober(self) -> str:
        """The model whose pass rate chooses the tasks for RL."""
        if not (self.team and self.rl_selection):
            return ""
        return self.rl_selection.model or self.team.model_of(TeamRole.SOLVER, Mode.REASONING)

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if self.team and self.teacher:
            raise ValueError("Set team or teacher, not both")
        if not (self.team or self.teacher or self.imports):
            raise ValueError("Set team, teacher or imports")
        if self.options and not self.teacher:
            raise ValueError("options are a scripted teacher's, and none is named")
        if not self.team and (self.rl_selection or self.routing.modes or self.routing.tries):
            raise ValueError("rlSelection, routing.modes and routing.tries need a team")
        return self
