"""How a command in a pod tells the operator how it ended: as the container's termination message."""

import json
import os
from pathlib import Path
from typing import Any

_MAX_BYTES = 4096  # Kubernetes cuts a longer message.


def write_termination_message(outcome: dict[str, Any]) -> None:
    """Its texts are shortened until it fits."""
    if file := os.environ.get("AFM_OUTCOME_FILE"):
        written = (json.dumps(_shortened(outcome, length)) for length in (2000, 600, 200, 50))
        Path(file).write_text(next((text for text in written if len(text) <= _MAX_BYTES), "{}"), encoding="ascii")


def _shortened(value: Any, length: int) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(item, length) for key, item in value.items()}
    if isinstance(value, list):
        return [_shortened(item, length) for item in value]
    return value[:length] if isinstance(value, str) else value
