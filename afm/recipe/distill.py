"""A recipe's `distill` section."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from afm.core.cost import Prices
from afm.core.records import CelRule, Label, Name, Share, Spec, is_empty
from afm.core.trajectory import Mode, Sampling
from afm.core.upstream import DollarBudget
from afm.readers.questions import ReadOptions
from afm.recipe.program import ProgramSpec
from afm.recipe.stages import Concurrency, Count, Options

ModelReference = Annotated[Label, Field(min_length=1)]
_SampleCount = Annotated[int, Field(ge=1, le=64)]
_NonNegativeCount = Annotated[int, Field(ge=0, le=100_000_000)]


class TeamRole(StrEnum):
    PLANNER = "planner"
    THINKER = "thinker"
    REFLECTOR = "reflector"
    VERIFIER = "verifier"
    SEARCH = "search"
    CRAWL = "crawl"
    CODE = "code"
    TOOL = "tool"
    """Calls the user's own tools."""
    SOLVER = "solver"
    """Gives instant and reasoning answers, alone."""
    REVIEWER = "reviewer"


class TeamBehaviour(Spec):
    """How a team of teacher agents works on a task."""

    max_rounds: int = Field(default=20, ge=1, le=1000)
    """The most rounds of thinking and tool calls that the team may spend on one task. `agent.limits.steps` also limits
    them. A program has limits of its own."""
    reflect_every: int | None = Field(default=None, ge=0, le=1000)
    """The number of rounds of tool calls between the team's reflections on its progress. 0 turns reflection off.
    Default: 1 for the `code` dialect, otherwise 2."""
    retries: int = Field(default=2, ge=0, le=10)
    """How many times a teacher model is asked again when its reply is cut off or lacks the line that its role must
    write, such as `ANSWER:`. A refusal lacks that line too."""
    review: bool = True
    """Whether a reviewer model reads each correct teacher run to check that it followed the instructions."""


class TeamSpec(TeamBehaviour):
    model: ModelReference
    """The model that plays the team's roles: `chat/NAME` for an entry of `AFM_CHAT_MODELS`, or a registered version."""
    modes: dict[Mode, ModelReference] = Field(default_factory=dict)
    """A different teacher model for some modes, such as `{reasoning: chat/reasoner}`."""
    roles: dict[TeamRole, ModelReference] = Field(default_factory=dict)
    """A different teacher model for some roles, such as `{planner: chat/large}`. It takes precedence over `modes`."""
    sampling: Sampling = Sampling(temperature=0.7)
    """How the teacher models' tokens are sampled."""
    reply_tokens: int = Field(default=4096, ge=16, le=1_048_576)
    """The most tokens in one reply of a teacher model, limited to half of its context. If a prompt does not fit in the
    rest, its oldest tool results are left out."""
    prices: Prices = Field(default_factory=Prices)
    """The prices of the teachers' tokens and tools. Set them to what you really pay, since `maxDollars` is counted with
    them."""
    model_prices: dict[ModelReference, Prices] = Field(default_factory=dict, max_length=100)
    """Token prices for individual teacher models, by the model's name. They replace `prices` for those models."""
    program: ProgramSpec | None = Field(default=None, exclude_if=is_empty)
    """Your own system of agents, which works in place of the built-in roles, with `model` answering all of its calls.
    Default: `agent.program`, if that is set."""
    fold: bool | None = Field(default=None, exclude_if=lambda fold: fold is None)
    """Whether the work of `program`'s agents is folded into one trajectory, from which the student learns to work
    alone. Otherwise each of their conversations is kept as it was. Default: true unless `agent.program` is set."""

    def model_of(self, role: TeamRole, mode: Mode) -> str:
        return self.roles.get(role) or self.modes.get(mode) or self.model

    def prices_of(self, model: str) -> Prices:
        return self.model_prices.get(model, self.prices).model_copy(update={"tool_fees": self.prices.tool_fees})


class RoutingSpec(Spec):
    modes: tuple[Mode, ...] | None = Field(default=None, min_length=1, max_length=len(Mode))
    """The modes in which the team attempts each task. Default: all of the student's modes."""
    tries: _SampleCount | None = None
    """The number of teacher runs made of each task in each mode. Default: 4 for the `a2fm` and `native` dialects,
    but 1 for the others and for a program."""
    always_solved_share: Share = 0.25
    """The share of very easy tasks that is kept in the data set. A task is very easy if its best mode solved it in
    every one of several teacher runs."""
    runs_per_task: _SampleCount = 1
    """The most teacher runs of one task that are kept in the data set. In the `native` dialect, it limits imported
    conversations only if it is set."""


class QualitySpec(Spec):
    min_score: Share = 0.0
    """The lowest verifier score, from 0 to 1, at which a correct teacher run is kept."""
    min_words: _NonNegativeCount = 0
    """A teacher run is dropped if the text that the student would write has fewer words than this. Tool calls are not
    counted."""
    max_words: _NonNegativeCount | None = None
    """A teacher run is dropped if the text that the student would write has more words than this. Tool calls are not
    counted."""
    low_check: int = Field(default=2, ge=1, le=3)
    """The team scores its own answer before giving it. A teacher run whose first score was at most this, and which
    still ended correct, counts as self-corrected."""
    corrected_repeats: int = Field(default=2, ge=1, le=100)
    """The number of times that a self-corrected teacher run (see `lowCheck`) is repeated in the training data."""


