"""RL's drawing of tasks, where no result comes back."""

from itertools import count

from afm.recipe.rl import RlSpec
from afm_trainers.rl.queries import Queries


def draw_queries(tasks, mix=None, weights=None):
    queries = Queries(tasks, RlSpec(mix=mix or {}), 0, weights)
    return (queries.draw().task for _ in count())
