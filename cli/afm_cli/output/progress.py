"""A run's progress on stderr: a bar at a terminal, and now and then a line in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console

from afm.text.control_codes import printable
from afm_cli.output.terminal import print_stderr
from afm_trainers.core.run import StageResult

_LOG_EVERY_SECONDS = 10


class TerminalProgress:
    def __init__(self, bars: rich.progress.Progress) -> None:
        self._bars = bars
        self._bar = bars.add_task("", visible=False, note="")
        self._stage = ""
        self._last_line = 0.0

    def start(self, stage: str) -> None:
        self._stage, self._last_line = stage, time.monotonic()
        self._bars.remove_task(self._bar)
        self._bar = self._bars.add_task(stage, total=None, note="")
        if not self._bars.console.is_terminal:
            self.say(f"{stage}: started")

    def update(self, done: int, total: int | None, note: str = "") -> None:
        if done == 1:
            self._bars.reset(self._bar, note=note)
        self._bars.update(self._bar, completed=done, total=total, note=note)
        if not self._bars.console.is_terminal and time.monotonic() - self._last_line > _LOG_EVERY_SECONDS:
            self._last_line = time.monotonic()
            self.say(f"{self._stage}: {done:,}{f'/{total:,}' if total else ''} {note}".rstrip())

    def say(self, message: str) -> None:
        if self._bars.console.is_terminal:  # Above the bar.
            self._bars.console.print(printable(message), markup=False, highlight=False, emoji=False, soft_wrap=True)
        else:
            print_stderr(message)

    def finish(self, stage: str, result: StageResult, reused: bool) -> None:
        self._bars.update(self._bar, visible=False)
        self.say(f"{stage}: {'already done' if reused else f'done in {result.seconds:.0f} s'}, {result.headline}")


@contextmanager
def terminal_progress() -> Iterator[TerminalProgress]:
    console = Console(stderr=True)
    columns = (
        rich.progress.TextColumn("{task.description}"),
        rich.progress.BarColumn(bar_width=24),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(),
        rich.progress.TextColumn("{task.fields[note]}", markup=False),
    )
    with rich.progress.Progress(
        *columns,
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=2,
        disable=not console.is_terminal,
    ) as bars:
        yield TerminalProgress(bars)
