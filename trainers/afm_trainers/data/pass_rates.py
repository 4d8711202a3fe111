"""Chooses tasks for RL by how often a model solves them. Distillation and RL each bring their own way of sampling."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from afm.core.errors import AfmError
from afm.core.records import Record, digest_of
from afm.core.tasks import Task

# Past this many tasks, a model that leaves most of them unanswered is broken, and not just weak.
_MIN_PROBED = 10
_ROUNDING = 1e-9


class PassCount(Record):
    """What the samples of one task showed."""

    passes: int
    counted: int
    """The samples that the pass rate is taken over."""
    failure: str = ""
    """Why the first of the others does not count."""


class RlSelection(Record):
    probed: int
    too_easy: int
    too_hard: int = 0
    unanswered: int
    """Tasks on which most samples do not count, so that their pass rate is unknown."""
    selected: int


Probe = Callable[[Sequence[Task], int], Awaitable[Sequence[PassCount]]]
"""Samples some tasks, and returns their counts in order. It is also told how many tasks are chosen so far."""


@dataclass(frozen=True)
class PassRateFilter:
    setting: str
    """The recipe's field, for messages."""
    wanted: int
    tries: int
    min_pass_rate: float
    max_pass_rate: float

    async def select(
        self, tasks: Iterable[Task], probe: Probe, seed: int, min_batch: int
    ) -> tuple[list[Task], RlSelection]:
        """A random sample of the tasks whose pass rate is in range. Only as many are probed as it takes to find it."""
        candidates = iter(sorted(tasks, key=lambda task: digest_of(seed, task.wording)))
        chosen: list[Task] = []
        failures: list[str] = []
        probed = too_easy = too_hard = 0
        while len(chosen) < self.wanted and not (probed >= _MIN_PROBED and len(failures) > probed / 2):
            if not (batch := list(islice(candidates, max(self.wanted - len(chosen), min_batch)))):
                break
            probed += len(batch)
            for task, count in zip(batch, await probe(batch, len(chosen)), strict=True):
                if count.counted < self.tries / 2 and count.passes <= self.max_pass_rate * self.tries + _ROUNDING:
                    failures.append(count.failure)
                elif count.passes > self.max_pass_rate * count.counted + _ROUNDING:
                    too_easy += 1
                elif count.passes < self.min_pass_rate * count.counted - _ROUNDING:
                    too_hard += 1
                else:
                    chosen.append(task)
        if len(failures) > probed / 2:
            raise AfmError(f"{self.setting}: {len(failures):,} of {probed:,} tasks got no answer. {failures[0]}")
        if not chosen:
            raise AfmError(
                f"{self.setting}: none of {probed:,} training tasks has a pass rate from {self.min_pass_rate:g} to "
                f"{self.max_pass_rate:g}: {too_easy:,} are too easy, and {too_hard:,} too hard"
            )
        chosen = chosen[: self.wanted]
        return chosen, RlSelection(
            probed=probed, too_easy=too_easy, too_hard=too_hard, unanswered=len(failures), selected=len(chosen)
        )
