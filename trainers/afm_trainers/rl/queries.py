"""Which tasks each step trains on, and which of their rollouts are worth sampling.

A draw picks a pool by its weight, and then goes on through that pool's shuffled epoch. A curriculum passes over tasks
that are unlikely to teach, and repeats those that did. Uniform drawing is the curriculum that does neither, and a
first pass gives the tasks and their first results.

Draws follow from the seed and the results alone. So a run saves only the results, and resumes by drawing again.
"""

import logging
import random
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count

from afm.core.errors import InvalidInput
from afm.core.records import seed_of
from afm.core.tasks import Task
from afm.core.trajectory import Mode
from afm.recipe.rl import CurriculumSpec, RlSpec
from afm_trainers.data.environment_tasks import weighted_pools
from afm_trainers.rl.task_history import RecentRate, TaskHistory

_log = logging.getLogger(__name__)

TEACHES = "teaches"
_EVENTS = (TEACHES, *Mode)
_UNIFORM = CurriculumSpec(repeat_share=0, retry_share=1)
_KNOWN_TO_FAIL = 0.1  # The chance that any of a forced mode's rollouts in a group is right.
_LETTERS = {True: "y", False: "n", None: "-"}

GroupResult = Mapping[str, bool | None]
"""Under TEACHES, whether the group taught. Under a mode, whether it did other than fail. None if that is not known."""
StepResults = dict[str, str]
"""The same for all of a step's groups, with a letter for each group."""


@dataclass
class _Pool:
    epochs: Iterator[Task]
    teaching_rate: RecentRate = field(default_factory=RecentRate)
    """Of the tasks that its epochs give."""
    repeats: OrderedDict[str, Task] = field(default_factory=OrderedDict)
    """The tasks that are likelier to teach than their slice, longest waiting first."""


@dataclass(frozen=True)
class Query:
    task: Task
    is_likely_to_teach: bool = False
    failing_modes: tuple[Mode, ...] = ()
    """The forced modes that are known to fail on the task."""
    samples_failing_modes: bool = True


class Queries:
    def __init__(
        self,
        tasks: Sequence[Task],
        spec: RlSpec,
        seed: int,
        weights: Mapping[str, float] | None = None,
        known_to_teach: Collection[str] = (),
    ) -> None:
        """Without a mix, `weights` sets the pools. `known_to_teach` holds ids."""
        self._curriculum = spec.curriculum or _UNIFORM
        self._failing_mode_share = spec.apo.failing_mode_share
        self._events = (_EVENTS[:1] if spec.curriculum else ()) + (_EVENTS[1:] if self._failing_mode_share < 1 else ())
        self._histories = {event: TaskHistory() for event in _EVENTS}
        self._teaching = self._histories[TEACHES]
        # Two streams, so that uniform drawing gives the order that the saved runs of every release expect.
        self._order, self._chance = random.Random(seed), random.Random(seed_of(seed, "curriculum"))
        weighted = _pools(tasks, spec.mix) if spec.mix else weighted_pools(tasks, weights or {})
        self._pools = [_Pool(_epochs(members, self._order)) for members, _ in weighted]
        self._weights = [weight for _, weight in weighted]
        self._awaiting_results: list[tuple[_Pool, Task, bool]] = []
        for pool, (members, _) in zip(self._pools, weighted, strict=True):
            for task in members:
                if spec.curriculum and task.id in known_to_teach:
                    self._add(pool, task, {TEACHES: True}, is_repeat=False)

    def draw(self) -> Query:
        (pool,) = self._order.choices(self._pools, self._weights)
        # The more of a pool's tasks teach, the less a repeat gains over another task.
        repeat_share = min(self._curriculum.repeat_share, 1 - pool.teaching_rate.value)
        if is_repeat := bool(pool.repeats) and self._chance.random() < repeat_share:
            _, task = pool.repeats.popitem(last=False)
        else:
            task = next(task for task in pool.epochs if self._accepts(pool, task))
            pool.repeats.pop(task.id, None)
        self._awaiting_results.append((pool, task, is_repeat))
        failing = tuple(mode for mode in Mode if self._histories[mode].chance(task) < _KNOWN_TO_FAIL)
        samples_failing = not failing or self._chance.random() < self._failing_mode_share
        return Query(task, self._teaching.chance(task) > 0.5, failing, samples_failing)

    def end_step(self, results: Sequence[GroupResult]) -> StepResults:
        """Takes a result for each of the step's draws. Returns what `replay` needs: nothing, if no setting uses it."""
        letters = {str(event): "".join(_LETTERS[result.get(event)] for result in results) for event in self._events}
        self._add_step(letters)
        return letters

    def replay(self, queries: int, results: StepResults) -> None:
        """Goes through a step of a saved run."""
        for _ in range(queries):
            self.draw()
        self._add_step(results)

    def _accepts(self, pool: _Pool, task: Task) -> bool:
        """With the task's chance to teach over the pool's, which may be 0, and at least with the retry share."""
        roll = self._chance.random()
        return roll < self._curriculum.retry_share or roll * pool.teaching_rate.value <= self._teaching.chance(task)

    def _add_step(self, results: StepResults) -> None:
        meanings = {letter: happened for happened, letter in _LETTERS.items()}
        for place, (pool, task, is_repeat) in enumerate(self._awaiting_results if results else ()):
            self._add(pool, task, {event: meanings[letters[place]] for event, letters in results.items()}, is_repeat)
        self._awaiting_results.clear()

    def _add(self, pool: _Pool, task: Task, result: GroupResult, is_repeat: bool) -> None:
        for event, happened in result.items():
            if happened is not None:
                self._histories[event].add(task, happened, is_typical=not is_repeat)
        if (taught := result.get(TEACHES)) is not None and not is_repeat:
            pool.teaching_rate.add(taught)
        if self._teaching.chance(task) > self._teaching.slice_chance(task):
            pool.repeats[task.id] = task


def drawable(tasks: Sequence[Task], mix: Mapping[str, float]) -> list[Task]:
    """The tasks that the mix can draw at all."""
    return list({task.id: task for pool, _ in _pools(tasks, mix) for task in pool}.values() if mix else tasks)


def _pools(tasks: Sequence[Task], mix: Mapping[str, float]) -> list[tuple[list[Task], float]]:
    """A tag of weight 0 keeps a task out, whatever its other tags are."""
    allowed = [task for task in tasks if all(mix.get(tag, 1) for tag in task.tags)]
    # Sorted, because Kubernetes sorts a map.
    pools = {tag: [task for task in allowed if tag in task.tags] for tag in sorted(mix) if mix[tag]}
    empty = ", ".join(tag for tag, pool in pools.items() if not pool)
    if not any(pools.values()):
        raise InvalidInput(f"spec.rl.mix: none of the tasks for RL has a tag among {empty} and no tag of weight 0")
    if empty:
        _log.warning("spec.rl.mix: no task for RL can be drawn for %s, so the other tags share all draws.", empty)
    return [(pool, mix[tag]) for tag, pool in pools.items() if pool]


def _epochs(pool: Sequence[Task], rng: random.Random) -> Iterator[Task]:
    return chain.from_iterable(rng.sample(pool, len(pool)) for _ in count())
