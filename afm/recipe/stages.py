"""A recipe's `tasks`, `model`, `evaluate` and `promote` sections, and the field types that sections share."""

import os
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator
from pydantic.alias_generators import to_camel

from afm.core.cost import Prices
from afm.core.records import CHAT, PRODUCTION, CelRule, Label, Name, Share, Spec, cel_field, is_empty
from afm.ports.search import Stemmer
from afm.readers.layouts import preset_named
from afm.readers.questions import MAX_TASKS, ReadOptions
from afm.recipe.task_files import SHARES_OVER_1, TaskFileSpec

Count = Annotated[int, Field(ge=1, le=100_000_000)]
Concurrency = Annotated[int, Field(ge=1, le=4096)]
Options = Annotated[dict[Label, bool | int | float | Label], Field(max_length=100)]
FloorBySlice = Annotated[dict[Label, Share], Field(max_length=100)]
CheckpointName = Literal["base", "sft", "rl"]

_NO_SOURCE = "Set one of file, generator and production, or production and one of the others"
_FILES_ALONE = "files takes the place of file and generator. Setting a field to null removes it, also with --set"
_NO_FILES = "folder says where files are, and none is listed"
_NO_BASELINE_OR_FLOOR = "Set baseline or floor: the first version has no incumbent to be compared with"


def _require_one(spec: Spec, *names: str) -> None:
    if sum(getattr(spec, name) is not None for name in names) != 1:
        raise ValueError(f"Set exactly one of {', '.join(names)}. Setting a field to null removes it, also with --set")


def _one_of(*names: str) -> CelRule:
    given = " + ".join(f"(has(self.{name}) ? 1 : 0)" for name in names)
    return CelRule(f"{given} == 1", f"Set exactly one of {', '.join(names)}")


class IndexSpec(Spec):
    stemmer: Stemmer = "english"
    """The language whose word endings are ignored when searching the corpus. `none` turns stemming off."""
    dense: bool = False
    """Whether the documents are also embedded, so that searches combine keyword and vector retrieval."""


class ProductionSpec(Spec):
    """The project's stored requests whose right answer is known from feedback."""

    model: Label | None = None
    """Uses only the requests that this model answered, by its name in the registry or as `chat/NAME`. Default: those of
    every model."""
    approved: bool = True
    """Whether an answer that a user rated as good counts as the correct answer to its question."""
    max_requests: int = Field(default=100_000, ge=1, le=MAX_TASKS)
    """The most requests with feedback that are read, starting from the newest."""


