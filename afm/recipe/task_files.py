"""An entry of a recipe's `tasks.files`."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from afm.core.records import CelRule, Label, Name, Share, cel_field
from afm.readers.questions import MAX_TASKS, ReadOptions

SHARES_OVER_1 = "validationShare and testShare add up to more than 1"


class TaskFileSpec(ReadOptions):
    file: Path
    """The path of a task file, relative to `tasks.folder`. With `include`, the path of a folder of such files."""
    tag: Annotated[Label, Field(pattern=r"\S")] | None = None
    """The tag that this file's tasks get, under which reports and the gate show them as a slice. The model never sees
    it. Default: the file's name up to its first dot."""
    weight: Annotated[float, Field(ge=0, le=1e6)] | None = None
    """This file's relative share of RL's queries and of `distill.maxTasks`, whatever its size. With 0 it is only
    evaluated. Default: 1."""
    verifier: Name | None = None
    """The name of the verifier that checks this file's tasks, unless a row names its own. Default: the preset's, or
    else `tasks.verifier`, or else the one that the file's layout calls for."""
    max_tasks: int | None = Field(default=None, ge=1, le=MAX_TASKS)
    """Uses only this many of the file's tasks, which are taken from its splits in proportion. No task changes its split
    when this changes. Default: all of them."""
    max_characters: int | None = Field(default=None, ge=1, le=100_000_000)
    """Leaves out this file's tasks whose messages and tool definitions have more characters than this. Default:
    `tasks.maxCharacters`."""
    validation_share: Share | None = None
    """The share of this file's tasks that is held out to choose RL's checkpoint. Default: `tasks.validationShare`."""
    test_share: Share | None = None
    """The share of this file's tasks that is held out for the evaluation and the gate. Default: `tasks.testShare`."""

    rules = (CelRule(f"{cel_field('validationShare', 0.0)} + {cel_field('testShare', 0.0)} <= 1.0", SHARES_OVER_1),)

    @model_validator(mode="after")
    def _shares_fit(self) -> Self:
        if (self.validation_share or 0) + (self.test_share or 0) > 1:
            raise ValueError(SHARES_OVER_1)
        return self

    @property
    def chosen_tag(self) -> str:
        return (self.tag or self.file.name.partition(".")[0] or "tasks").strip()
