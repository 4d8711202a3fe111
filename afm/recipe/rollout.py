"""How a version that passed its gate takes over an AgentModel's traffic. docs/operating/releases.md describes it."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, StringConstraints
from pydantic.alias_generators import to_camel

from afm.core.records import VERSION_REFERENCE, CelRule, Label, Name, Share, Spec
from afm.recipe.pods import PodSpec
from afm.recipe.stages import Count

Seconds = Annotated[int, Field(ge=0, le=30 * 24 * 3600)]
Ratio = Annotated[float, Field(gt=1, le=1000)]
Margin = Annotated[float, Field(gt=0, le=1)]
VersionReference = Annotated[str, StringConstraints(pattern=VERSION_REFERENCE, max_length=73)]


class StepSpec(Spec):
    weight: int = Field(ge=1, le=100)
    """The candidate's share of the requests, in percent."""
    seconds: Seconds = 300
    """The least that the step lasts, unless the candidate does clear harm."""
    min_requests: Count = 100
    """The fewest that the candidate must have been sent."""
    patience_seconds: Seconds = 3600
    """How much longer the step may wait for enough traffic. Then it is inconclusive."""


class CanaryLimits(Spec):
    """How much worse than the incumbent the candidate may be."""

    error_rate_increase: Margin = 0.02
    format_rate_drop: Margin = 0.05
    latency_ratio: Ratio = 1.5
    latency_percentile: int = Field(default=95, ge=50, le=99)
    cost_ratio: Ratio = 1.25
    """Of the mean cost of an answer."""


class RolloutSpec(Spec):
    needs_approval: bool = False
    """Whether a passed gate waits for `action: approve`."""
    steps: tuple[StepSpec, ...] = Field(default=(), max_length=20)
    """With none, or with no incumbent, a passed gate moves the alias."""
    limits: CanaryLimits = Field(default_factory=CanaryLimits)
    surge: bool = True
    """False where there is no spare GPU: the candidate's replicas are taken from the incumbent's."""
    ready_seconds: Seconds = Field(default=1800, ge=1)
    """How long a step's split may take to come into force."""


class GateOverrides(Spec):
    """What is unset stays as in the run's `promote` section."""

    margin: Share | None = None
    min_tasks: Count | None = None
    floor: Share | None = None
    min_format_rate: Share | None = None
    max_cost_of_pass: PositiveFloat | None = None
    baseline: Literal["base", "sft"] | None = None


def _immutable(name: str) -> CelRule:
    field = to_camel(name)
    same = f"has(self.{field}) ? has(oldSelf.{field}) && self.{field} == oldSelf.{field} : !has(oldSelf.{field})"
    return CelRule(same, "Only action and note can change: make another Promotion", field=f".{field}")


class PromotionSpec(RolloutSpec):
    agent_model: Name
    """Its project, model and alias are the Promotion's."""
    candidate: VersionReference
    """NAME:VERSION."""
    run: Name | None = None
    """Whose test tasks and `promote` section the gate uses. Default: the candidate's run."""
    gate: GateOverrides = Field(default_factory=GateOverrides)
    pod: PodSpec = Field(default_factory=PodSpec)
    """Of the gate's Job."""
    action: Literal["approve", "reject", "abort"] | None = None
    """A person's word. `reject` and `abort` end the Promotion at any time before the alias moves."""
    note: Label = ""
    """Recorded with the action: who took it, and why."""

    rules = (
        *map(_immutable, (*RolloutSpec.model_fields, "agent_model", "candidate", "run", "gate", "pod")),
        CelRule(
            "!has(oldSelf.action) || has(self.action) && oldSelf.action in [self.action, 'approve']",
            "An action cannot be taken back",
            field=".action",
        ),
    )

    @property
    def model(self) -> str:
        return self.candidate.partition(":")[0]

    @property
    def version(self) -> int:
        return int(self.candidate.partition(":")[2])
