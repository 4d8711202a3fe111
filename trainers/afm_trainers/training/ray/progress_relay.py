"""Carries progress and metrics from rank 0 to the stage's command, and a request to stop the other way."""

from typing import Any

from afm.telemetry.metrics import Reading

Call = tuple[str, tuple[Any, ...]]
"""A method of ProgressReporter, and its arguments."""

EXCHANGE_SECONDS = 0.2


class ProgressRelay:
    """An actor, which outlives the ranks."""

    def __init__(self) -> None:
        self._calls: list[Call] = []
        self._readings: list[Reading] = []
        self._stop = False
        self._started = False

    def start(self) -> None:
        if self._started:
            self._calls.append(("say", ("A worker was lost, so all were started again.",)))
        self._started = True

    def has_started(self) -> bool:
        return self._started

    def post(self, calls: list[Call], readings: list[Reading]) -> bool:
        self._calls += calls
        self._readings += readings
        return self._stop

    def collect(self, stop: bool) -> tuple[list[Call], list[Reading]]:
        self._stop = stop
        collected, self._calls, self._readings = (self._calls, self._readings), [], []
        return collected


class RelayedProgress:
    """A stage only updates and says. Its start and finish are shown by the runner."""

    def __init__(self) -> None:
        self._calls: list[Call] = []

    def update(self, done: int, total: int | None, note: str = "") -> None:
        self._calls.append(("update", (done, total, note)))

    def say(self, message: str) -> None:
        self._calls.append(("say", (message,)))

    def take(self) -> list[Call]:
        calls, self._calls = self._calls, []
        return calls