class TasksSpec(ReadOptions):
    file: Path | None = None
    """The path of a task file, which holds questions or conversations with their correct answers. With `include`, the
    path of a folder of such files."""
    files: tuple[TaskFileSpec, ...] = Field(default=(), max_length=100, exclude_if=is_empty)
    """A list of task files to use in place of `file`, each with its own tag, weight, verifier and column names."""
    folder: Path | None = Field(default=None, exclude_if=is_empty)
    """The path of the folder that holds `files`. Default: the recipe's folder."""
    max_characters: Count | None = Field(default=None, exclude_if=is_empty)
    """Leaves out the tasks whose messages and tool definitions have more characters than this. Default: no limit."""
    generator: Label | None = None
    """The name of a task generator, such as `rehearsal`, to use in place of a file. It makes its own splits and
    corpus."""
    options: Options = Field(default_factory=dict)
    """Options that are passed to the task generator. Each generator defines its own."""
    production: ProductionSpec | None = None
    """Makes tasks from served requests that have feedback, alone or in addition to a file's or a generator's."""
    corpus: Path | None = None
    """The path of the documents that the search tool searches. Default: the generator's, or a SQuAD file's paragraphs,
    or else the corpus that `afm index` built."""
    index: IndexSpec = Field(default_factory=IndexSpec)
    """How the corpus is indexed for search."""
    verifier: Name | None = None
    """The name of the verifier that checks the tasks that name none. Default: the preset's, `choice` for
    multiple-choice rows, `calls` for expected tool calls, or else `exact`.
    It must be set if the file's layout calls for another."""
    validation_share: Share = 0.1
    """The share of a file's tasks that is held out to choose RL's checkpoint. Tasks of one source group stay in the
    same split."""
    test_share: Share = 0.2
    """The share of a file's tasks that is held out for the evaluation and the gate."""

    rules = (
        CelRule("!has(self.file) || !has(self.generator)", _NO_SOURCE),
        CelRule("!has(self.files) || self.files.size() == 0 || !has(self.file) && !has(self.generator)", _FILES_ALONE),
        CelRule("!has(self.folder) || has(self.files) && self.files.size() > 0", _NO_FILES),
        CelRule(
            f"{cel_field('validationShare', validation_share)} + {cel_field('testShare', test_share)} <= 1.0",
            SHARES_OVER_1,
        ),
        CelRule(
            "has(self.generator) || !has(self.options) || size(dyn(self.options)) == 0", "are a generator's", ".options"
        ),
    )

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        sources = [source for source in (self.file, self.generator) if source is not None]
        if len(sources) > 1:
            raise ValueError(_NO_SOURCE)
        if self.validation_share + self.test_share > 1:
            raise ValueError(SHARES_OVER_1)
        if self.files and sources:
            raise ValueError(_FILES_ALONE)
        if self.folder and not self.files:
            raise ValueError(_NO_FILES)
        if self.files and (given := [name for name in ReadOptions.model_fields if getattr(self, name)]):
            raise ValueError(f"{to_camel(given[0])} says how to read one file, so set it in that entry of files")
        if self.optional_keys and self.file is None:
            raise ValueError("contextKey, sourceKey and solutionKey say how to read `file`, which is not set")
        if self.options and self.generator is None:
            raise ValueError("options are a generator's, and none is named")
        if self.include and self.file is None:
            raise ValueError("include names files in the folder `file`, which is not set")
        if (self.tag_keys or self.sheets) and self.file is None:
            raise ValueError("tagKeys and sheets say how to read `file`, which is not set")
        return self

    @property
    def has_source(self) -> bool:
        return bool(self.file_entries) or self.generator is not None or self.production is not None

    @property
    def file_entries(self) -> dict[str, TaskFileSpec]:
        """By their place in the recipe, with whole paths and this section's defaults. `file` is a list of one."""
        defaults = {name: getattr(self, name) for name in ("max_characters", "validation_share", "test_share")}
        if self.file:
            reading = {name: getattr(self, name) for name in ReadOptions.model_fields}
            return {"tasks": TaskFileSpec(file=self.file, **reading, **defaults)}
        return {
            f"tasks.files.{number}": entry.model_copy(
                update={name: value for name, value in defaults.items() if getattr(entry, name) is None}
                | {"file": (self.folder or Path()) / os.path.expanduser(entry.file)}  # noqa: PTH111
            )
            for number, entry in enumerate(self.files)
        }

    @property
    def chosen_verifier(self) -> str:
        return self.verifier or (preset_named(self.preset).verifier if self.preset else "exact")


class ScratchSpec(Spec):
    """A Llama with random weights, and a tokenizer learned from the run's training text."""

    layers: int = Field(default=3, ge=1, le=64)
    """The number of transformer layers in the model."""
    width: int = Field(default=128, ge=8, le=8192)
    """The hidden size of the model. It must be a multiple of twice `heads`."""
    heads: int = Field(default=4, ge=1, le=128)
    """The number of attention heads in each layer."""
    vocabulary: int = Field(default=1024, ge=300, le=262_144)
    """The most tokens in the vocabulary of the tokenizer that is learned."""

    rules = (
        CelRule(
            f"{cel_field('width', 128)} % (2 * {cel_field('heads', 4)}) == 0",
            "must be a multiple of twice heads",
            ".width",
        ),
    )

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("width must be a multiple of twice heads")
        return self


