"""The settings of each stage. docs/recipes.md describes them."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from afm.cost import Prices
from afm.ports.search import Stemmer
from afm.readers.layouts import preset_named
from afm.readers.questions import Reading
from afm.records import CHAT, PRODUCTION, Label, Name, Share, Spec

Count = Annotated[int, Field(ge=1, le=100_000_000)]
Concurrency = Annotated[int, Field(ge=1, le=4096)]
Options = Annotated[dict[Label, bool | int | float | Label], Field(max_length=100)]
CheckpointName = Literal["base", "sft", "rl"]


def _some_weight(weights: dict[str, float]) -> dict[str, float]:
    if weights and not any(weights.values()):
        raise ValueError("At least one weight must be above 0")
    return weights


def _require_one(spec: Spec, *names: str) -> None:
    if sum(getattr(spec, name) is not None for name in names) != 1:
        raise ValueError(f"Set exactly one of {', '.join(names)}")


class IndexSpec(Spec):
    stemmer: Stemmer = "english"
    dense: bool = False


class TasksSpec(Reading):
    file: Path | None = None
    generator: Label | None = None
    """A generator makes its own splits and corpus."""
    options: Options = Field(default_factory=dict)
    """The generator's."""
    corpus: Path | None = None
    """Documents to search. Default: the generator's, or a SQuAD file's paragraphs, or else what `afm index` built."""
    index: IndexSpec = Field(default_factory=IndexSpec)
    verifier: Name | None = None
    """Default: the preset's, or exact."""
    validation_share: Share = 0.1
    test_share: Share = 0.2

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        _require_one(self, "file", "generator")
        if self.validation_share + self.test_share > 1:
            raise ValueError("validationShare and testShare add up to more than 1")
        if self.file and self.options:
            raise ValueError("options are a generator's, and a file is named")
        return self

    @property
    def chosen_verifier(self) -> str:
        return self.verifier or (preset_named(self.preset).verifier if self.preset else "exact")


class ScratchSpec(Spec):
    """A Llama with random weights, and a tokenizer learned from the run's training text."""

    layers: int = Field(default=3, ge=1, le=64)
    width: int = Field(default=128, ge=8, le=8192)
    heads: int = Field(default=4, ge=1, le=128)
    vocabulary: int = Field(default=1024, ge=300, le=262_144)
    """An upper bound."""

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("width must be a multiple of twice heads")
        return self


class ModelSpec(Spec):
    name: Name | None = None
    """In the registry. Default: the recipe's name."""
    pretrained: Annotated[Label, Field(min_length=1)] | None = None
    """A model on the Hugging Face hub, or a folder whose path starts with `.`, `/` or `~`."""
    registered: Annotated[Label, Field(min_length=1)] | None = None
    """NAME:VERSION or NAME@ALIAS, as it stands when the stage first runs."""
    scratch: ScratchSpec | None = None
    precision: Literal["float32", "bfloat16", "auto"] = "float32"
    """Of checkpoints and matrix products. The optimiser always works in float32."""

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        _require_one(self, "pretrained", "registered", "scratch")
        if (self.registered or "").startswith(CHAT):
            raise ValueError("A chat model gives no weights, token ids or log-probs, so SFT and RL cannot train it")
        return self

    @property
    def folder(self) -> Path | None:
        return Path(self.pretrained) if self.pretrained and self.pretrained.startswith((".", "/", "~")) else None


class DistillSpec(Spec):
    teacher: Label
    options: Options = Field(default_factory=dict)
    """The teacher's."""
    max_tasks: Count | None = None
    concurrency: Concurrency = 32


class OptimiserSpec(Spec):
    learning_rate: float = Field(default=1e-5, gt=0, le=1)
    warmup_share: Share = 0.03
    decay_share: Share = 0.5
    """The rate falls to zero along a cosine over this last share of the steps."""
    weight_decay: Share = 0.0
    max_gradient_norm: PositiveFloat = 1.0
    micro_batch_tokens: Count = 4096
    """Bounds memory, and does not change the gradient. A longer example goes alone."""
    save_every: Count = 200
    """Steps between the checkpoints that are kept in case the loss stops being finite."""

    @model_validator(mode="after")
    def _phases_fit(self) -> Self:
        if self.warmup_share + self.decay_share > 1 + 1e-9:
            raise ValueError("warmupShare and decayShare add up to more than 1")
        return self


class SftSpec(OptimiserSpec):
    epochs: float = Field(default=3, gt=0, le=1000)
    batch_size: Count = 32
    """Examples in one step."""


class ApoSpec(Spec):
    forced_rollouts: int = Field(default=3, ge=0, le=64)
    """ρ, for each mode."""
    adaptive_rollouts: int = Field(default=3, ge=1, le=64)
    """γ."""
    penalty_exponent: PositiveFloat = 2.0
    """α."""
    easy_from: Share = 0.5
    """τ: a query is easy when its forced instant accuracy is at least this."""

    @model_validator(mode="after")
    def _is_a_group(self) -> Self:
        if 3 * self.forced_rollouts + self.adaptive_rollouts < 2:
            raise ValueError("A group needs at least two rollouts")
        return self


class RlSpec(OptimiserSpec):
    algorithm: Literal["apo"] = "apo"
    apo: ApoSpec = Field(default_factory=ApoSpec)
    learning_rate: float = Field(default=1e-6, gt=0, le=1)
    steps: Count = 100
    queries_per_step: int = Field(default=16, ge=1, le=65_536)
    mix: Annotated[dict[Label, NonNegativeFloat], AfterValidator(_some_weight)] = Field(default_factory=dict)
    """Weights by tag for drawing queries. Default: every training task alike."""
    temperature: float = Field(default=1.0, ge=0.01, le=2)
    max_importance_weight: float = Field(default=2.0, ge=1)
    validate_every: Count = 20
    validation_tasks: Count = 500
    validation_tolerance: Share = 0.01
    """The checkpoint kept is the cheapest whose validation accuracy is within this of the best."""
    concurrency: Concurrency = 256


class EvaluateSpec(Spec):
    max_tasks: Count | None = None
    prices: Prices = Field(default_factory=Prices)
    concurrency: Concurrency = 256


class GateSpec(Spec):
    margin: Share = 0.02
    min_tasks: Count = 100
    floor: Share | None = None
    min_format_rate: Share | None = None
    max_cost_of_pass: PositiveFloat | None = None


class PromoteSpec(GateSpec):
    alias: Name = PRODUCTION
    baseline: Literal["base", "sft"] | None = None
    """What the candidate is compared with while no version has the alias."""

    @model_validator(mode="after")
    def _has_a_first_yardstick(self) -> Self:
        if self.baseline is None and self.floor is None:
            raise ValueError("Set baseline or floor: the first version has no incumbent to be compared with")
        return self
