"""Route-then-align: which mode a task is taught in, and whether it is too easy to need teaching."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from afm.core.teacher_run import TeacherRun
from afm.core.trajectory import Mode, Verdict


@dataclass(frozen=True)
class ModeRoute:
    mode: Mode
    """The most accurate, and the cheapest among equals."""
    tries: int
    solved: int

    @property
    def is_always_solved(self) -> bool:
        """One sample says nothing of difficulty."""
        return self.solved == self.tries > 1


def route_of(runs: Sequence[TeacherRun]) -> ModeRoute:
    outcomes = {mode: [run.verdict is Verdict.CORRECT for run in runs if run.mode is mode] for mode in Mode}
    best = max((mode for mode in Mode if outcomes[mode]), key=lambda mode: fmean(outcomes[mode]))
    return ModeRoute(best, len(outcomes[best]), sum(outcomes[best]))