class AgenticFilterSpec(QualitySpec):
    min_interactions: _NonNegativeCount | None = None
    """A teacher run is dropped if fewer tool calls than this ran in it. Default: 5, but 1 for a scripted teacher,
    and 0 for a program or the `native` dialect."""
    max_repeated_calls: _NonNegativeCount = 0
    """A teacher run is dropped if more of its calls of built-in tools than this repeat an earlier call."""
    unreflected_share: Share | None = None
    """The share of teacher runs with no reflection step that is kept. Default: 0.5, but 0 for maths and code, and 1 for
    a scripted teacher, a program or the `native` dialect."""


class FiltersSpec(Spec):
    instant: QualitySpec = Field(default_factory=QualitySpec)
    """The quality filters for teacher runs in instant mode."""
    reasoning: QualitySpec = Field(default_factory=QualitySpec)
    """The quality filters for teacher runs in reasoning mode."""
    agentic: AgenticFilterSpec = Field(default_factory=AgenticFilterSpec)
    """The quality filters for teacher runs in agentic mode."""


class EvaluationSet(ReadOptions):
    file: Path
    """The path of a task file whose questions must stay out of the training data."""


class OverlapSpec(Spec):
    sets: tuple[EvaluationSet, ...] = Field(default=(), max_length=100)
    """More task files, such as benchmarks, to keep out of the data set. The recipe's own validation and test tasks are
    always kept out."""
    words: int = Field(default=13, ge=3, le=100)
    """The length in words of the passages (n-grams) that are compared to find overlap."""
    share: float = Field(default=0.5, gt=0, le=1)
    """A training question is dropped if it contains at least this share of a held-out question's passages."""


class ImportSpec(Spec):
    file: Path | None = None
    """The path of a file of teacher runs that another agent or tool recorded."""
    rollouts: Name | None = None
    """The name under which you recorded rollouts through the SDK, to use in place of `file`. Each one's reward is its
    score. It needs the `native` dialect."""
    layout: Literal["messages", "smolagents", "alpaca"] | None = None
    """The format of the file's rows. Default: detected for each row."""
    encoding: Label | None = None
    """The text encoding of the file, such as `cp1252`. It is needed only if the file is not Unicode."""
    trusted: bool | None = None
    """Whether an imported teacher run counts as correct when there is no known answer to check it against. Default:
    true for a file in the `native` dialect, otherwise false."""

    rules = (
        CelRule("has(self.file) != has(self.rollouts)", "Set file or rollouts"),
        CelRule("has(self.file) || !has(self.layout) && !has(self.encoding)", "layout and encoding are a file's"),
    )

    def is_trusted(self, dialect: str) -> bool:
        return dialect == "native" and not self.rollouts if self.trusted is None else self.trusted

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.file) == bool(self.rollouts):
            raise ValueError("Set file or rollouts")
        if self.rollouts and (self.layout or self.encoding):
            raise ValueError("layout and encoding are a file's")
        return self


class RlSelectionSpec(Spec):
    tasks: Count
    """The number of hard training tasks to set aside for RL."""
    model: ModelReference | None = None
    """The model whose pass rate measures how hard a task is. Default: the team's model for reasoning mode."""
    tries: _SampleCount = 32
    """The number of answers that are sampled for each task, without tools, to measure its pass rate."""
    max_pass_rate: Share = 0.3
    """A task is chosen for RL only if the model's pass rate on it, from 0 to 1, is at most this."""

    @property
    def most_passes(self) -> int:
        return int(self.max_pass_rate * self.tries + 1e-9)


class DistillSpec(Spec):
    team: TeamSpec | None = None
    """A team of teacher agents, played by real models, that solves the training tasks. In an environment, its model for
    agentic mode works alone, with no reviewer."""
    teacher: Label | None = None
    """The name of a scripted teacher, such as `rehearsal`, that solves the training tasks in place of a team. With
    `solution`, each environment's own solution does."""
    options: Options = Field(default_factory=dict)
    """Options that are passed to the scripted teacher. Each teacher defines its own."""
    imports: tuple[ImportSpec, ...] = Field(default=(), max_length=1000)
    """Files of teacher runs that you already have. They can be used alone, or together with a team or a teacher."""
    routing: RoutingSpec = Field(default_factory=RoutingSpec)
    """How each task is attempted in several modes, and which of its teacher runs are kept."""
    filters: FiltersSpec = Field(default_factory=FiltersSpec)
    """The quality filters that teacher runs must pass to enter the data set, for each mode."""
    overlap: OverlapSpec = Field(default_factory=OverlapSpec)
    """How training questions that overlap with held-out questions are found and dropped."""
    rl_selection: RlSelectionSpec | None = None
    """Sets hard tasks aside for RL, chosen by a model's pass rate. It needs a `team`."""
    max_tasks: Count | None = None
    """The most training tasks that the teacher works on. Default: all of them."""
    max_dollars: DollarBudget | None = None
    """The most dollars that the teacher may spend, over all restarts. Tasks that have started are finished, so the cost
    can go over by that of `concurrency` tasks."""
    concurrency: Concurrency = 32
    """The number of tasks that the teacher works on at the same time."""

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
    def only_imports(self) -> bool:
        return not (self.team or self.teacher)

    @property
    def files(self) -> dict[str, list[Path | None]]:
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
            raise ValueError("Set team or teacher, not both. `--set distill.team=null` removes the team")
        if not (self.team or self.teacher or self.imports):
            raise ValueError("Set team, teacher or imports")
        if self.options and not self.teacher:
            raise ValueError("options are a scripted teacher's, and none is named")
        if not self.team and (self.rl_selection or self.routing.modes or self.routing.tries):
            raise ValueError("rlSelection, routing.modes and routing.tries need a team")
        return self
