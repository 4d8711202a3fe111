"""An evaluation's metrics. This is the format of its report.json."""

from collections.abc import Sequence
from typing import Literal

from afm.core.records import Record
from afm.core.tasks import Task
from afm.core.trajectory import Mode
from afm.evaluation.comparison import Comparison, compare
from afm.evaluation.metrics import Metrics, MetricsSummary, TaskResult, measure, summarise
from afm.evaluation.modes import ModeTable, mode_table
from afm.evaluation.pass_at_k import Rate, accuracy_of_picks, pass_at
from afm.ports.reward import Selection
from afm_trainers.core.scoring import scorer_names
from afm_trainers.evaluation.evaluator import ModeSamples


class ModelReport(Record):
    model: str
    adaptive: MetricsSummary
    """Its accuracy is avg@k. Its counts are of episodes."""
    by_chosen_mode: dict[Mode, Metrics]
    forced: dict[Mode, MetricsSummary]
    not_measured: tuple[Mode, ...] = ()
    """The modes that its provider cannot force."""
    modes: ModeTable | None = None
    """None unless two modes were forced."""
    pass_at: dict[int, Rate]
    vote: Rate | None
    best_of_n: Rate | None


class TaskDifference(Record):
    task_id: str
    correct: tuple[int, int]
    """How many correct samples each model had."""


class EvaluationReport(Record):
    version: Literal[1] = 1
    name: str
    verifier: str
    """Where the tasks have several, all their names."""
    tasks: int
    samples: int
    models: list[ModelReport]
    comparison: Comparison | None
    """The first model against the second."""
    differences: list[TaskDifference]

    @classmethod
    def of(
        cls, name: str, verifier: str, tasks: Sequence[Task], all_series: Sequence[ModeSamples]
    ) -> "EvaluationReport":
        adaptive = [series for series in all_series if series.forced_mode is None]
        is_pair = len(adaptive) == 2
        return cls(
            name=name,
            verifier=scorer_names(tasks, verifier),
            tasks=len(tasks),
            samples=len(adaptive[0].samples[0]),
            models=[_model_report(series, all_series) for series in adaptive],
            comparison=compare(*map(_results, adaptive)) if is_pair else None,
            differences=_differences(tasks, *adaptive) if is_pair else [],
        )

    @property
    def spoilt_by_outages(self) -> bool:
        return any(
            summary.spoilt_by_outages for model in self.models for summary in (model.adaptive, *model.forced.values())
        )


def _results(series: ModeSamples) -> list[TaskResult]:
    return [sample.result for samples in series.samples for sample in samples]


def _model_report(adaptive: ModeSamples, all_series: Sequence[ModeSamples]) -> ModelReport:
    results, by_task = _results(adaptive), [[sample.result for sample in samples] for samples in adaptive.samples]
    count = len(by_task[0])
    chosen = {mode: [result for result in results if result.mode is mode] for mode in Mode}
    passes = {k: pass_at(k, by_task) for k in sorted({count, *(2**power for power in range(count.bit_length()))})}
    picked = {selection: accuracy_of_picks(by_task, picks) for selection, picks in adaptive.picks.items()}
    own = [series for series in all_series if series.model is adaptive.model]
    forced = {series.forced_mode: _results(series) for series in own if series.forced_mode}
    return ModelReport(
        model=adaptive.model.name,
        adaptive=summarise(results),
        by_chosen_mode={mode: measure(part) for mode, part in chosen.items() if part},
        forced={mode: summarise(part) for mode, part in forced.items() if part},
        not_measured=tuple(mode for mode, part in forced.items() if not part),
        modes=mode_table(results, {mode: part for mode, part in forced.items() if part}),
        pass_at={k: rate for k, rate in passes.items() if rate},
        vote=picked.get(Selection.VOTE),
        best_of_n=picked.get(Selection.JUDGE),
    )


def _differences(tasks: Sequence[Task], first: ModeSamples, second: ModeSamples) -> list[TaskDifference]:
    """The first model's largest losses come first."""
    differences = []
    for task, ours, theirs in zip(tasks, first.samples, second.samples, strict=True):
        mine, other = (sum(sample.result.correct for sample in samples) for samples in (ours, theirs))
        if mine != other and all(sample.result.scored for sample in (*ours, *theirs)):
            differences.append(TaskDifference(task_id=task.id, correct=(mine, other)))
    return sorted(differences, key=lambda difference: difference.correct[0] - difference.correct[1])
