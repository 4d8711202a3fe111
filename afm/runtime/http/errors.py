"""The ways in which one call to a provider fails. Their texts hold no key."""

import math
import random
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

REFUSED_KEY_SECONDS = 600
# Marks a refusal that is not the question's fault. Only an error's text reaches a job from a service or a worker.
PROVIDER_REFUSED = "the provider refused the call"
_FIRST_BACKOFF_SECONDS = 0.5


class ProviderError(Exception):
    """The provider is failing. It may have said how many seconds to wait."""

    def __init__(self, cause: str, wait: float = 0) -> None:
        super().__init__(cause)
        self.wait = wait


class ProviderKeyError(ProviderError):
    """This key is refused or over its rate. Another may work."""


class ProviderRejection(ProviderError):
    """The provider works, and will not take this request."""


def retry_after(header: str) -> float:
    """The seconds that a Retry-After header asks for, as a number or a date. 0 if it asks for none."""
    try:
        seconds = float(header)
    except ValueError:
        try:
            moment = parsedate_to_datetime(header)
        except (ValueError, OverflowError):
            return 0
        seconds = (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds()
    return max(0, seconds) if math.isfinite(seconds) else 0


def backoff(failures: int) -> float:
    """Doubles with each failure, and is spread so that callers who failed together do not return together."""
    return _FIRST_BACKOFF_SECONDS * 2.0 ** (failures - 1) * random.uniform(1, 1.5)
