"""A recipe's `rl` section."""

import json
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    ValidationInfo,
    field_validator,
    model_validator,
)

from afm.core.records import CHAT, CelRule, Label, Share, Spec, cel_field, is_empty
from afm.recipe.field_aliases import SpecWithAliases
from afm.recipe.stages import Concurrency, Count
from afm.recipe.training import OptimiserSpec

_ONE_TEACHER = "Set exactly one of pretrained, registered"
_NO_CHAT_TEACHER = "A chat model gives no log-probs of the student's tokens. Use it in spec.distill"


def _has_a_positive_weight(weights: dict[str, float]) -> dict[str, float]:
    if weights and not any(weights.values()):
        raise ValueError("At least one weight must be above 0")
    return weights


class ApoSpec(Spec):
    forced_rollouts: int = Field(default=3, ge=0, le=64)
    """The number of rollouts of each query that are forced into each of the model's modes (ρ in the paper)."""
    adaptive_rollouts: int = Field(default=3, ge=1, le=64)
    """The number of rollouts of each query in which the model chooses its own mode (γ in the paper)."""
    penalty_exponent: PositiveFloat = 2.0
    """The exponent of the penalty for choosing a costly mode on an easy query (α in the paper)."""
    easy_from: Share = 0.5
    """A query counts as easy when at least this share of its forced instant rollouts are correct (τ in the paper)."""
    adaptive_reward: bool = Field(default=True, exclude_if=bool)
    """Whether choosing a costly mode on an easy query is penalised. If false, groups are sampled as before and only
    accuracy and format are rewarded, which shows what the penalty adds."""
    failing_mode_share: float = Field(default=1.0, ge=0.05, le=1, exclude_if=lambda share: share == 1)
    """The share of queries on which a forced mode is still sampled once it is known to fail on the task or its slice.
    Those count for more, so rewards stay the same in expectation. 1 always samples every mode, as the paper does."""

    rules = (
        CelRule(
            f"3 * {cel_field('forcedRollouts', 3)} + {cel_field('adaptiveRollouts', 3)} >= 2",
            "A group needs at least two rollouts",
        ),
    )

    @model_validator(mode="after")
    def _is_a_group(self) -> Self:
        if 3 * self.forced_rollouts + self.adaptive_rollouts < 2:
            raise ValueError("A group needs at least two rollouts")
        return self


class GroupsSpec(SpecWithAliases):
    size: int = Field(default=8, ge=1, le=256)
    """The number of rollouts sampled for each query. GRPO and DAPO need at least 2, and OPD's default is 4. APO takes
    its group size from the `apo` section."""
    refills: int = Field(default=0, ge=0, le=100, validation_alias=AliasChoices("maxResamples", "refills"))
    """Above 0, this turns on dynamic sampling: groups whose rewards are all equal are dropped and new queries replace
    them, up to this many times `queriesPerStep` in one step."""


class SelectionSpec(Spec):
    tasks: Count | None = None
    """The number of training tasks to choose. The first pass ends when it has found them. Default: every task whose
    pass rate is in range."""
    tries: int = Field(default=8, ge=2, le=64)
    """The number of rollouts that are sampled for each task, at RL's temperature, to measure its pass rate."""
    min_pass_rate: Share = 0.1
    """A task is chosen only if the starting model's pass rate on it, from 0 to 1, is at least this."""
    max_pass_rate: Share = 0.9
    """A task is chosen only if the starting model's pass rate on it, from 0 to 1, is at most this."""

    rules = (
        CelRule(
            f"{cel_field('minPassRate', min_pass_rate)} <= {cel_field('maxPassRate', max_pass_rate)}",
            "is over maxPassRate",
            ".minPassRate",
        ),
    )

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.min_pass_rate > self.max_pass_rate:
            raise ValueError("minPassRate is over maxPassRate")
        return self


