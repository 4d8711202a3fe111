"""The settings of the stages that have no module of their own."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from afm.core.cost import Prices
from afm.core.records import CHAT, PRODUCTION, CelRule, Label, Name, Share, Spec, setting
from afm.ports.search import Stemmer
from afm.readers.layouts import preset_named
from afm.readers.questions import MAX_TASKS, ReadOptions

Count = Annotated[int, Field(ge=1, le=100_000_000)]
Concurrency = Annotated[int, Field(ge=1, le=4096)]
Options = Annotated[dict[Label, bool | int | float | Label], Field(max_length=100)]
CheckpointName = Literal["base", "sft", "rl"]

_NO_SOURCE = "Set one of file, generator and production, or production and one of the others"
_NO_YARDSTICK = "Set baseline or floor: the first version has no incumbent to be compared with"


def _require_one(spec: Spec, *names: str) -> None:
    if sum(getattr(spec, name) is not None for name in names) != 1:
        raise ValueError(f"Set exactly one of {', '.join(names)}")


def _one_of(*names: str) -> CelRule:
    given = " + ".join(f"(has(self.{name}) ? 1 : 0)" for name in names)
    return CelRule(f"{given} == 1", f"Set exactly one of {', '.join(names)}")


class IndexSpec(Spec):
    stemmer: Stemmer = "english"
    """The language whose word endings are ignored, or `none`."""
    dense: bool = False
    """Also embeds the documents, for hybrid retrieval."""


class ProductionSpec(Spec):
    """The project's stored requests whose right answer is known from feedback."""

    model: Label | None = None
    """Only those that this model answered: its name in the registry, or `chat/NAME`."""
    approved: bool = True
    """Whether an answer that was rated good counts as the right one."""
    max_requests: int = Field(default=100_000, ge=1, le=MAX_TASKS)
    """How many of the newest requests with feedback are read."""


class TasksSpec(ReadOptions):
    file: Path | None = None
    """Questions with their answers."""
    generator: Label | None = None
    """Instead of a file. It makes its own splits and corpus."""
    options: Options = Field(default_factory=dict)
    """The generator's."""
    production: ProductionSpec | None = None
    """Tasks from production, alone or beside a file's or a generator's."""
    corpus: Path | None = None
    """Documents to search. Default: the generator's, or a SQuAD file's paragraphs, or else what `afm index` built."""
    index: IndexSpec = Field(default_factory=IndexSpec)
    verifier: Name | None = None
    """Default: the preset's, `choice` for a file of multiple-choice rows, or else `exact`. It must be set if the file's
    layout calls for another."""
    validation_share: Share = 0.1
    """Of a file's tasks, for choosing RL's checkpoint. Sources are kept whole."""
    test_share: Share = 0.2
    """Of a file's tasks, for the evaluation and the gate."""

    rules = (
        CelRule("has(self.file) ? !has(self.generator) : has(self.generator) || has(self.production)", _NO_SOURCE),
        CelRule(
            f"{setting('validationShare', validation_share)} + {setting('testShare', test_share)} <= 1.0",
            "validationShare and testShare add up to more than 1",
        ),
        CelRule(
            "has(self.generator) || !has(self.options) || size(dyn(self.options)) == 0", "are a generator's", ".options"
        ),
    )

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        sources = [source for source in (self.file, self.generator) if source is not None]
        if len(sources) > 1 or not (sources or self.production):
            raise ValueError(_NO_SOURCE)
        if self.validation_share + self.test_share > 1:
            raise ValueError("validationShare and testShare add up to more than 1")
        if self.options and self.generator is None:
            raise ValueError("options are a generator's, and none is named")
        return self

    @property
    def chosen_verifier(self) -> str:
        return self.verifier or (preset_named(self.preset).verifier if self.preset else "exact")


class ScratchSpec(Spec):
    """A Llama with random weights, and a tokenizer learned from the run's training text."""

    layers: int = Field(default=3, ge=1, le=64)
    """Of the transformer."""
    width: int = Field(default=128, ge=8, le=8192)
    """A multiple of twice `heads`."""
    heads: int = Field(default=4, ge=1, le=128)
    """Of attention."""
    vocabulary: int = Field(default=1024, ge=300, le=262_144)
    """An upper bound on the tokenizer's size."""

    rules = (
        CelRule(
            f"{setting('width', 128)} % (2 * {setting('heads', 4)}) == 0", "must be a multiple of twice heads", ".width"
        ),
    )

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("width must be a multiple of twice heads")
        return self


class ModelSpec(Spec):
    name: Name | None = None
    """In the registry, where SFT and RL each make a version. Default: the recipe's name."""
    pretrained: Annotated[Label, Field(min_length=1)] | None = None
    """A model on the Hugging Face hub, or a folder whose path starts with `.`, `/` or `~`. It needs safetensors."""
    registered: Annotated[Label, Field(min_length=1)] | None = None
    """NAME:VERSION or NAME@ALIAS, as it stands when the stage first runs. It keeps its habits unless the recipe has
    `agent`."""
    scratch: ScratchSpec | None = None
    precision: Literal["float32", "bfloat16", "auto"] = "float32"
    """Of checkpoints and matrix products. `auto` is bfloat16 where the hardware has it. The optimiser uses float32."""

    rules = (
        _one_of("pretrained", "registered", "scratch"),
        CelRule(f"!{setting('registered', '')}.startsWith('{CHAT}')", "A chat model cannot be trained", ".registered"),
    )

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        _require_one(self, "pretrained", "registered", "scratch")
        if (self.registered or "").startswith(CHAT):
            raise ValueError("A chat model gives no weights, token ids or log-probs, so SFT and RL cannot train it")
        return self

    @property
    def folder(self) -> Path | None:
        return Path(self.pretrained) if self.pretrained and self.pretrained.startswith((".", "/", "~")) else None


class EvaluateSpec(Spec):
    max_tasks: Count | None = None
    """Of the test split. Default: all."""
    prices: Prices = Field(default_factory=Prices)
    concurrency: Concurrency = 256
    """Episodes at once."""


class GateSpec(Spec):
    margin: Share = 0.02
    """The loss of accuracy that is tolerated."""
    min_tasks: Count = 100
    """With fewer, the gate is inconclusive."""
    floor: Share | None = None
    """The least accuracy."""
    min_format_rate: Share | None = None
    """The least share of episodes that obey their mode's schema."""
    max_cost_of_pass: PositiveFloat | None = None
    """The most dollars for each right answer."""


class PromoteSpec(GateSpec):
    alias: Name = PRODUCTION
    """What moves to the candidate if it passes."""
    baseline: Literal["base", "sft"] | None = None
    """What the candidate is compared with while no version has the alias."""

    rules = (CelRule("has(self.baseline) || has(self.floor)", _NO_YARDSTICK),)

    @model_validator(mode="after")
    def _has_a_first_yardstick(self) -> Self:
        if self.baseline is None and self.floor is None:
            raise ValueError(_NO_YARDSTICK)
        return self
