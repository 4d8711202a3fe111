"""Stops a run that has gone wrong, and says which guard did."""

from collections.abc import Sequence
from statistics import fmean

from afm.core.errors import AfmError, Outage
from afm.recipe.rl import GuardsSpec
from afm_trainers.rl.metrics import Figures

# A reward or a format rate that never rose above this has nothing to collapse from: its ups and downs are chance.
_LEARNED = 0.1


class GuardTripped(AfmError):
    """Training itself has gone wrong, so going on would not help."""


class Guards:
    def __init__(self, spec: GuardsSpec, history: Sequence[Figures] = ()) -> None:
        self._spec = spec
        self._recent: list[Figures] = []
        self._best: Figures = {}
        for figures in history:
            self._add(figures)

    def check(self, figures: Figures, first_outage: str = "") -> None:
        """Takes each step's figures in turn."""
        self._add(figures)
        spec = self._spec
        if min(self._lasting("unscored_share"), default=0) > spec.max_unscored_share:
            raise Outage(
                f"guards.maxUnscoredShare: over {spec.max_unscored_share:.0%} of the rollouts were unscored "
                f"for {spec.patience} steps: {first_outage}"
            )
        # Only rounding parts the two on fresh samples, so one such step is proof.
        gaps = self._lasting("sampler_gap") if figures.get("staleness") else [figures.get("sampler_gap", 0)]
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
            best, values = self._best.get(name, 0), self._lasting(name)
            if share and values and best > least and max(values) < share * best:
                raise GuardTripped(
                    f"guards.{setting}: {name} has collapsed from {best:.3g} to {fmean(values):.3g} "
                    f"for {spec.patience} steps. Try a lower learningRate, or objective.klWeight"
                )

    def _add(self, figures: Figures) -> None:
        self._recent = [*self._recent, figures][-self._spec.patience :]
        for name in ("format_rate", "reward", "entropy"):
            if values := self._lasting(name):
                self._best[name] = max(self._best.get(name, 0), fmean(values))

    def _lasting(self, name: str) -> list[float]:
        """The figure in each of the last `patience` steps, or nothing if one lacks it."""
        values = [figures[name] for figures in self._recent if name in figures]
        return values if len(values) == self._spec.patience else []
