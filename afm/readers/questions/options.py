"""The options for reading a task file, which commands take as flags and recipes as fields."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from afm.core.errors import InvalidInput
from afm.core.records import Label, Spec, is_empty
from afm.readers.layouts import QUESTION_KEYS, preset_named

_Name = Annotated[Label, Field(min_length=1)]
_Names = tuple[_Name, ...]


class ReadOptions(Spec):
    """Options that say how to read a task file."""

    preset: Label | None = None
    """The name of a known benchmark, such as `gaia` or `gsm8k`. It selects that benchmark's field names and
    verifier."""
    question_key: Label | None = None
    """The field of each row that holds the question, if it is not found automatically. Write `a.b` for a nested
    field."""
    answer_key: Label | None = None
    """The field of each row that holds the correct answers, if it is not found automatically."""
    context_key: _Name | None = Field(default=None, exclude_if=is_empty)
    """The field of each row whose text is shown before the question, such as a passage or the body of a word
    problem."""
    source_key: _Name | None = Field(default=None, exclude_if=is_empty)
    """The field of each row whose value marks related tasks, which always go into the same split. Default: `source`."""
    solution_key: _Name | None = Field(default=None, exclude_if=is_empty)
    """The field of each row that holds a worked solution, for the `worked-solutions` teacher to follow. No prompt shows
    it."""
    tag_keys: _Names = Field(default=(), max_length=16, exclude_if=is_empty)
    """The fields or columns whose values become each task's tags. Reports and the gate measure the tasks of each tag
    as a slice. In a workbook, `sheet` stands for the name of the row's sheet."""
    encoding: Label | None = None
    """The text encoding of the task file, such as `cp1252`. It is needed only if the file is not Unicode."""
    include: _Names = Field(default=(), max_length=100, exclude_if=is_empty)
    """Where `file` is a folder, the names of the task files in it to read together. A name may hold `*` and `?`."""
    sheets: _Names = Field(default=(), max_length=100, exclude_if=is_empty)
    """The names of the sheets to read from an Excel workbook. A name may hold `*` and `?`. Default: the one visible
    sheet that has a column of questions."""

    @model_validator(mode="after")
    def _names_are_known(self) -> Self:
        try:
            "text".encode(self.encoding or "utf-8")
            if self.preset:
                preset_named(self.preset)
        except (InvalidInput, LookupError) as error:
            raise ValueError(str(error)) from None
        return self

    @property
    def question_keys(self) -> tuple[str, ...]:
        return (self.question_key,) if self.question_key else QUESTION_KEYS

    @property
    def optional_keys(self) -> dict[str, str]:
        """Those that are set of the keys under which a row may have no value, by what they are for."""
        keys = {"context": self.context_key, "source": self.source_key, "solution": self.solution_key}
        return {purpose: key for purpose, key in keys.items() if key}

    @property
    def default_environment(self) -> str:
        """That of the rows which name none."""
        return ""

    @property
    def presets_verifier(self) -> str | None:
        return preset_named(self.preset).verifier if self.preset else None
