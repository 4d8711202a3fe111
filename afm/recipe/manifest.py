"""A whole recipe, and the rules that span its stages."""

import json
from typing import Any, Literal, Self

from pydantic import Field, model_validator
from pydantic.alias_generators import to_camel
from pydantic_core import to_jsonable_python

from afm.core.records import DEFAULT_PROJECT, WEB, CelRule, Label, Name, Spec, cel_field, is_empty
from afm.core.upstream import Upstream
from afm.ports.model import BackendName
from afm.recipe.agent import AgentSpec
from afm.recipe.cluster import ClusterSpec
from afm.recipe.distill import DistillSpec, TeamSpec
from afm.recipe.environments import EnvironmentSpec
from afm.recipe.field_aliases import plain_field_names
from afm.recipe.program import ProgramSpec
from afm.recipe.rl import RlSpec
from afm.recipe.stages import CheckpointName, EvaluateSpec, ModelSpec, PromoteSpec, TasksSpec
from afm.recipe.training import SftSpec

# The section that turns each stage on. The base model comes after distillation, so that trying another student does
# not pay the teacher again.
STAGE_SECTIONS = {
    stage: "model" if stage == "base" else stage
    for stage in ("tasks", "distill", "base", "sft", "rl", "evaluate", "promote")
}

PLAIN_NAMES = plain_field_names()

_NEEDS = {"sft": ("model", "distill"), "rl": ("model",), "evaluate": ("model",), "promote": ("evaluate",)}
_DIALECTS_WITH_MODES = ("a2fm", "native")
_NO_TASKS = (
    "Set file, generator or production, or files, or spec.environments. "
    "Only a recipe that just imports logs and fine-tunes needs no tasks"
)
_NO_FORCED_MODES = (
    "APO, the default, forces the model's mode, which inside a program is the program's to decide. Use grpo or dapo"
)
_NO_MODES_TO_FORCE = "Modes can be forced only in the a2fm and native dialects, and not inside a program"
_GATE_USES_TEST = "The gate would use the test tasks all the same. To leave them unseen, set promote to null"
_OF_THE_BUILT_IN_TEAM = ("roles", "modes", "max_rounds", "reflect_every", "retries", "review")
_NEVER_SEARCHED = "is never searched, because spec.agent.tools.corpus is web"


