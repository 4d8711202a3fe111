"""Calls a verifier from another package. This runs in a worker process."""

import inspect
import pkgutil
import signal
from collections.abc import Callable
from typing import Any

from afm.core.episode import Episode, Score


def call_plugin(name: str, episode: Episode) -> object:
    seconds_left, _ = signal.setitimer(signal.ITIMER_PROF, 0)  # A slow import is not the answer's fault.
    plugin = pkgutil.resolve_name(name)
    signal.setitimer(signal.ITIMER_PROF, seconds_left)
    if _takes_the_episode(plugin):
        result = plugin(episode)
    else:
        result = plugin(episode.question, episode.prediction, list(episode.answers))
    return result.model_dump() if isinstance(result, Score) else result


def _takes_the_episode(plugin: Callable[..., Any]) -> bool:
    try:
        signature = inspect.signature(plugin)
        signature.bind("question", "prediction", "answers")
    except ValueError:  # Native code may have no signature.
        return False
    except TypeError:
        return True
    return next(iter(signature.parameters)) == "episode"
