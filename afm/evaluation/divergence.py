"""The KL divergence between two models, estimated from episodes that one of them sampled."""

from collections.abc import Sequence

from afm.core.records import Record
from afm.evaluation.intervals import Interval, percentile_interval, resampled_totals, totals_by_cluster
from afm.evaluation.metrics import MAX_UNSCORED_SHARE


class Divergence(Record):
    tasks: int
    unscored: int = 0
    tokens: int = 0
    per_token: float | None = None
    """In nats. None with no token. It is an estimate, so it can be a little below 0."""
    interval: Interval | None = None
    """None with fewer than two clusters of tasks."""

    @classmethod
    def of(cls, clusters: Sequence[str], log_ratios: Sequence[Sequence[float] | None]) -> "Divergence":
        """For each task, its tokens' log-probs under the model that sampled them, less the other's. None: unscored."""
        counts = {"tasks": len(log_ratios), "unscored": sum(ratios is None for ratios in log_ratios)}
        scored = [(cluster, ratios) for cluster, ratios in zip(clusters, log_ratios, strict=True) if ratios]
        if not scored:
            return cls.model_validate(counts)
        totals = totals_by_cluster([name for name, _ in scored], [(sum(own), len(own)) for _, own in scored])
        (nats, tokens), resampled = totals.sum(axis=0), resampled_totals(totals)
        interval = percentile_interval(resampled[:, 0] / resampled[:, 1], len(totals)) if len(totals) > 1 else None
        return cls.model_validate(counts | {"tokens": int(tokens), "per_token": nats / tokens, "interval": interval})

    @property
    def spoilt_by_outages(self) -> bool:
        return self.unscored > MAX_UNSCORED_SHARE * self.tasks

    def is_below(self, other: "Divergence") -> bool:
        return self.per_token is not None and other.per_token is not None and self.per_token < other.per_token

    def __str__(self) -> str:
        if self.per_token is None:
            return "unknown"
        return f"{self.per_token:.3f}" + (" [{:.3f}, {:.3f}]".format(*self.interval) if self.interval else "")
