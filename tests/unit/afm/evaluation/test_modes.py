import numpy as np
import pytest

from afm.core.cost import Usage
from afm.core.errors import InvalidInput
from afm.core.trajectory import Mode
from afm.evaluation import intervals
from afm.evaluation.comparison import compare
from afm.evaluation.cost_plot import cost_plots
from afm.evaluation.metrics import TaskResult, measure, summarise
from afm.evaluation.modes import MAX_SLICES, mode_table
from afm_trainers.evaluation.mode_tables import mode_tables

COSTS = {Mode.INSTANT: 1.0, Mode.REASONING: 4.0, Mode.AGENTIC: 2.0}
VERDICTS = {"+": "correct", "-": "wrong", "?": "unscored"}


def result(task, mode, mark, tags=(), cluster=None, cost=None):
    usage = Usage(cost=COSTS.get(mode, 1.0) if cost is None else cost)
    fields = {"stop_reason": "answered", "well_formed": True, "usage": usage, "tags": tags, "mode": mode}
    return TaskResult(task_id=f"{task:04}", cluster=str(cluster or f"t{task}"), verdict=VERDICTS[mark], **fields)


def table_of(*tasks, modes=tuple(Mode)):
    """A task is the mode that was chosen, the samples' marks when adaptive and in each mode, and then any tags."""
    adaptive, forced = [], {mode: [] for mode in modes}
    for number, (chosen, marks, *tags) in enumerate(tasks):
        for side, mode, own in zip([adaptive, *forced.values()], [chosen, *modes], marks.split(), strict=True):
            side += [result(number, mode, mark, tags) for mark in own]
    return mode_table(adaptive, forced)


def test_the_oracle_takes_the_cheapest_right_mode_and_the_cheapest_of_all_where_none_is():
    table = table_of(
        (Mode.INSTANT, "+ + + +"),
        (Mode.REASONING, "+ - + +"),
        (Mode.REASONING, "- - + -"),
        (Mode.AGENTIC, "+ - - -"),
        (None, "- + - -"),
        (Mode.INSTANT, "+ + ? +"),
    )
    assert (table.tasks, table.unscored_tasks, table.best_by_slice) == (5, 1, None)
    assert (table.oracle.accuracy, table.oracle.cost_of_pass) == (4 / 5, (1 + 2 + 4 + 1 + 1) / 4)
    assert (table.agreement.tasks, table.agreement.value) == (4, 0.5)
    by_mode = {mode: (rate.tasks, rate.value) for mode, rate in table.agreement_by_mode.items()}
    assert by_mode == {"instant": (2, 0.5), "reasoning": (1, 1), "agentic": (1, 0)}
    assert (table.best_mode, table.against_best.value) == ("reasoning", 0)
    assert table.against_forced[Mode.AGENTIC].cost_change == pytest.approx((12 / 3) / (10 / 2) - 1)
    assert table.against_forced[Mode.AGENTIC].cost_change_interval is None  # Five tasks are too few.
    assert mode_tables("m", table)[0].notes[-1].endswith("is unscored: 1.")


def test_with_several_samples_and_two_modes_the_oracle_takes_the_one_that_is_right_most_often():
    modes = Mode.INSTANT, Mode.AGENTIC
    table = table_of((Mode.AGENTIC, "+++ +-- ++-"), (Mode.AGENTIC, "+++ ++- -++"), modes=modes)
    assert (table.oracle.accuracy, table.oracle.mode_share[Mode.AGENTIC]) == (4 / 6, 0.5)
    assert (table.tasks, table.agreement.tasks, table.agreement.value) == (2, 2, 0.5)
    assert table_of((Mode.INSTANT, "+ +"), modes=modes[:1]) is table_of((Mode.INSTANT, "+ + + ?")) is None
    with pytest.raises(InvalidInput, match="same tasks"):
        mode_table([result(1, None, "+")], {mode: [result(2, mode, "+")] for mode in modes})


