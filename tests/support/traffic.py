"""Made-up traffic counts for the tests of canaries. Latencies and costs are log-normal."""

import numpy as np

from afm.ports.routes import LATENCY_BOUNDS, Traffic


def traffic_of(version, requests, random=None, errors=0.0, malformed=0.0, slower=1.0, dearer=1.0):
    random = random or np.random.default_rng(version)
    replies = requests - int(random.binomial(requests, errors))
    seconds, costs = random.lognormal(sigma=0.5, size=(2, replies)) * [[slower], [dearer / 1000]]
    return Traffic(
        version=version,
        requests=requests,
        errors=requests - replies,
        well_formed=replies - int(random.binomial(replies, malformed)),
        cost=costs.sum(),
        cost_squares=(costs**2).sum(),
        latencies=np.bincount(np.searchsorted(LATENCY_BOUNDS, seconds)).tolist(),
    )


def growing_traffic(seed, most, **harm):
    """Yields a candidate's and a baseline's traffic at an even split, a fifth more each time. Both have some errors."""
    random, usual = np.random.default_rng(seed), {"errors": 0.005, "malformed": 0.03}
    ours, theirs = traffic_of(2, 0), traffic_of(1, 0)
    while ours.requests < most:
        more = min(max(2, ours.requests // 5), most - ours.requests)
        ours += traffic_of(2, more, random, **usual | harm)
        theirs += traffic_of(1, more, random, **usual)
        yield ours, theirs
