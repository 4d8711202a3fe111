"""A recipe's `rl` section."""

from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    ValidationInfo,
    field_validator,
    model_validator,
)

from afm.core.records import CelRule, Label, Share, Spec, setting
from afm.recipe.stages import Concurrency, Count
from afm.recipe.training import OptimiserSpec


def _some_weight(weights: dict[str, float]) -> dict[str, float]:
    if weights and not any(weights.values()):
        raise ValueError("At least one weight must be above 0")
    return weights


class ApoSpec(Spec):
    forced_rollouts: int = Field(default=3, ge=0, le=64)
    """ρ: rollouts in each forced mode."""
    adaptive_rollouts: int = Field(default=3, ge=1, le=64)
    """γ: rollouts in which the model chooses."""
    penalty_exponent: PositiveFloat = 2.0
    """α, of the penalty for a costly mode on an easy query."""
    easy_from: Share = 0.5
    """τ: a query is easy when its forced instant accuracy is at least this."""

    rules = (
        CelRule(
            f"3 * {setting('forcedRollouts', 3)} + {setting('adaptiveRollouts', 3)} >= 2",
            "A group needs at least two rollouts",
        ),
    )

    @model_validator(mode="after")
    def _is_a_group(self) -> Self:
        if 3 * self.forced_rollouts + self.adaptive_rollouts < 2:
            raise ValueError("A group needs at least two rollouts")
        return self


class GroupsSpec(Spec):
    size: int = Field(default=8, ge=2, le=256)
    """Rollouts of one query. APO's follow from its own section."""
    refills: int = Field(default=0, ge=0, le=100)
    """Above 0, groups whose rewards do not vary are dropped, and up to this many times queriesPerStep replace them."""


class RewardSpec(Spec):
    require_format: bool = False
    """An episode that breaks its schema loses its score."""
    format_weight: Share = 0.0
    """The share of the reward that the format earns."""
    bad_format_reward: float | None = Field(default=None, ge=-100, le=1)
    """The whole reward of an episode that breaks its schema."""
    repetition_penalty: float = Field(default=0.0, ge=0, le=100)
    """Taken from an episode that makes the same call twice."""
    overlong_share: Share = 0.0
    """The reward falls by up to 1 over this last share of the agent's outputTokens."""


class ObjectiveSpec(Spec):
    clip_low: Share = 0.2
    """A token's ratio is clipped at 1 minus this."""
    clip_high: PositiveFloat = 0.2
    """A token's ratio is clipped at 1 plus this."""
    dual_clip: float | None = Field(default=None, gt=1)
    """Bounds the ratio of a token whose advantage is negative."""
    mean: Literal["sequence", "token"] = "sequence"
    """What weighs the same in the loss."""
    kl_weight: NonNegativeFloat = 0.0
    """Of the divergence from the weights that RL started with. Above 0, each step has one more pass, through those."""
    max_importance_weight: float = Field(default=2.0, ge=1)
    """Caps the correction for a gap between the sampler's log-probs and the trainer's."""


class GuardsSpec(Spec):
    patience: int = Field(default=5, ge=1, le=10_000)
    """Steps in a row that must break a limit."""
    min_reward_share: Share = 0.25
    """The run stops if the reward falls below this share of its best, if that was over 0.1."""
    min_format_share: Share = 0.25
    """The same for the format rate."""
    min_entropy_share: Share = 0.05
    """The run stops if the entropy falls below this share of its highest."""
    max_sampler_gap: PositiveFloat = 0.1
    """The mean distance between the sampler's log-probs and the trainer's. One step of fresh samples is enough."""
    max_unscored_share: Share = 0.2
    """Of a step's rollouts. More is an outage, so nothing is registered."""


# An algorithm is nothing more than these defaults, and for APO its groups of forced modes.
_ALGORITHMS: dict[str, dict[str, Spec]] = {
    "grpo": {},
    "dapo": {
        "groups": GroupsSpec(refills=3),
        "reward": RewardSpec(overlong_share=1 / 8),
        "objective": ObjectiveSpec(clip_high=0.28, dual_clip=10, mean="token"),
    },
    "apo": {"reward": RewardSpec(require_format=True)},
}


_IS_NOT_APO = f"{setting('algorithm', 'apo')} != 'apo'"
_APO_DEFAULTS = ApoSpec().model_dump(by_alias=True)


