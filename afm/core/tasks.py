"""Tasks, which are questions with known answers, and their split into training, validation and test sets."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from afm.core.habits import ToolId
from afm.core.records import MAX_ANSWER_CHARACTERS, Label, Question, Record, digest_of, seed_of


def wording_of(question: str) -> str:
    """The question, whatever its case, spacing and way of writing accents."""
    return " ".join(unicodedata.normalize("NFKC", question).casefold().split())


class Task(Record):
    id: Annotated[Label, Field(min_length=1)]
    question: Question
    answers: tuple[Annotated[str, Field(pattern=r"\S", max_length=MAX_ANSWER_CHARACTERS)], ...] = Field(
        min_length=1, max_length=1000
    )
    tags: tuple[Label, ...] = Field(default=(), max_length=32)
    """Tasks that share a tag form a slice."""
    source: Label = ""
    """Tasks that share a source, such as an article, are split and resampled together."""
    needs: tuple[ToolId, ...] = ()
    """The task is left out where one of these tools cannot be had."""

    @property
    def wording(self) -> str:
        return wording_of(self.question)

    @property
    def cluster(self) -> str:
        return f"source:{self.source}" if self.source else f"task:{self.id}"


@dataclass(frozen=True)
class Splits:
    train: list[Task]
    validation: list[Task]
    test: list[Task]


def split_by_source(tasks: Iterable[Task], validation_share: float, test_share: float) -> Splits:
    """Assigns whole source groups in an order that no seed changes, so that every run holds out the same tasks."""
    clusters: dict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        clusters[task.cluster].append(task)
    total = sum(map(len, clusters.values()))
    splits = Splits([], [], [])
    for cluster in sorted(clusters, key=digest_of):
        if len(splits.test) < test_share * total:
            splits.test.extend(clusters[cluster])
        elif len(splits.validation) < validation_share * total:
            splits.validation.extend(clusters[cluster])
        else:
            splits.train.extend(clusters[cluster])
    return splits


def split_by_wording(tasks: Iterable[Task], validation_share: float, test_share: float) -> Splits:
    """A question's split follows from its wording alone, so it stays there whatever other tasks come and go."""
    splits = Splits([], [], [])
    for task in tasks:
        place = seed_of("split", task.wording) / 2**64
        held_out = splits.test if place < test_share else splits.validation
        (held_out if place < test_share + validation_share else splits.train).append(task)
    return splits


def without_leaks(splits: Splits) -> Splits:
    """Drops each task whose question a more held-out split also asks."""
    held_out = {task.wording for task in splits.test}
    validation = [task for task in splits.validation if task.wording not in held_out]
    held_out.update(task.wording for task in validation)
    return Splits([task for task in splits.train if task.wording not in held_out], validation, splits.test)
