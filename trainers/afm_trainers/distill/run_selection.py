"""Takes each teacher run through the filters, conversion, deduplication and routing, and keeps those that pass."""

import random
from collections import Counter
from collections.abc import Callable, Sequence

from afm.agent.toolbox import Toolbox
from afm.core.habits import BUILT_IN_TOOLS, NATIVE, Habits
from afm.core.memory import RECALL
from afm.core.records import seed_of
from afm.core.tasks import wording_of
from afm.core.teacher_run import TeacherRun, ToolExchange
from afm.core.trajectory import StopReason, ToolCall, Trajectory
from afm.recipe.distill import FiltersSpec, RoutingSpec
from afm_trainers.data.datasets import asked_in
from afm_trainers.distill.conversations import is_kept_as_logged, tools_of
from afm_trainers.distill.conversion import Unconvertible, convert, rows_of
from afm_trainers.distill.filters import DropReason, reason_to_drop, repeats_of
from afm_trainers.distill.funnel import FunnelBuilder
from afm_trainers.distill.routing import ModeRoute, route_of

_Converted = tuple[Trajectory, int]


class RunSelector:
    """Every draw follows from the seed and the run or question, so none depends on the order of the runs."""

    def __init__(
        self,
        habits: Habits,
        tools: Toolbox,
        filters_for: Callable[[TeacherRun], FiltersSpec],
        routing: RoutingSpec,
        seed: int,
        funnel_builder: FunnelBuilder,
        keep: Callable[[Trajectory], None],
    ) -> None:
        self._habits = habits
        self._tools = tools
        self._filters_for = filters_for
        self._routing = routing
        self._seed = seed
        self._funnel_builder = funnel_builder
        self._keep = keep
        self._texts: dict[int, str] = {}
        self._questions: Counter[int] = Counter()

    async def add_samples(self, runs: Sequence[TeacherRun]) -> None:
        """Takes all the teacher's runs on one task. Only a mode that has a usable run can be the task's."""
        for run in runs:
            self._funnel_builder.spend(run)
        if runs[-1].stop_reason is StopReason.OUTAGE:  # Samples that were cut short cannot say which mode is best.
            for run in runs:
                self._funnel_builder.drop(run, DropReason("teacher", "outage", runs[-1].stop_detail))
            return
        outcomes = [await self._filter_and_convert(run) for run in runs]
        usable = {run.mode for run, outcome in zip(runs, outcomes, strict=True) if not isinstance(outcome, DropReason)}
        route = route_of([run for run in runs if run.mode in usable] or runs)
        self._funnel_builder.solved_tries[route.solved] += 1
        for run, outcome in zip(runs, outcomes, strict=True):
            self._record_outcome(run, outcome, route)

    async def add(self, run: TeacherRun) -> None:
        self._record_outcome(run, await self._filter_and_convert(run), None)

    async def _filter_and_convert(self, run: TeacherRun) -> _Converted | DropReason:
        as_logged = is_kept_as_logged(run, self._habits)
        if drop := reason_to_drop(run, self._filters_for(run), random.Random(seed_of(self._seed, run.id)), as_logged):
            return drop
        for made in () if as_logged else self._calls_of_offered_tools(run):
            if error := self._tools.check(ToolCall(name=made.tool, arguments_json=made.arguments_json)).error:
                reason = "bad_call" if made.tool in self._habits.tools.offered else "tool_not_offered"
                return DropReason("conversion", reason, f"{made.tool}: {error}")
        try:
            return await convert(run, self._habits)
        except Unconvertible as refusal:
            return DropReason("conversion", *refusal.args)

    def _calls_of_offered_tools(self, run: TeacherRun) -> list[ToolExchange]:
        """The others are of a log's own tools, which in `native` the log need not describe."""
        if self._habits.dialect == NATIVE and not run.is_folded:
            return [made for made in run.exchanges if made.tool in (*BUILT_IN_TOOLS, *self._habits.tools.offered)]
        described = {tool.name for tool in tools_of(run, self._habits)}
        return [made for made in run.exchanges if made.tool not in described]

    def _record_outcome(self, run: TeacherRun, outcome: _Converted | DropReason, route: ModeRoute | None) -> None:
        if drop := outcome if isinstance(outcome, DropReason) else self._admit(run, *outcome, route):
            self._funnel_builder.drop(run, drop)

    def _admit(
        self, run: TeacherRun, trajectory: Trajectory, stock_sentences: int, route: ModeRoute | None
    ) -> DropReason | None:
        recalls = run.task_id and RECALL in self._habits.tools.built_in  # Two tasks may differ only in their notes.
        wording = run.task_id if run.environment or run.conversations or recalls else wording_of(asked_in(trajectory))
        question, text = hash(wording), hash((wording, trajectory.text or _said_in(trajectory)))
        if text in self._texts:
            return DropReason("duplicates", "same_text", f"As run {self._texts[text]}.")
        if route and (drop := self._off_route(run, route, wording)):
            return drop
        is_capped = route or self._habits.dialect != NATIVE or "runs_per_task" in self._routing.model_fields_set
        if is_capped and self._questions[question] >= self._routing.runs_per_task:
            return DropReason("routing", "enough_runs")
        self._texts[text] = run.id
        self._questions[question] += 1
        repeats, rows = repeats_of(run, self._filters_for(run)), rows_of(trajectory, run)
        self._funnel_builder.keep(run, trajectory.mode or run.mode, repeats, stock_sentences, len(rows))
        for row in rows * repeats:
            self._keep(row)
        return None

    def _off_route(self, run: TeacherRun, route: ModeRoute, wording: str) -> DropReason | None:
        if run.mode is not route.mode:
            return DropReason(
                "routing", "other_mode", f"The {route.mode} teacher solved {route.solved} of {route.tries}."
            )
        draw = random.Random(seed_of(self._seed, wording)).random() if route.is_always_solved else -1
        return DropReason("routing", "always_solved") if draw >= self._routing.always_solved_share else None


def _said_in(trajectory: Trajectory) -> object:
    """Without the calls' ids, which differ each time."""
    return trajectory.tools, tuple(
        (one.role, one.content, one.reasoning, *((call.name, call.arguments_json) for call in one.tool_calls))
        for one in trajectory.messages
    )