class PipelineSpec(Spec):
    project: Name = DEFAULT_PROJECT
    """The project that owns the run's tasks, data sets and models."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """The seed of every random draw in the run. It does not change how a task file is split."""
    tasks: TasksSpec = Field(default_factory=TasksSpec)
    """The questions or conversations that the run trains and tests on. A recipe that only imports logs and fine-tunes
    on them may leave this out."""
    environments: tuple[EnvironmentSpec, ...] = Field(default=(), max_length=100, exclude_if=is_empty)
    """A list of the environments that the run trains and tests in. Each keeps state for an episode, has tools of
    its own, and can score the episode."""
    agent: AgentSpec = Field(default_factory=AgentSpec)
    """The agent settings (prompt, sampling, limits and tools) that the run's checkpoints carry."""
    upstream: Upstream = Field(default_factory=Upstream)
    """The run's budget for external calls, and whether their replies are recorded or replayed."""
    model: ModelSpec | None = None
    """The model that training starts from, and its name in the registry."""
    model_backend: BackendName | None = None
    """The inference engine on which RL and evaluation must sample: `vllm`, or the built-in `embedded`. A run that
    cannot have it is refused before it starts. Default: `AFM_MODEL_BACKEND`."""
    distill: DistillSpec | None = None
    """The distillation stage, in which a teacher solves the training tasks to make a data set."""
    sft: SftSpec | None = None
    """The supervised fine-tuning stage, which trains the model on the distilled data set."""
    rl: RlSpec | None = None
    """The reinforcement learning stage, which trains the model on the rewards of its own rollouts."""
    evaluate: EvaluateSpec | None = None
    """The evaluation stage, which measures each checkpoint on the test tasks."""
    promote: PromoteSpec | None = None
    """The gate, which decides whether the last checkpoint is good enough to be served."""

    rules = (
        CelRule(
            "has(self.tasks) && (has(self.tasks.file) || has(self.tasks.generator) || has(self.tasks.production)) || "
            "has(self.?tasks.files) && self.tasks.files.size() > 0 || "
            "has(self.environments) && self.environments.size() > 0 || "
            "has(self.distill) && !has(self.distill.team) && !has(self.distill.teacher) && "
            "!has(self.rl) && !has(self.evaluate)",
            _NO_TASKS,
            ".tasks",
        ),
        *(
            CelRule(f"!has(self.{stage}) || has(self.{needed})", f"needs spec.{needed}", f".{stage}")
            for stage, needs in _NEEDS.items()
            for needed in needs
        ),
        CelRule(
            f"!has(self.rl) || {cel_field('rl.algorithm', 'apo')} != 'apo' || "
            f"{cel_field('agent.dialect', 'a2fm')} in {list(_DIALECTS_WITH_MODES)}",
            "APO trains the choice of a mode, and only the a2fm and native dialects have one. Use grpo or dapo",
            ".rl.algorithm",
        ),
        CelRule(
            f"!has(self.rl) || {cel_field('rl.algorithm', 'apo')} != 'apo' || !has(self.?agent.program)",
            _NO_FORCED_MODES,
            ".rl.algorithm",
        ),
        CelRule(
            f"!has(self.?tasks.corpus) || {cel_field('agent.tools.corpus', '')} != '{WEB}'",
            _NEVER_SEARCHED,
            ".tasks.corpus",
        ),
        CelRule(
            "!has(self.promote) || !has(self.promote.baseline) || "
            "(self.promote.baseline == 'sft' ? has(self.sft) && has(self.rl) : has(self.sft) || has(self.rl))",
            "is no stage before the candidate",
            ".promote.baseline",
        ),
        CelRule(
            f"!{cel_field('evaluate.forcedModes', False)} || !has(self.?agent.program) && "
            f"{cel_field('agent.dialect', 'a2fm')} in {list(_DIALECTS_WITH_MODES)}",
            _NO_MODES_TO_FORCE,
            ".evaluate.forcedModes",
        ),
        CelRule(
            f"!has(self.promote) || {cel_field('evaluate.split', 'test')} == 'test'", _GATE_USES_TEST, ".evaluate.split"
        ),
        *(
            CelRule(
                f"has(self.{stage}) || !has(self.?evaluate.checkpoints) || !('{stage}' in self.evaluate.checkpoints)",
                f"names {stage}, and the recipe has no such stage",
                ".evaluate.checkpoints",
            )
            for stage in ("sft", "rl")
        ),
    )

    def model_name(self, run: str) -> str:
        return (self.model and self.model.name) or run

    @property
    def checkpoints(self) -> list[CheckpointName]:
        """Those that the recipe makes, in order. The last is the candidate."""
        stages: dict[CheckpointName, Spec | None] = {"base": self.model, "sft": self.sft, "rl": self.rl}
        return [name for name, stage in stages.items() if stage]

    @property
    def evaluated_checkpoints(self) -> list[CheckpointName]:
        wanted = self.evaluate and self.evaluate.checkpoints
        return [name for name in self.checkpoints if not wanted or name in wanted]

    @property
    def teacher_program(self) -> ProgramSpec | None:
        team = self.distill and self.distill.team
        return (team.program or self.agent.program) if team else None

    @property
    def folds_teacher_program(self) -> bool:
        fold = self.distill.team.fold if self.distill and self.distill.team else None
        return self.agent.program is None if fold is None else fold

    @property
    def has_program(self) -> bool:
        return bool(self.agent.program or self.teacher_program)

    @property
    def needs_answers(self) -> bool:
        """False if only a teacher's log-probs judge the episodes of its tasks."""
        is_taught = self.distill and not self.distill.only_imports
        return not self.rl or self.rl.has_reward or bool(is_taught or self.evaluate)

    @property
    def task_weights(self) -> dict[str, float]:
        """By the tag of each entry of `tasks.files` and of `environments`."""
        given = {entry.chosen_tag: entry.weight for entry in self.tasks.files}
        given |= {entry.tag: entry.weight for entry in self.environments}
        return {tag: 1.0 if weight is None else weight for tag, weight in given.items()}

    @property
    def stages(self) -> list[str]:
        """The names of those that the recipe has, in order."""
        return [name for name, section in STAGE_SECTIONS.items() if getattr(self, section)]

    @model_validator(mode="after")
    def _stages_fit_together(self) -> Self:
        only_imports = self.distill and self.distill.only_imports and not (self.rl or self.evaluate)
        if not (self.tasks.has_source or self.environments or only_imports):
            raise ValueError(f"spec.tasks: {_NO_TASKS}")
        for stage, needs in _NEEDS.items():
            for needed in needs:
                if getattr(self, stage) and not getattr(self, needed):
                    raise ValueError(f"spec.{stage} needs spec.{needed}")
        if self.rl and self.rl.algorithm == "apo" and self.agent.dialect not in _DIALECTS_WITH_MODES:
            raise ValueError(
                f"spec.rl.algorithm: APO trains the choice of a mode, and the {self.agent.dialect} dialect has none. "
                "Use grpo or dapo"
            )
        if self.tasks.corpus and self.agent.tools.corpus == WEB:
            raise ValueError(f"spec.tasks.corpus {_NEVER_SEARCHED}")
        if self.promote and self.promote.baseline and self.promote.baseline not in self.checkpoints[:-1]:
            raise ValueError(
                f"spec.promote.baseline is {self.promote.baseline}, which is no stage before the candidate"
            )
        return self

    @model_validator(mode="after")
    def _evaluation_fits(self) -> Self:
        if not self.evaluate:
            return self
        if self.evaluate.forced_modes and (self.agent.program or self.agent.dialect not in _DIALECTS_WITH_MODES):
            raise ValueError(f"spec.evaluate.forcedModes: {_NO_MODES_TO_FORCE}")
        if self.promote and self.evaluate.split != "test":
            raise ValueError(f"spec.evaluate.split: {_GATE_USES_TEST}")
        for name in self.evaluate.checkpoints:
            if name not in self.checkpoints:
                raise ValueError(f"spec.evaluate.checkpoints names {name}, and the recipe has no such stage")
        return self

    @model_validator(mode="after")
    def _programs_fit(self) -> Self:
        if self.agent.program and self.rl and self.rl.algorithm == "apo":
            raise ValueError(f"spec.rl.algorithm: {_NO_FORCED_MODES}")
        if not (self.distill and (team := self.distill.team)):
            return self
        if team.fold and not team.program:
            raise ValueError(
                "spec.distill.team.fold: A folded student works without the system that taught it, so name that "
                "system in spec.distill.team.program, and not in spec.agent.program"
            )
        if not self.teacher_program:
            if team.fold is not None:
                raise ValueError("spec.distill.team.fold: Only a program's work is folded, and the recipe names none")
            return self
        usual = TeamSpec(model=team.model)
        unused = [
            f"team.{to_camel(name)}" for name in _OF_THE_BUILT_IN_TEAM if getattr(team, name) != getattr(usual, name)
        ]
        if unused := unused + ["routing.modes"] * bool(self.distill.routing.modes):
            raise ValueError(f"spec.distill.{unused[0]}: Is for the built-in team, whose place a program takes")
        return self