class CurriculumSpec(Spec):
    repeat_share: float = Field(default=0.3, ge=0, le=0.9)
    """The largest share of a tag's queries that repeat a task whose recent groups taught. The others go through the
    tag's tasks in a shuffled order. 0 repeats no task before its turn."""
    retry_share: float = Field(default=0.2, ge=0.01, le=1)
    """The lowest chance that a task is drawn when its turn comes, however little it or its slice has taught. 1 passes
    over no task."""
    probe_rollouts: int | None = Field(default=None, ge=2, le=255)
    """The number of a group's rollouts that are sampled first, if its task is unlikely to teach. If their rewards are
    all equal, the rest are not sampled. Only for GRPO and DAPO. Default: every group is sampled whole."""


class TeacherSpec(Spec):
    pretrained: Annotated[Label, Field(min_length=1)] | None = None
    """A teacher on the Hugging Face hub, or in a folder whose path begins with `.`, `/` or `~`. It runs in
    `model.precision`."""
    registered: Annotated[Label, Field(min_length=1)] | None = None
    """A teacher in the registry, given as NAME:VERSION or NAME@ALIAS and resolved when the stage first runs."""
    weight: float = Field(default=1.0, gt=0, le=1000)
    """The weight in the loss of the KL divergence from the teacher. In GRPO and DAPO it sets the teacher's pull against
    the reward's, whose advantages have a standard deviation of 1."""

    rules = (
        CelRule("has(self.pretrained) != has(self.registered)", _ONE_TEACHER),
        CelRule(f"!{cel_field('registered', '')}.startsWith('{CHAT}')", _NO_CHAT_TEACHER, ".registered"),
    )

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if bool(self.pretrained) == bool(self.registered):
            raise ValueError(f"{_ONE_TEACHER}. Setting a field to null removes it, also with --set")
        if (self.registered or "").startswith(CHAT):
            raise ValueError(_NO_CHAT_TEACHER)
        return self

    @property
    def folder(self) -> Path | None:
        return Path(self.pretrained) if self.pretrained and self.pretrained.startswith((".", "/", "~")) else None


class RewardSpec(Spec):
    require_format: bool = False
    """If true, an episode that breaks the dialect's format earns nothing for its answer, even a correct one."""
    format_weight: Share = 0.0
    """The share of the reward that is given for following the dialect's format. The rest is for the answer."""
    bad_format_reward: float | None = Field(default=None, ge=-100, le=1)
    """If set, an episode that breaks the dialect's format gets exactly this reward, whatever it answered."""
    repetition_penalty: float = Field(default=0.0, ge=0, le=100)
    """The amount subtracted from the reward of an episode that makes the same tool call twice. Calls of an
    environment's tools do not count."""
    overlong_share: Share = 0.0
    """The share of `agent.limits.outputTokens` in which long episodes are penalised. With 0.25 and a limit of 1,000,
    the penalty grows from 0 at 750 tokens to 1 at 1,000. 0 turns the penalty off."""


class ObjectiveSpec(Spec):
    clip_low: Share = 0.2
    """The lower PPO clip range: the ratio of a token's new probability to its old one is clipped at 1 minus this."""
    clip_high: PositiveFloat = 0.2
    """The upper PPO clip range: the ratio of a token's new probability to its old one is clipped at 1 plus this."""
    dual_clip: float | None = Field(default=None, gt=1)
    """The upper bound on the probability ratio of a token whose advantage is negative (dual-clip PPO). If unset, there
    is none."""
    mean: Literal["sequence", "token"] = "sequence"
    """How the loss is averaged. With `sequence` every rollout has the same weight, and with `token` every token does,
    so that long rollouts count for more."""
    kl_weight: NonNegativeFloat = 0.0
    """The weight in the loss of the KL divergence from the model that RL started with. Above 0, each step takes one
    more forward pass, through that model."""
    max_importance_weight: float = Field(default=2.0, ge=1)
    """The cap on the importance weight that corrects for a difference between the sampler's log-probabilities and the
    trainer's."""


