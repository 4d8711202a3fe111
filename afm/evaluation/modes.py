"""A model that chooses its own mode, against the same model forced into each mode and against an oracle."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from statistics import fmean

from afm.core.errors import InvalidInput
from afm.core.records import Record
from afm.core.trajectory import Mode
from afm.evaluation.comparison import Change, Difference, PairedBootstrap, fewest_clusters
from afm.evaluation.intervals import CONFIDENCE
from afm.evaluation.metrics import Metrics, TaskResult, distinct_tasks, measure, slices_of
from afm.evaluation.pass_at_k import Rate, rate_of

MAX_SLICES = 40

Forced = Mapping[Mode, Sequence[TaskResult]]


class ModeComparison(Record):
    """Of the tasks whose episodes were all scored, so that every figure is of the same tasks."""

    tasks: int
    adaptive: Metrics
    forced: dict[Mode, Metrics]
    oracle: Metrics
    """Each task in the forced mode that was right most often on it, and the cheapest of those."""
    best_by_slice: Metrics | None
    """Likewise, with one mode for all the tasks that have the same tags. None if all have the same."""
    against_forced: dict[Mode, Change]
    against_oracle: Change
    best_mode: Mode
    """The most accurate forced mode, and the cheapest of those."""
    against_best: Difference
    """Adaptive accuracy less that of the best forced mode. The interval allows for not knowing which mode that is."""
    agreement: Rate | None
    """How often the model chose the oracle's mode, on the tasks that some forced mode got right."""
    agreement_by_mode: dict[Mode, Rate]
    """The same, by the oracle's mode."""

    def labelled(self) -> dict[str, Metrics]:
        forced = {f"forced {mode}": metrics for mode, metrics in self.forced.items()}
        by_slice = {"best by slice": self.best_by_slice} if self.best_by_slice else {}
        return {"adaptive": self.adaptive, **forced, **by_slice, "oracle": self.oracle}


class ModeTable(ModeComparison):
    unscored_tasks: int
    slices: dict[str, ModeComparison]
    """The MAX_SLICES largest."""


def mode_table(adaptive: Sequence[TaskResult], forced: Forced) -> ModeTable | None:
    """None with under two forced modes, or if no task was scored in all. A task's samples are paired in their order."""
    if len(forced) < 2:
        return None
    sides = [sorted(side, key=lambda result: result.task_id) for side in (adaptive, *forced.values())]
    if len({tuple(result.task_id for result in side) for side in sides}) > 1:
        raise InvalidInput("The modes were not evaluated on the same tasks")
    unscored = {result.task_id for side in sides for result in side if not result.scored}
    sides = [[result for result in side if result.task_id not in unscored] for side in sides]
    if not sides[0]:
        return None

    def compared(own: Sequence[TaskResult], *others: Sequence[TaskResult]) -> ModeComparison:
        return _compare_modes(own, dict(zip(forced, others, strict=True)))

    sliced = list(map(slices_of, sides))
    largest = sorted(sliced[0], key=lambda tag: -len(sliced[0][tag]))[:MAX_SLICES]
    slices = {tag: compared(*(_with_enough_clusters(side[tag]) for side in sliced)) for tag in sorted(largest)}
    return ModeTable(**dict(compared(*sides)), unscored_tasks=len(unscored), slices=slices)


def _with_enough_clusters(results: Sequence[TaskResult]) -> Sequence[TaskResult]:
    """As in the gate, a slice from too few source groups is resampled by task."""
    if len({result.cluster for result in results}) >= fewest_clusters():
        return results
    return [result.model_copy(update={"cluster": result.task_id}) for result in results]


def _compare_modes(adaptive: Sequence[TaskResult], forced: Forced) -> ModeComparison:
    oracle_modes = _best_modes(forced, lambda result: result.task_id)
    oracle = _results_in(oracle_modes, forced)
    by_slice = _results_in(_best_modes(forced, lambda result: frozenset(result.tags)), forced)
    best_mode = _best_modes(forced, lambda _: None)[0]

    bootstrap = PairedBootstrap(adaptive, [*forced.values(), oracle])
    *changes, against_oracle = (_trusted(bootstrap.change(index)) for index in range(len(forced) + 1))
    against_forced = dict(zip(forced, changes, strict=True))
    # The difference from the best mode is the least of the differences. It is above the least of their lower bounds if
    # the truly best mode's bound holds, and below the least of their upper bounds if all of those hold.
    for_all = 1 - (1 - CONFIDENCE) / len(forced)
    low = min(change.accuracy.interval[0] for change in changes)
    high = min(bootstrap.difference(index, for_all).interval[1] for index in range(len(forced)))

    solved = {result.task_id for result in oracle if result.correct}
    choices = [(result, mode) for result, mode in zip(adaptive, oracle_modes, strict=True) if result.task_id in solved]
    by_mode = {mode: _agreement([choice for choice in choices if choice[1] is mode]) for mode in forced}
    return ModeComparison(
        tasks=distinct_tasks(adaptive),
        adaptive=measure(adaptive),
        forced={mode: measure(results) for mode, results in forced.items()},
        oracle=measure(oracle),
        best_by_slice=measure(by_slice) if len({frozenset(result.tags) for result in adaptive}) > 1 else None,
        against_forced=against_forced,
        against_oracle=against_oracle,
        best_mode=best_mode,
        against_best=against_forced[best_mode].accuracy.model_copy(update={"interval": (low, high)}),
        agreement=_agreement(choices),
        agreement_by_mode={mode: rate for mode, rate in by_mode.items() if rate},
    )


def _best_modes(forced: Forced, group_of: Callable[[TaskResult], Hashable]) -> list[Mode]:
    """For each episode, the mode that was right most often on its group, and the cheapest of those."""
    merits: dict[Hashable, dict[Mode, tuple[int, float]]] = defaultdict(dict)
    for mode, results in forced.items():
        for result in results:
            passes, saving = merits[group_of(result)].get(mode, (0, 0.0))
            merits[group_of(result)][mode] = passes + result.correct, saving - result.usage.cost
    best = {group: max(by_mode, key=by_mode.__getitem__) for group, by_mode in merits.items()}
    return [best[group_of(result)] for result in next(iter(forced.values()))]


def _results_in(modes: Sequence[Mode], forced: Forced) -> list[TaskResult]:
    return [forced[mode][index] for index, mode in enumerate(modes)]


def _trusted(change: Change) -> Change:
    """So few source groups say nothing of how cost varies."""
    return change.model_copy(update={"cost_change_interval": None}) if change.clusters < fewest_clusters() else change


def _agreement(choices: Sequence[tuple[TaskResult, Mode]]) -> Rate | None:
    by_task: dict[tuple[str, str], list[bool]] = defaultdict(list)
    for result, mode in choices:
        by_task[result.cluster, result.task_id].append(result.mode is mode)
    return rate_of([(cluster, fmean(agreed)) for (cluster, _), agreed in by_task.items()])