class ModelSpec(Spec):
    name: Name | None = None
    """The model's name in the registry, where SFT and RL each add a version. Default: the recipe's name."""
    pretrained: Annotated[Label, Field(min_length=1)] | None = None
    """Starts from a model on the Hugging Face hub, or from a folder whose path begins with `.`, `/` or `~`. Its weights
    must be safetensors."""
    registered: Annotated[Label, Field(min_length=1)] | None = None
    """Starts from a registered version, given as NAME:VERSION or NAME@ALIAS and resolved when the stage first runs. It
    keeps its agent settings unless the recipe has an `agent` section."""
    scratch: ScratchSpec | None = None
    """Starts from a small Llama with random weights, and a tokenizer learned from the run's training text."""
    precision: Literal["float32", "bfloat16", "auto"] = "float32"
    """The number format of checkpoints and matrix products. `auto` is bfloat16 where the hardware supports it. The
    optimiser always uses float32."""

    rules = (
        _one_of("pretrained", "registered", "scratch"),
        CelRule(
            f"!{cel_field('registered', '')}.startsWith('{CHAT}')", "A chat model cannot be trained", ".registered"
        ),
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
    """The most tasks on which each checkpoint is evaluated. They are the same ones every time. Default: all of the
    split's."""
    prices: Prices = Field(default_factory=Prices)
    """The prices with which the cost of an answer is calculated."""
    concurrency: Concurrency = 256
    """The number of episodes that run at the same time."""
    greedy: bool = Field(default=False, exclude_if=is_empty)
    """Whether each checkpoint is also evaluated at temperature 0, and reported as `base_greedy`, `rl_greedy` and so on.
    The gate still uses the checkpoint's own sampling."""
    forced_modes: bool = Field(default=False, exclude_if=is_empty)
    """Whether every task is also run with each mode forced, so that the report can set the model's own choice against
    each mode and the oracle. With three modes, that makes four times as many episodes."""
    checkpoints: tuple[CheckpointName, ...] = Field(default=(), max_length=3, exclude_if=is_empty)
    """The checkpoints that are evaluated, of `base`, `sft` and `rl`. The gate evaluates any other that it needs.
    Default: all that the recipe makes."""
    split: Literal["test", "validation"] = Field(default="test", exclude_if=lambda split: split == "test")
    """The held-out tasks on which the checkpoints are evaluated. Use `validation` while you tune a recipe, which must
    then have no `promote` section, so that the test tasks stay unseen."""


class GateSpec(Spec):
    margin: Share = 0.02
    """The loss of accuracy against the incumbent or baseline that the gate tolerates. 0.02 is two percentage points."""
    min_tasks: Count = 100
    """The fewest scored test tasks on which the gate decides. With fewer, it is inconclusive."""
    floor: Share | None = None
    """The lowest accuracy, from 0 to 1, that the candidate may have."""
    slice_floor: Share | None = Field(default=None, exclude_if=lambda floor: floor is None)
    """The lowest accuracy, from 0 to 1, that the candidate may have on any slice, which is the test tasks that share a
    tag."""
    floor_by_slice: FloorBySlice = Field(default_factory=dict, exclude_if=is_empty)
    """The lowest accuracy, from 0 to 1, on single slices, by their tag. For those slices it replaces `sliceFloor`."""
    min_format_rate: Share | None = None
    """The lowest share of the candidate's episodes that must follow the dialect's format."""
    max_cost_of_pass: PositiveFloat | None = None
    """The most dollars that the candidate may spend per correct answer."""


class PromoteSpec(GateSpec):
    alias: Name = PRODUCTION
    """The registry alias that moves to the candidate if it passes the gate."""
    baseline: Literal["base", "sft"] | None = None
    """The checkpoint that the candidate is compared with while no version has the alias: the starting model (`base`) or
    the result of SFT (`sft`)."""

    rules = (CelRule("has(self.baseline) || has(self.floor)", _NO_BASELINE_OR_FLOOR),)

    @model_validator(mode="after")
    def _has_a_baseline_or_floor(self) -> Self:
        if self.baseline is None and self.floor is None:
            raise ValueError(_NO_BASELINE_OR_FLOOR)
        return self