class GuardsSpec(SpecWithAliases):
    patience: int = Field(default=5, ge=1, le=10_000, validation_alias=AliasChoices("consecutiveSteps", "patience"))
    """The number of consecutive steps that must break a guard's limit before the run is stopped."""
    min_reward_share: Share = 0.25
    """The run stops if the mean reward stays below this share of its best value, provided that the best was over 0.1. 0
    turns this guard off."""
    min_format_share: Share = 0.25
    """The run stops if the rate of well-formed rollouts stays below this share of its best value, provided that the
    best was over 0.1. 0 turns this guard off."""
    min_entropy_share: Share = 0.05
    """The run stops if the policy's entropy stays below this share of its highest value. 0 turns this guard off."""
    max_sampler_gap: PositiveFloat = 0.1
    """The run stops if the sampler's log-probabilities differ from the trainer's by more than this on average. One step
    is enough, unless its rollouts are stale."""
    max_unscored_share: Share = 0.2
    """The run stops with an outage, and registers nothing, if the share of each step's rollouts that are unscored stays
    above this."""


# An algorithm is nothing more than these defaults, and for APO its groups of forced modes.
_ALGORITHMS: dict[str, dict[str, Spec]] = {
    "grpo": {},
    "dapo": {
        "groups": GroupsSpec(refills=3),
        "reward": RewardSpec(overlong_share=1 / 8),
        "objective": ObjectiveSpec(clip_high=0.28, dual_clip=10, mean="token"),
    },
    "apo": {"reward": RewardSpec(require_format=True)},
    "opd": {"groups": GroupsSpec(size=4), "objective": ObjectiveSpec(mean="token")},
}


_IS_NOT_APO = f"{cel_field('algorithm', 'apo')} != 'apo'"
_APO_DEFAULTS = {field.alias: field.default for field in ApoSpec.model_fields.values()}
_PROBE_ROLLOUTS = cel_field("curriculum.probeRollouts", 0)
_NEEDS_EVERY_ROLLOUT = "cannot be below 1 with objective.klWeight or a mean over tokens, which need every rollout"
_NEEDS_FORCED_ROLLOUTS = "cannot be below 1 with apo.forcedRollouts of 0, since no mode is then forced"
_IS_NOT_OPD = f"{cel_field('algorithm', 'apo')} != 'opd'"
_NO_REWARD = " && ".join(
    f"!has(self.?reward.{field.alias})"
    if field.default is None
    else f"{cel_field(f'reward.{field.alias}', field.default)} == {json.dumps(field.default)}"
    for field in RewardSpec.model_fields.values()
)
_OPD_NEEDS_A_TEACHER = "OPD learns from a teacher, so set teacher"
_OPD_HAS_NO_REWARD = (
    "OPD has no reward, so it takes no reward, selection, groups.maxResamples or validationTolerance. "
    "To add a reward, use grpo or dapo with the teacher"
)
_NO_TEACHER_IN_APO = "APO, the default, takes no teacher. Use opd for the teacher alone, or grpo or dapo with a reward"
_TEACHER_NEEDS_TEMPERATURE_1 = (
    "With a teacher, temperature must be 1: the student is matched to the teacher at the temperature of its rollouts, "
    "so it would learn to undo any other"
)
_NO_CURRICULUM_WITH_A_TEACHER = "With a teacher every group teaches, so there is nothing for curriculum to choose by"
_GROUP_OF_ONE = "A group needs at least two rollouts, whose rewards are compared"


