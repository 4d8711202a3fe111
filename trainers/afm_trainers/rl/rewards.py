"""From a query's rollouts to their rewards. None stands for a rollout that is unscored, or must not be trained on."""

import json
from collections.abc import Sequence
from statistics import fmean

from afm.core.habits import NATIVE
from afm.core.reward_shaping import Conduct, Shaping, shaped_reward
from afm.core.trajectory import Author, Mode, StopReason, Trajectory, Verdict
from afm.recipe.rl import ApoSpec, RewardSpec, RlSpec


def group_modes(spec: RlSpec, modes: Sequence[Mode]) -> list[Mode | None]:
    """The forced mode of each rollout of a query, and None for each that is left to choose."""
    if spec.algorithm != "apo":
        return [None] * spec.groups.size
    return [*(mode for mode in modes for _ in range(spec.apo.forced_rollouts)), *[None] * spec.apo.adaptive_rollouts]


def rewards_of(rollouts: Sequence[Trajectory], spec: RlSpec, max_tokens: int) -> list[float | None]:
    if not spec.has_reward:
        return [None if rollout.stop_reason is StopReason.OUTAGE else 0.0 for rollout in rollouts]
    shaping = _shaping(spec.reward, max_tokens)
    scores = apo_scores(rollouts, spec.apo) if spec.algorithm == "apo" else [one.score for one in rollouts]
    return [
        None
        if rollout.verdict is Verdict.UNSCORED or _called_without_a_cue(rollout)
        else shaped_reward(score, _conduct(rollout), shaping)
        for rollout, score in zip(rollouts, scores, strict=True)
    ]


def apo_scores(rollouts: Sequence[Trajectory], spec: ApoSpec) -> list[float]:
    """r_acc × r_adaptive (arXiv 2510.12838). Only an adaptive rollout is charged for over-thinking an easy query."""
    forced = [rollout for rollout in rollouts if rollout.forced_mode and rollout.verdict is not Verdict.UNSCORED]
    instant = [rollout for rollout in forced if rollout.forced_mode is Mode.INSTANT]
    easy = spec.adaptive_reward and bool(instant) and _success_rate(instant) >= spec.easy_from
    over_thinking_reward = 1 - _success_rate(forced) ** spec.penalty_exponent if easy else 1.0
    return [
        rollout.score * (1.0 if rollout.forced_mode or rollout.mode is Mode.INSTANT else over_thinking_reward)
        for rollout in rollouts
    ]


def sampled_tokens(rollout: Trajectory) -> int:
    return sum(segment.size for segment in rollout.all_segments if segment.author is Author.MODEL)


def _called_without_a_cue(rollout: Trajectory) -> bool:
    """A chat template has no prefix that forbids a call, and a free rollout may rightly call after the same tokens.

    So a call shows that the forced mode did not solve the query, but penalising it would teach the model not to call.
    """
    forbids_calls = rollout.forced_mode in (Mode.INSTANT, Mode.REASONING)
    return rollout.dialect == NATIVE and forbids_calls and rollout.stop_reason is StopReason.BAD_FORMAT


def _shaping(spec: RewardSpec, max_tokens: int) -> Shaping:
    overlong = {"max_tokens": max_tokens, "overlong_share": spec.overlong_share} if spec.overlong_share else {}
    return Shaping.model_validate(spec.model_dump(exclude={"overlong_share"}) | overlong)


def _conduct(rollout: Trajectory) -> Conduct:
    # A call that could not be read has no arguments to repeat. An environment's does more each time, as a scroll does.
    read = [call for call in rollout.tool_calls if call.arguments_json or not call.error]
    stateful = {tool.name for tool in rollout.tools if rollout.environment} - set(rollout.program_tools)
    calls = [(call.name, _in_key_order(call.arguments_json or "{}")) for call in read if call.name not in stateful]
    repeated = len(set(calls)) < len(calls)
    return Conduct(bad_format=not rollout.well_formed, repeated=repeated, tokens=sampled_tokens(rollout))


def _in_key_order(arguments_json: str) -> str:
    try:
        return json.dumps(json.loads(arguments_json), sort_keys=True)
    except (ValueError, RecursionError):  # A malformed call keeps what the model wrote.
        return arguments_json


def _success_rate(rollouts: Sequence[Trajectory]) -> float:
    return fmean(rollout.verdict is Verdict.CORRECT for rollout in rollouts)