def test_each_slice_has_its_best_mode_and_its_changes_are_those_of_a_paired_comparison():
    facts = [(Mode.INSTANT, "+ + + -", "fact")] * 9 + [(Mode.INSTANT, "- - - +", "fact")]
    searches = [(Mode.AGENTIC, "+ - - +", "search")] * 7 + [(Mode.INSTANT, "- - + -", "search")] * 3
    table = table_of(*facts, *searches)
    assert {tag: part.best_mode for tag, part in table.slices.items()} == {"fact": "instant", "search": "agentic"}
    assert (table.best_mode, table.best_by_slice.accuracy, table.oracle.accuracy) == ("reasoning", 16 / 20, 1)

    tasks = list(enumerate(facts + searches))
    adaptive = [result(number, chosen, marks[0]) for number, (chosen, marks, _) in tasks]
    agentic = [result(number, Mode.AGENTIC, marks[-1]) for number, (_, marks, _) in tasks]
    assert table.against_forced[Mode.AGENTIC].model_dump() == compare(adaptive, agentic).model_dump(exclude={"slices"})
    rows = {(part.title, row[0]): row[1:] for part in mode_tables("m", table) for row in part.rows}
    assert rows["Adaptive m against each mode, paired on 20 tasks", "forced agentic"][1].startswith("-66.2% (-")
    assert rows["Routing of m, by slice", "search"][:4] == ["10", "30%", "0%", "70%"]


def test_only_the_largest_slices_are_tabled():
    table = table_of(*((Mode.INSTANT, "+ + + +", f"one {number}", "zz") for number in range(MAX_SLICES + 1)))
    assert (len(table.slices), table.slices["zz"].tasks) == (MAX_SLICES, MAX_SLICES + 1)


def test_a_mode_that_is_never_right_is_plotted_apart_and_every_mark_is_inside_the_plot():
    table = table_of(*[(Mode.REASONING, "+ - + -", "a")] * 30, (Mode.AGENTIC, "- - - +", "b"))
    summary = summarise([result(0, Mode.INSTANT, "+")])
    plots = cost_plots({"sft": summary, "rl": summary, "rl_greedy": summary}, {"rl": table})
    marks = {(mark.model, mark.label): mark for mark in plots.overall.marks}
    assert (plots.models, [plot.title for plot in plots.slices]) == (("sft", "rl"), ["a", "b"])
    assert plots.overall.x_ticks[-1] == (marks[1, "forced instant"].x, "none right")
    assert marks[0, "adaptive"].x < marks[1, "adaptive"].x < marks[1, "forced agentic"].x < marks[1, "forced instant"].x
    assert marks[1, "oracle"].y < marks[1, "adaptive"].y < marks[1, "forced agentic"].y
    for mark in (mark for plot in (plots.overall, *plots.slices) for mark in plot.marks):
        assert 0 < mark.x_interval[0] <= mark.x <= mark.x_interval[1] < 400
        assert 0 < mark.y_interval[1] <= mark.y <= mark.y_interval[0] < 260
    assert cost_plots({"base": summary}, {}) is None


def simulated(random, clusters, size, accuracies):
    """A cluster's tasks share a difficulty and a length. Each side's mean accuracy and cost are as given."""
    sides = [[] for _ in accuracies]
    for cluster in range(1, clusters + 1):
        ease, length = random.uniform(0.2, 1.8), random.gamma(6, 1 / 6)
        for task in range(cluster * size, (cluster + 1) * size):
            for side, mode, accuracy in zip(sides, [None, *Mode], accuracies, strict=True):
                mark = "+" if random.random() < accuracy * ease else "-"
                cost = COSTS.get(mode, 1.0) * length * random.gamma(3, 1 / 3)
                side.append(result(task, mode, mark, cluster=cluster, cost=cost))
    return sides[0], dict(zip(Mode, sides[1:], strict=True))


def test_the_intervals_cover_the_truth_on_clustered_tasks_even_where_two_modes_tie_for_best(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 500)
    random, covered = np.random.default_rng(0), []
    for _ in range(100):
        table = mode_table(*simulated(random, 20, 4, [0.45, 0.1, 0.4, 0.4]))
        truths = [
            (0.45 - 0.4, table.against_best.interval),
            (1 / 0.45, table.adaptive.cost_of_pass_interval),
            ((1 / 0.45) / (4 / 0.4) - 1, table.against_forced[Mode.REASONING].cost_change_interval),
        ]
        covered.append([low <= truth <= high for truth, (low, high) in truths])
    assert np.mean(covered, axis=0).min() >= 0.9


def test_the_cost_of_pass_keeps_an_interval_when_every_answer_is_right_at_one_price():
    metrics = measure([result(task, Mode.INSTANT, "+") for task in range(10)])
    assert metrics.cost_of_pass_interval == pytest.approx((1, 1 / metrics.accuracy_interval[0]))
    assert measure([result(task, Mode.INSTANT, "-") for task in range(10)]).cost_of_pass_interval is None