class RlSpec(OptimiserSpec):
    algorithm: Literal["apo", "grpo", "dapo", "opd"] = "apo"
    """The RL algorithm. It sets the defaults of `groups`, `reward` and `objective`. `apo` also forces modes in some
    rollouts, and needs the `a2fm` or `native` dialect. `opd` is on-policy distillation from `teacher`, with no
    reward."""
    teacher: TeacherSpec | None = Field(default=None, exclude_if=is_empty)
    """A model with the student's tokenizer, which judges each token that the student samples. With `opd` that is the
    whole signal, and with `grpo` or `dapo` it is added to the reward's."""
    apo: ApoSpec = Field(default_factory=ApoSpec)
    """The settings of APO (Adaptive Policy Optimization), which teaches the model to choose the cheapest mode that
    works."""
    groups: GroupsSpec = Field(default_factory=GroupsSpec, validate_default=True)
    """How the group of rollouts for each query is sampled."""
    reward: RewardSpec = Field(default_factory=RewardSpec, validate_default=True)
    """How the verifier's score is combined with format and length terms into the reward."""
    objective: ObjectiveSpec = Field(default_factory=ObjectiveSpec, validate_default=True)
    """The clipping, averaging and KL term of the policy loss."""
    guards: GuardsSpec = Field(default_factory=GuardsSpec)
    """Checks that stop the run when training collapses or a service fails."""
    learning_rate: float = Field(default=1e-6, gt=0, le=1)
    """The peak learning rate of the AdamW optimiser, which is reached after warm-up."""
    save_every: Count = 20
    """The number of steps between saves of the training state. An interrupted run resumes from the last save."""
    steps: Count = 100
    """The number of RL steps. Each samples rollouts, scores them, trains on them and sends the new weights to the
    sampler."""
    queries_per_step: int = Field(default=16, ge=1, le=65_536)
    """The number of queries (training tasks) in one step. A group of rollouts is sampled for each."""
    mini_batches: int = Field(default=1, ge=1, le=65_536)
    """The number of optimiser updates in one step, each on whole groups. It must be 1 for APO."""
    max_staleness: int = Field(default=0, ge=0, le=16)
    """The number of steps by which sampling may run ahead of training. 0 is on-policy, which APO requires."""
    mix: Annotated[dict[Label, NonNegativeFloat], AfterValidator(_has_a_positive_weight)] = Field(default_factory=dict)
    """The relative weights with which queries are drawn, by task tag, such as `{fact: 3, math: 1}`. Default: the
    weights of the task files and environments, or else every training task is equally likely."""
    selection: SelectionSpec | None = None
    """Has the starting model attempt the training tasks first, and trains only on those that it sometimes solves and
    sometimes fails. If unset, every training task is used."""
    curriculum: CurriculumSpec | None = Field(default=None, exclude_if=is_empty)
    """Tracks which tasks' groups still teach, and draws those more often. The shares of `mix` hold. `{}` turns it on
    with its defaults. If unset, all of a tag's tasks come up before any comes again."""
    temperature: float = Field(default=1.0, ge=0.01, le=2)
    """The sampling temperature of rollouts. They use no top-p and no penalties, and their context is never
    shortened."""
    validate_every: Count = 20
    """The number of steps between validations. The rollouts of these steps are stored, and their checkpoints are
    kept for as long as they could be chosen."""
    validation_tasks: Count = 500
    """The most tasks of the validation split that each validation uses."""
    validation_tolerance: Share = 0.01
    """The stage keeps the checkpoint with the cheapest answers among those whose validation accuracy is within this of
    the best. 0.01 is one percentage point."""
    concurrency: Concurrency = 256
    """The number of rollouts that run at the same time."""
    rollout_workers: int = Field(default=0, ge=0, le=1024)
    """The number of Ray actors that run the rollouts. With 0, the trainer's own process runs them."""

    rules = (
        CelRule(f"{_IS_NOT_APO} || {cel_field('maxStaleness', 0)} == 0", "APO is strictly on-policy", ".maxStaleness"),
        CelRule(f"{_IS_NOT_APO} || {cel_field('miniBatches', 1)} == 1", "APO is strictly on-policy", ".miniBatches"),
        CelRule(
            f"{_IS_NOT_APO} || {cel_field('groups.size', 8)} == 8", "APO's groups are sized in apo", ".groups.size"
        ),
        CelRule(
            f"!({_IS_NOT_APO}) || "
            + " && ".join(
                f"{cel_field(f'apo.{name}', usual)} == {json.dumps(usual)}" for name, usual in _APO_DEFAULTS.items()
            ),
            "is set, and the algorithm is another",
            ".apo",
        ),
        CelRule(
            f"{cel_field('miniBatches', 1)} <= {cel_field('queriesPerStep', 16)}",
            "is over queriesPerStep",
            ".miniBatches",
        ),
        CelRule(
            f"{_IS_NOT_APO} || {_PROBE_ROLLOUTS} == 0", "APO's groups are sampled whole", ".curriculum.probeRollouts"
        ),
        CelRule(
            f"{_PROBE_ROLLOUTS} < {cel_field('groups.size', 8)}",
            "must be below groups.size",
            ".curriculum.probeRollouts",
        ),
        CelRule(
            f"{cel_field('apo.failingModeShare', 1.0)} == 1.0 || ({cel_field('objective.klWeight', 0.0)} == 0.0 && "
            f"{cel_field('objective.mean', 'sequence')} == 'sequence')",
            _NEEDS_EVERY_ROLLOUT,
            ".apo.failingModeShare",
        ),
        CelRule(
            f"{cel_field('apo.failingModeShare', 1.0)} == 1.0 || {cel_field('apo.forcedRollouts', 3)} > 0",
            _NEEDS_FORCED_ROLLOUTS,
            ".apo.failingModeShare",
        ),
        CelRule(f"!({_IS_NOT_OPD}) || {cel_field('groups.size', 8)} >= 2", _GROUP_OF_ONE, ".groups.size"),
        CelRule(f"{_IS_NOT_OPD} || has(self.teacher)", _OPD_NEEDS_A_TEACHER, ".algorithm"),
        CelRule(
            f"{_IS_NOT_OPD} || !has(self.selection) && {cel_field('groups.refills', 0)} == 0 && "
            f"{cel_field('groups.maxResamples', 0)} == 0 && {cel_field('validationTolerance', 0.01)} == 0.01 && "
            f"{_NO_REWARD}",
            _OPD_HAS_NO_REWARD,
            ".algorithm",
        ),
        CelRule(f"{_IS_NOT_APO} || !has(self.teacher)", _NO_TEACHER_IN_APO, ".teacher"),
        CelRule(
            f"!has(self.teacher) || {cel_field('temperature', 1.0)} == 1.0",
            _TEACHER_NEEDS_TEMPERATURE_1,
            ".temperature",
        ),
        CelRule("!has(self.teacher) || !has(self.curriculum)", _NO_CURRICULUM_WITH_A_TEACHER, ".curriculum"),
    )

    @property
    def has_reward(self) -> bool:
        return self.algorithm != "opd"

    @property
    def needs_reference(self) -> bool:
        return self.objective.kl_weight > 0

    @field_validator("groups", "reward", "objective")
    @classmethod
    def _fill_in_algorithm_defaults(cls, given: Spec, context: ValidationInfo) -> Spec:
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

    @model_validator(mode="after")
    def _fits_its_teacher(self) -> Self:
        is_tolerant = self.validation_tolerance != RlSpec.model_fields["validation_tolerance"].default
        uses_rewards = self.reward != RewardSpec() or self.selection or self.groups.refills or is_tolerant
        for is_wrong, problem in (
            (self.has_reward and self.groups.size < 2, f"groups.size: {_GROUP_OF_ONE}"),
            (not self.has_reward and not self.teacher, _OPD_NEEDS_A_TEACHER),
            (not self.has_reward and uses_rewards, _OPD_HAS_NO_REWARD),
            (self.teacher and self.algorithm == "apo", _NO_TEACHER_IN_APO),
            (self.teacher and self.temperature != 1, _TEACHER_NEEDS_TEMPERATURE_1),
            (self.teacher and self.curriculum, _NO_CURRICULUM_WITH_A_TEACHER),
        ):
            if is_wrong:
                raise ValueError(problem)
        return self

    @model_validator(mode="after")
    def _can_leave_rollouts_out(self) -> Self:
        if self.curriculum and (probe_rollouts := self.curriculum.probe_rollouts):
            if self.algorithm == "apo":
                raise ValueError("APO's groups are sampled whole, so it takes no curriculum.probeRollouts")
            if probe_rollouts >= self.groups.size:
                raise ValueError("curriculum.probeRollouts must be below groups.size")
        if self.apo.failing_mode_share < 1 and (self.objective.kl_weight or self.objective.mean == "token"):
            raise ValueError(f"apo.failingModeShare {_NEEDS_EVERY_ROLLOUT}")
        if self.apo.failing_mode_share < 1 and not self.apo.forced_rollouts:
            raise ValueError(f"apo.failingModeShare {_NEEDS_FORCED_ROLLOUTS}")
        return self
