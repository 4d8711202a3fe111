"""Which tasks and rollouts RL samples, with a made-up policy in place of a model."""

import json
import random
from collections import Counter
from itertools import chain, count

import pytest

from afm.core.errors import InvalidInput
from afm.core.records import seed_of
from afm.core.tasks import Task
from afm.core.trajectory import Author, Mode, Segment, StopReason, Trajectory, Verdict
from afm.recipe.agent import AgentSpec
from afm.recipe.loading import validate_strictly
from afm.recipe.rl import RlSpec
from afm_trainers.rl.advantages import RolloutGroup
from afm_trainers.rl.batches import BatchSampler
from afm_trainers.rl.metrics import batch_metrics
from afm_trainers.rl.queries import Queries

INSTANT, REASONING, AGENTIC = Mode
HABITS = AgentSpec().habits()
TOKENS = (Segment(author=Author.MODEL, token_ids=[1, 2], logprobs=[-1, -1]),)


def tasks_of(**counts):
    return [Task(id=f"{tag}/{n}", question="?", tags=[tag]) for tag, size in counts.items() for n in range(size)]


def rollout(score, forced_mode=None, mode=REASONING, task_id=""):
    return Trajectory(
        task_id=task_id,
        forced_mode=forced_mode,
        mode=forced_mode or mode,
        verdict={None: Verdict.UNSCORED, 0: Verdict.WRONG, 1: Verdict.CORRECT}[score],
        score=score or 0,
        well_formed=True,
        stop_reason=StopReason.ANSWERED,
        segments=TOKENS,
    )


def one_in_five_teaches(request):
    return 0.5 if int(request.task.id.partition("/")[2]) % 5 == 0 else 1


def sampler_of(tasks, pass_rate=one_in_five_teaches, known_to_teach=(), **settings):
    """A pass rate of None is an outage."""

    async def run_rollouts(requests):
        rates = map(pass_rate, requests)
        return [
            rollout(rate and int(one.seed % 1000 < 1000 * rate), one.forced_mode, task_id=one.task.id)
            for one, rate in zip(requests, rates, strict=True)
        ]

    spec = validate_strictly(RlSpec, {"algorithm": "grpo", "queriesPerStep": 8} | settings)
    return BatchSampler(spec, Queries(tasks, spec, 0, None, known_to_teach), run_rollouts, seed_of, HABITS)


async def batches_of(sampler, last, first=1):
    return [batch async for batch in sampler.stream(range(first, last + 1))]


def ids_in(batches):
    return [group.rollouts[0].task_id for batch in batches for group in batch.drawn]


def total(name, batches):
    return sum(batch_metrics(batch)[name] for batch in batches)


@pytest.mark.parametrize("settings", [{}, {"curriculum": {"repeatShare": 0, "retryShare": 1}}])
async def test_uniform_drawing_gives_the_order_of_saved_runs(settings):
    tasks, rng = tasks_of(a=7, b=5), random.Random(0)

    def epochs(pool):
        return chain.from_iterable(rng.sample(pool, len(pool)) for _ in count())

    streams = [epochs(tasks[:7]), epochs(tasks[7:])]
    expected = [next(rng.choices(streams, [3, 1])[0]).id for _ in range(40)]
    batches = await batches_of(sampler_of(tasks, mix={"b": 1, "a": 3}, **settings), 5)
    assert ids_in(batches) == expected
    assert bool(batches[0].results) == bool(settings)


async def test_more_groups_teach_in_a_run_that_sees_few_of_the_tasks_and_probes_save_tokens():
    uniform, tracked, probed = [
        await batches_of(sampler_of(tasks_of(a=2000), curriculum=curriculum), 30)
        for curriculum in (None, {}, {"probeRollouts": 3})
    ]
    assert total("teaching_group_share", uniform) / 30 == pytest.approx(0.2, abs=0.07)
    assert total("teaching_group_share", tracked) / 30 == pytest.approx(0.3 + 0.7 * 0.2, abs=0.08)
    assert total("sampled_tokens", uniform) == total("sampled_tokens", tracked) == 30 * 8 * 8 * 2
    assert total("sampled_tokens", probed) < 0.7 * total("sampled_tokens", tracked)
    assert total("teaching_group_share", probed) > 0.8 * total("teaching_group_share", tracked)


@pytest.mark.parametrize(("mix", "least", "most"), [({"dull": 1, "rich": 1}, 0.45, 0.55), ({}, 0.12, 0.3)])
async def test_a_slice_that_teaches_nothing_keeps_its_share_of_a_mix_and_some_share_without_one(mix, least, most):
    sampler = sampler_of(
        tasks_of(dull=1000, rich=1000), lambda one: 0.5 if "rich" in one.task.tags else 0, mix=mix, curriculum={}
    )
    drawn = ids_in(await batches_of(sampler, 50))
    assert least < sum(task.startswith("dull") for task in drawn) / len(drawn) < most


