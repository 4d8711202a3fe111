"""Hybrid retrieval: one ranking from those by words and by meaning."""

from collections import defaultdict
from collections.abc import Mapping

CANDIDATES = 100


def fuse(*rankings: Mapping[int, float]) -> dict[int, float]:
    """The mean of the scores, after each ranking's are spread from 0 to 1. Best first.

    Unlike a fusion of ranks, this lets a ranking with a clear winner outweigh one that cannot tell its best apart.
    """
    fused: dict[int, float] = defaultdict(float)
    for ranking in filter(None, rankings):
        lowest, highest = min(ranking.values()), max(ranking.values())
        for number, score in ranking.items():
            fused[number] += ((score - lowest) / (highest - lowest) if highest > lowest else 1) / len(rankings)
    return dict(sorted(fused.items(), key=lambda item: (-item[1], item[0])))
