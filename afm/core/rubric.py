"""A rubric: the criteria by which a judge scores a task."""

from typing import Annotated

from pydantic import Field

from afm.core.episode import PartName
from afm.core.errors import InvalidInput
from afm.core.records import Record, validated
from afm.core.trajectory import MAX_PART_SCORES


class Criterion(Record):
    name: PartName
    criterion: Annotated[str, Field(pattern=r"\S", max_length=10_000)]
    weight: float = Field(default=1, gt=0, le=1_000_000)


def read_rubric(given: object) -> list[Criterion]:
    """One criterion, a list of them, or an object of them by name. Each is a text, or an object with a weight."""
    if not given:
        raise InvalidInput("The verifier 'rubric' needs a `rubric` in the task's row or in its metadata")
    if isinstance(given, dict):
        named = list(given.items())
    else:
        named = [(f"criterion_{at}", one) for at, one in enumerate(given if isinstance(given, list) else [given], 1)]
    if len(named) > MAX_PART_SCORES:
        raise InvalidInput(f"rubric: Holds at most {MAX_PART_SCORES} criteria")
    criteria = [
        validated(Criterion, {"name": name, **(one if isinstance(one, dict) else {"criterion": one})}, "rubric")
        for name, one in named
    ]
    if len({one.name for one in criteria}) < len(criteria):
        raise InvalidInput("rubric: Each criterion needs a name of its own")
    return criteria