class RlSpec(OptimiserSpec):
    algorithm: Literal["apo", "grpo", "dapo"] = "apo"
    """It only chooses the defaults of `groups`, `reward` and `objective`. APO needs the `a2fm` dialect."""
    apo: ApoSpec = Field(default_factory=ApoSpec)
    groups: GroupsSpec = Field(default_factory=GroupsSpec, validate_default=True)
    reward: RewardSpec = Field(default_factory=RewardSpec, validate_default=True)
    objective: ObjectiveSpec = Field(default_factory=ObjectiveSpec, validate_default=True)
    guards: GuardsSpec = Field(default_factory=GuardsSpec)
    learning_rate: float = Field(default=1e-6, gt=0, le=1)
    """AdamW's peak rate."""
    save_every: Count = 20
    """Steps between the saves of the state that a broken run goes on from."""
    steps: Count = 100
    """Each samples, scores, trains and publishes the weights."""
    queries_per_step: int = Field(default=16, ge=1, le=65_536)
    """Each gets a group of rollouts."""
    mini_batches: int = Field(default=1, ge=1, le=65_536)
    """Optimiser updates in one step, each on whole groups. Not for APO."""
    max_staleness: int = Field(default=0, ge=0, le=16)
    """By how many steps sampling may run ahead of training. Not for APO."""
    mix: Annotated[dict[Label, NonNegativeFloat], AfterValidator(_some_weight)] = Field(default_factory=dict)
    """Weights by tag for drawing queries. Default: every training task alike."""
    temperature: float = Field(default=1.0, ge=0.01, le=2)
    """Rollouts use no top-p and no penalties, and their context is never shortened."""
    validate_every: Count = 20
    """Steps between validations. The checkpoints and rollouts of these steps are stored."""
    validation_tasks: Count = 500
    """Of the validation split."""
    validation_tolerance: Share = 0.01
    """The checkpoint kept is the cheapest whose validation accuracy is within this of the best."""
    concurrency: Concurrency = 256
    """Episodes at once."""
    rollout_workers: int = Field(default=0, ge=0, le=1024)
    """Ray actors that play the episodes. With none, the trainer's process does."""

    rules = (
        CelRule(f"{_IS_NOT_APO} || {setting('maxStaleness', 0)} == 0", "APO is strictly on-policy", ".maxStaleness"),
        CelRule(f"{_IS_NOT_APO} || {setting('miniBatches', 1)} == 1", "APO is strictly on-policy", ".miniBatches"),
        CelRule(f"{_IS_NOT_APO} || {setting('groups.size', 8)} == 8", "APO's groups are sized in apo", ".groups.size"),
        CelRule(
            f"!({_IS_NOT_APO}) || "
            + " && ".join(f"{setting(f'apo.{name}', usual)} == {usual}" for name, usual in _APO_DEFAULTS.items()),
            "is set, and the algorithm is another",
            ".apo",
        ),
        CelRule(
            f"{setting('miniBatches', 1)} <= {setting('queriesPerStep', 16)}", "is over queriesPerStep", ".miniBatches"
        ),
    )

    @property
    def needs_reference(self) -> bool:
        return self.objective.kl_weight > 0

    @field_validator("groups", "reward", "objective")
    @classmethod
    def _over_the_algorithms_defaults(cls, given: Spec, context: ValidationInfo) -> Spec:
        defaults = _ALGORITHMS[context.data.get("algorithm", "apo")].get(context.field_name or "", given)
        return defaults.model_copy(update={name: getattr(given, name) for name in given.model_fields_set})

    @model_validator(mode="after")
    def _fits_its_algorithm(self) -> Self:
        if self.algorithm == "apo":
            if self.max_staleness or self.mini_batches > 1:
                raise ValueError("APO is strictly on-policy, so it takes neither maxStaleness nor miniBatches")
            if self.groups.size != GroupsSpec().size:
                raise ValueError("APO's groups are sized by apo.forcedRollouts and apo.adaptiveRollouts")
        elif self.apo != ApoSpec():
            raise ValueError(f"apo is set, and the algorithm is {self.algorithm}")
        if self.mini_batches > self.queries_per_step:
            raise ValueError("miniBatches is over queriesPerStep, and a group is never split")
        return self
