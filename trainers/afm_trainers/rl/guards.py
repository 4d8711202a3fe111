"""Stops a run that has gone wrong and says which guard did, and explains a run that learns nothing."""

from collections.abc import Sequence
from statistics import fmean

from afm.core.errors import Outage
from afm.recipe.rl import GuardsSpec
from afm_trainers.core.run import TrainingFailed
from afm_trainers.rl.metrics import MetricValues

# A reward or a format rate that never rose above this has nothing to collapse from: its ups and downs are chance.
_LEARNED = 0.1


class GuardTripped(TrainingFailed):
    """Training itself has gone wrong, so going on would not help."""


class Guards:
    def __init__(self, spec: GuardsSpec, history: Sequence[MetricValues] = ()) -> None:
        self._spec = spec
        self._recent: list[MetricValues] = []
        self._best: MetricValues = {}
        for step_metrics in history:
            self._add(step_metrics)

    def check(self, step_metrics: MetricValues, first_outage: str = "") -> None:
        """Takes each step's metrics in turn."""
        self._add(step_metrics)
        spec = self._spec
        if min(self._recent_values("unscored_share"), default=0) > spec.max_unscored_share:
            raise Outage(
                f"guards.maxUnscoredShare: over {spec.max_unscored_share:.0%} of the rollouts were unscored "
                f"for {spec.patience} steps: {first_outage}"
            )
        # Only rounding parts the two on fresh samples, so one such step is proof.
        gaps = (
            self._recent_values("sampler_gap")
            if step_metrics.get("staleness")
            else [step_metrics.get("sampler_gap", 0)]
        )
        if min(gaps, default=0) > spec.max_sampler_gap:
            raise GuardTripped(
                f"guards.maxSamplerGap: the sampler's log-probs are {gaps[-1]:.3g} from the trainer's on average. "
                "Check its precision and arguments, or lower maxStaleness"
            )
        for name, setting, share, least in (
            ("format_rate", "minFormatShare", spec.min_format_share, _LEARNED),
            ("reward", "minRewardShare", spec.min_reward_share, _LEARNED),
            ("entropy", "minEntropyShare", spec.min_entropy_share, 0),
        ):
            best, values = self._best.get(name, 0), self._recent_values(name)
            if share and values and best > least and max(values) < share * best:
                raise GuardTripped(
                    f"guards.{setting}: {name} has collapsed from {best:.3g} to {fmean(values):.3g} "
                    f"for {spec.patience} steps. Try a lower learningRate, or objective.klWeight"
                )

    def _add(self, step_metrics: MetricValues) -> None:
        self._recent = [*self._recent, step_metrics][-self._spec.patience :]
        for name in ("format_rate", "reward", "entropy"):
            if values := self._recent_values(name):
                self._best[name] = max(self._best.get(name, 0), fmean(values))

    def _recent_values(self, name: str) -> list[float]:
        """The metric in each of the last `patience` steps, or nothing if one lacks it."""
        values = [step_metrics[name] for step_metrics in self._recent if name in step_metrics]
        return values if len(values) == self._spec.patience else []


def steps_that_taught(steps: Sequence[MetricValues]) -> int:
    """Those in which the rewards of at least one group varied."""
    return sum(step_metrics["skipped_group_share"] < 1 for step_metrics in steps)


def why_nothing_varied(steps: Sequence[MetricValues]) -> str:
    accuracies = [step_metrics["accuracy"] for step_metrics in steps if "accuracy" in step_metrics]
    if not accuracies:
        advice = "Outages left the rollouts unscored."
    elif any("teacher_kl" in step_metrics for step_metrics in steps):
        advice = "Such groups are dropped, with what the teacher would teach. Set rl.groups.maxResamples to 0."
    elif all(step_metrics.get("truncated_share", 1) == 1 for step_metrics in steps):
        advice = "Every rollout ran out of tokens: raise outputTokens or contextLength in agent.limits."
    elif max(accuracies) == 0:
        advice = "Every rollout was wrong: check the verifier and the limits, use easier tasks, or begin with SFT."
    elif min(accuracies) == 1:
        advice = "Every rollout was right: use harder tasks."
    else:
        advice = (
            "Each task was always right or always wrong: set rl.curriculum or rl.selection, or raise rl.temperature."
        )
    groups = round(sum(step_metrics["queries"] for step_metrics in steps))
    return f"In each of {groups:,} groups, all rollouts got the same reward. {advice}"
