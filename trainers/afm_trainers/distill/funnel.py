"""The filter report of a distillation: how many teacher runs each filter dropped, and each run's outcome."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pyarrow as pa

from afm.core.cost import Usage
from afm.core.records import Record
from afm.core.teacher_run import StepKind, TeacherRun
from afm.core.trajectory import Mode
from afm.text.control_codes import report_json
from afm_trainers.data.parquet import Row, table_rows, table_writer
from afm_trainers.distill.filters import FUNNEL_STAGES, SETTINGS_BY_REASON, DropReason, FunnelStage

FUNNEL_FILE = "funnel.json"

_RUNS_FILE = "runs.parquet"
_COLUMNS = ("id", "origin", "task_id", "mode", "dropped_at", "reason", "detail", "run_json")


class StageCount(Record):
    stage: FunnelStage
    entered: int
    dropped: dict[str, int]
    """By reason."""


class Funnel(Record):
    version: Literal[1] = 1
    runs: int
    stages: tuple[StageCount, ...]
    kept: int
    self_corrected: int
    rows: int
    """More than `kept` where self-corrected runs are repeated, or a program's run has several conversations."""
    modes: dict[Mode, int]
    with_stock_sentences: int
    solved_tries: dict[int, int]
    """How many tasks their best mode solved so many times."""
    usage: dict[str, Usage]
    """By role, over the runs that were made here."""
    team_tokens_per_task: float | None
    """Read and written by all roles in one kept run, its review aside."""

    def table(self) -> list[tuple[str, str, str, str]]:
        """Each stage, the runs that entered it, those that it dropped, and why."""
        return [
            (
                count.stage,
                f"{count.entered:,}",
                f"{sum(count.dropped.values()):,}",
                ", ".join(f"{reason} {runs:,}" for reason, runs in count.dropped.items()),
            )
            for count in self.stages
        ]

    def settings_that_dropped(self) -> list[str]:
        """A sentence for each setting that kept runs out."""
        return [
            f"{runs:,} dropped as {reason}: the setting is {SETTINGS_BY_REASON[reason]}."
            for count in self.stages
            for reason, runs in count.dropped.items()
            if reason in SETTINGS_BY_REASON
        ]

    @classmethod
    def load(cls, folder: Path) -> "Funnel":
        return cls.model_validate_json((folder / FUNNEL_FILE).read_bytes())


@dataclass(frozen=True)
class TeacherRunOutcome:
    id: str
    origin: str
    task_id: str
    mode: str
    dropped_at: str
    """Blank if the run was kept."""
    reason: str
    detail: str
    run_json: str


def outcomes_in(folder: Path) -> Iterator[TeacherRunOutcome]:
    return (TeacherRunOutcome(**row) for row in table_rows(folder / _RUNS_FILE))


class FunnelBuilder:
    def __init__(self, add_row: Callable[[Row, int], None]) -> None:
        self.solved_tries: Counter[int] = Counter()
        self._add_row = add_row
        self._dropped: dict[FunnelStage, Counter[str]] = {stage: Counter() for stage in FUNNEL_STAGES}
        self._modes: Counter[Mode] = Counter()
        self._usage: dict[str, Counter[str]] = defaultdict(Counter)
        self._rows = self._corrected = self._with_stock_sentences = self._tokens = self._runs_with_tokens = 0

    def spend(self, run: TeacherRun) -> None:
        for step in run.steps:
            self._usage[step.agent].update(vars(step.usage))

    def drop(self, run: TeacherRun, drop: DropReason) -> None:
        self._dropped[drop.stage][drop.reason] += 1
        self._write(run, drop.stage, drop.reason, drop.detail)

    def keep(self, run: TeacherRun, mode: Mode, repeats: int, stock_sentences: int, rows: int = 1) -> None:
        tokens = sum(
            step.usage.input_tokens + step.usage.output_tokens for step in run.steps if step.act != StepKind.REVIEW
        )
        self._modes[mode] += 1
        self._rows += rows * repeats
        self._corrected += repeats > 1
        self._with_stock_sentences += bool(stock_sentences)
        self._tokens += tokens
        self._runs_with_tokens += bool(tokens)
        self._write(run, "", "self_corrected" if repeats > 1 else "", "")

    def funnel(self) -> Funnel:
        kept = self._modes.total()
        entered = runs = kept + sum(dropped.total() for dropped in self._dropped.values())
        stages = []
        for stage, dropped in self._dropped.items():
            stages.append(StageCount(stage=stage, entered=entered, dropped=dict(dropped.most_common())))
            entered -= dropped.total()
        return Funnel(
            runs=runs,
            stages=tuple(stages),
            kept=kept,
            self_corrected=self._corrected,
            rows=self._rows,
            modes=dict(self._modes),
            with_stock_sentences=self._with_stock_sentences,
            solved_tries=dict(sorted(self.solved_tries.items())),
            usage={role: Usage.model_validate(dict(usage)) for role, usage in self._usage.items()},
            team_tokens_per_task=self._tokens / self._runs_with_tokens if self._runs_with_tokens else None,
        )

    def _write(self, run: TeacherRun, *outcome: str) -> None:
        values = (run.id, run.origin, run.task_id, run.mode, *outcome, run.model_dump_json(exclude_defaults=True))
        self._add_row(dict(zip(_COLUMNS, values, strict=True)), len(values[-1]))


@contextmanager
def building_funnel(folder: Path) -> Iterator[FunnelBuilder]:
    with table_writer(folder / _RUNS_FILE, pa.schema([(name, pa.string()) for name in _COLUMNS])) as add_row:
        funnel_builder = FunnelBuilder(add_row)
        yield funnel_builder
    (folder / FUNNEL_FILE).write_text(report_json(funnel_builder.funnel()), encoding="utf-8")