async def test_a_task_that_stopped_teaching_is_drawn_less_and_is_found_again():
    rates = {"a/0": 1}
    sampler = sampler_of(tasks_of(a=5), lambda one: rates.get(one.task.id, 0.5), curriculum={}, queriesPerStep=4)
    before = Counter(ids_in(await batches_of(sampler, 50)))
    rates.clear()
    after = Counter(ids_in(await batches_of(sampler, 100, first=51)))
    assert 3 < before["a/0"] < 0.4 * before["a/1"]
    assert after["a/0"] > 0.6 * after["a/1"]


async def test_outages_say_nothing_of_a_task_and_stop_no_group():
    sampler = sampler_of(
        tasks_of(a=10), lambda one: None if one.task.id == "a/0" else 0.5, curriculum={"probeRollouts": 2}
    )
    batches = await batches_of(sampler, 25)
    assert Counter(ids_in(batches))["a/0"] == pytest.approx(20, abs=5)
    unscored = [group for batch in batches for group in batch.drawn if group.rollouts[0].task_id == "a/0"]
    assert {len(group.rollouts) for group in unscored} == {8}


async def test_a_task_that_taught_in_the_first_pass_needs_no_probe():
    sizes = {}
    for known in ((), {"a/0"}):
        sampler = sampler_of(tasks_of(a=1), lambda _: 1, known, curriculum={"probeRollouts": 2}, queriesPerStep=1)
        sizes[bool(known)] = [len(batch.rollouts) for batch in await batches_of(sampler, 2)]
    assert sizes == {False: [2, 2], True: [8, 2]}


def instant_fails_on_hard_tasks(request):
    return 0 if request.forced_mode is INSTANT and "hard" in request.task.tags else 0.6


async def test_a_mode_is_sampled_less_only_where_it_fails_also_on_tasks_never_seen():
    sampler = sampler_of(
        tasks_of(easy=500, hard=500), instant_fails_on_hard_tasks, algorithm="apo", apo={"failingModeShare": 0.25}
    )
    batches = await batches_of(sampler, 30)
    sizes = Counter((one.rollouts[0].task_id[:4], len(one.rollouts)) for batch in batches for one in batch.drawn)
    assert set(sizes) == {("easy", 12), ("hard", 12), ("hard", 9)}
    assert sizes["hard", 9] / (sizes["hard", 9] + sizes["hard", 12]) == pytest.approx(0.72, abs=0.1)
    assert len(set(ids_in(batches))) == 240


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "dapo", "maxStaleness": 2, "curriculum": {"probeRollouts": 3}},
        {"algorithm": "apo", "apo": {"failingModeShare": 0.5}, "curriculum": {}},
    ],
)
async def test_a_resumed_run_samples_what_an_unbroken_one_does(settings):
    def pass_rate(request):
        return None if request.seed % 7 == 0 else instant_fails_on_hard_tasks(request) and one_in_five_teaches(request)

    unbroken, resumed, forgetful = (sampler_of(tasks_of(easy=20, hard=20), pass_rate, **settings) for _ in range(3))
    batches = await batches_of(unbroken, 10)
    for batch in batches[:6]:
        resumed.queries.replay(len(batch.drawn), json.loads(json.dumps(batch.results)))
        forgetful.queries.replay(len(batch.drawn), {})
    expected = [batch.drawn for batch in batches[6:]]
    assert [batch.drawn for batch in await batches_of(resumed, 10, first=7)] == expected
    assert [batch.drawn for batch in await batches_of(forgetful, 10, first=7)] != expected


@pytest.mark.parametrize(
    ("instant", "reasoning", "free", "teaches"),
    [
        ([0, 0], [1, 1], [1, 1], False),
        ([0, 0], [1, 0], [1, 1], True),
        ([0, 0], [1, 1], [0, 0], True),
        ([1, 1], [1, 1], [1, 1], True),  # They reasoned, where an instant answer would have earned more.
        ([None, None], [None, None], [1, 1], None),
    ],
)
def test_a_gap_between_forced_modes_alone_does_not_teach(instant, reasoning, free, teaches):
    scores = {INSTANT: instant, REASONING: reasoning, None: free}
    rollouts = [rollout(score, mode) for mode in scores for score in scores[mode]]
    assert RolloutGroup.of(rollouts, RlSpec(), 80).teaches is teaches


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"curriculum": {"probeRollouts": 2}}, "APO's groups are sampled whole"),
        ({"algorithm": "grpo", "curriculum": {"probeRollouts": 8}}, "must be below groups.size"),
        ({"algorithm": "grpo", "apo": {"failingModeShare": 0.5}}, "apo is set"),
        ({"apo": {"failingModeShare": 0.5, "forcedRollouts": 0}}, "no mode is then forced"),
        ({"apo": {"failingModeShare": 0.5}, "objective": {"klWeight": 0.1}}, "need every rollout"),
        ({"apo": {"failingModeShare": 0.5}, "objective": {"mean": "token"}}, "need every rollout"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(settings, message):
    with pytest.raises(InvalidInput, match=message):
        validate_strictly(RlSpec, settings)
