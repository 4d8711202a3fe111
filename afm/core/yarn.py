"""Stretches a model's rotary positions to a longer context than it was trained on (YaRN, arXiv 2309.00071)."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from afm.core.errors import InvalidInput


def yarn_overrides(checkpoint: Path, context_length: int) -> dict[str, Any]:
    """Changes to the model's configuration. There are none where the context fits: YaRN costs short texts a little."""
    return yarn_overrides_of(json.loads((checkpoint / "config.json").read_bytes()), context_length)


def yarn_overrides_of(config: Mapping[str, Any], context_length: int) -> dict[str, Any]:
    if text := config.get("text_config"):
        if yarn_overrides_of(text, context_length):
            raise InvalidInput("YaRN does not stretch the positions of a model that also reads images")
        return {}
    positions = config.get("max_position_embeddings") or config.get("n_positions") or context_length
    rope = {
        "rope_theta": config.get("rope_theta"),
        **(config.get("rope_parameters") or config.get("rope_scaling") or {}),
    }
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "yarn":
        positions = max(positions, rope.get("factor", 1) * rope.get("original_max_position_embeddings", positions))
    if context_length <= positions:
        return {}
    if kind != "default" or not rope["rope_theta"]:
        raise InvalidInput(f"The model has {positions:,.0f} positions, of a kind that YaRN cannot stretch any further")
    stretched = {
        "rope_type": "yarn",
        "factor": context_length / positions,
        "original_max_position_embeddings": positions,
    }
    return {"rope_parameters": rope | stretched, "max_position_embeddings": context_length}
