"""A recipe's `agent` section, which also describes a chat model or a checkpoint that is brought in."""

from enum import StrEnum
from pathlib import Path
from typing import Self, cast

from pydantic import Field, ValidationInfo, field_validator, model_validator

from afm.agent.dialects import dialect_named
from afm.agent.offered_tools import check_offered
from afm.core.errors import InvalidInput
from afm.core.habits import NATIVE, DialectName, Habits, Limits, ToolHabits
from afm.core.records import CelRule, Label, Spec, Text, is_empty
from afm.core.trajectory import Mode, Sampling
from afm.readers.text import read_text
from afm.recipe.program import ProgramSpec

MAX_INSTRUCTION_CHARACTERS = 1_000_000


class _LeftOut(StrEnum):
    """A default that a validator can tell from the same value written out."""

    DIALECT = "a2fm"


class AgentSpec(Spec):
    """The agent settings (prompt, sampling, limits and tools) that the run's checkpoints will carry."""

    program: ProgramSpec | None = Field(default=None, exclude_if=is_empty)
    """Your own agent, inside which the model is distilled, trained, evaluated and gated. With it, `dialect` defaults to
    `native`. Default: the platform's agent loop."""
    dialect: DialectName = Field(default=cast(DialectName, _LeftOut.DIALECT), validate_default=True)
    """The text format in which the model plans, calls tools and answers. `native` is the model's own chat
    template, and the others are written in tags. It also sets the defaults of `sampling`, `limits` and `tools`."""
    instructions: Text | None = None
    """The instructions that come before each question in the prompt, or in `native`, at the start of the system
    message. Default: a tag dialect's own, which describe the offered tools, and none in `native`."""
    instructions_file: Path | None = None
    """The path of a text file that holds the instructions. Set this or `instructions`, not both."""
    rationales: dict[Mode, Label] = Field(default_factory=dict)
    """The sentence with which a reply starts before it names its mode, for each mode of the `a2fm` dialect. In
    `native`, the words with which a forced instant answer or forced thinking starts. Default: the dialect's own."""
    sampling: Sampling = Field(default_factory=Sampling, validate_default=True)
    """How the model's tokens are sampled when it is evaluated and served."""
    limits: Limits = Field(default_factory=Limits, validate_default=True)
    """The limits at which an episode is stopped."""
    tools: ToolHabits = Field(default_factory=ToolHabits, validate_default=True)
    """The tools that the model may call, and how much of their results it is shown."""

    rules = (
        CelRule(
            "!has(self.instructions) || !has(self.instructionsFile)", "Set instructions or instructionsFile, not both"
        ),
    )

    @field_validator("dialect", mode="before")
    @classmethod
    def _native_for_a_program(cls, given: object, context: ValidationInfo) -> object:
        if isinstance(given, _LeftOut):
            return NATIVE if context.data.get("program") else given.value
        return given

    @field_validator("sampling", "limits", "tools")
    @classmethod
    def _fill_in_dialect_defaults(cls, given: Spec, context: ValidationInfo) -> Spec:
        defaults: Spec = getattr(dialect_named(context.data.get("dialect", "a2fm")), context.field_name or "")
        return defaults.model_copy(update={name: getattr(given, name) for name in given.model_fields_set})

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.instructions is not None and self.instructions_file:
            raise ValueError("Set instructions or instructionsFile, not both")
        try:
            check_offered(self.dialect, self.tools.offered)
            dialect_named(self.dialect).forced_prefixes(self.rationales)
        except InvalidInput as error:
            raise ValueError(str(error)) from None
        return self

    def given_instructions(self) -> str | None:
        if self.instructions_file:
            return read_text(self.instructions_file, MAX_INSTRUCTION_CHARACTERS).strip()
        return self.instructions

    def habits(self) -> Habits:
        dialect, instructions = dialect_named(self.dialect), self.given_instructions()
        return Habits(
            dialect=self.dialect,
            instructions=dialect.instructions(self.tools.offered) if instructions is None else instructions,
            forced_prefixes=dialect.forced_prefixes(self.rationales),
            sampling=self.sampling,
            limits=self.limits,
            tools=self.tools,
        )