class AgentPipelineSpec(PipelineSpec):
    """A recipe: the stages from tasks to a served model."""

    cluster: ClusterSpec = Field(default_factory=ClusterSpec)
    """Where and when the stages run on Kubernetes. `afm run` ignores this section."""


class Metadata(Spec):
    name: Name
    """The name of the run. Running a recipe again under the same name resumes it."""
    namespace: Label | None = None
    """The Kubernetes namespace of the resource. `afm run` ignores it."""
    labels: dict[Label, Label] = Field(default_factory=dict)
    """The Kubernetes labels of the resource. `afm run` ignores them."""
    annotations: dict[Label, str] = Field(default_factory=dict)
    """The Kubernetes annotations of the resource. `afm run` ignores them."""


class Recipe(Spec):
    api_version: Literal["afm.dev/v1alpha1"]
    """The version of the recipe format, which is also its Kubernetes API version."""
    kind: Literal["AgentPipeline"]
    """The kind of Kubernetes resource that a recipe is."""
    metadata: Metadata
    """The name of the run, and optional Kubernetes metadata."""
    spec: AgentPipelineSpec
    """The tasks, the model and the stages of the run."""

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def model_name(self) -> str:
        return self.spec.model_name(self.name)

    def resolved_json(self) -> str:
        """With every default. What concerns only Kubernetes is left out, since its variables may hold secrets."""
        left_out = {"metadata": {"namespace", "labels", "annotations"}, "spec": {"cluster"}}
        dumped = self.model_dump(mode="json", by_alias=True, exclude=left_out)
        return json.dumps(_with_empty_fields(self, dumped), ensure_ascii=False, separators=(",", ":"))


def _with_empty_fields(section: Spec, dumped: dict[str, Any]) -> dict[str, Any]:
    """A newer field is left out of dumps while it is empty, which keeps digests as they were."""
    for name, field in type(section).model_fields.items():
        key, value = field.serialization_alias or name, getattr(section, name)
        if field.exclude_if and key not in dumped:
            dumped[key] = to_jsonable_python(value)
        elif isinstance(value, Spec) and key in dumped:
            _with_empty_fields(value, dumped[key])
    return dumped
