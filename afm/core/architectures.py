"""What the engine, the trainers and the estimate of memory need to know of a model's architecture.

Everything here reads a configuration as transformers spells it out, with its defaults filled in.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

Config = Mapping[str, Any]

_GRANITE = {"granite", "granitemoe", "granitemoeshared", "granitemoehybrid"}


class Multipliers(NamedTuple):
    """Granite is Llama but for these."""

    embeddings: float = 1
    residuals: float = 1
    attention: float | None = None
    """Of the scores. None stands for the usual one, from the size of a head."""
    logits_divisor: float = 1

    @classmethod
    def of(cls, config: Config) -> "Multipliers":
        if config["model_type"] not in _GRANITE:
            return cls()
        names = ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")
        return cls(*(config[name] for name in names))


def is_like_llama(config: Config) -> bool:
    """Whether every layer is attention with rotary positions and then one gated MLP, as our own layers compute."""
    if config["model_type"] == "granitemoehybrid":
        dense = not config["num_local_experts"] and set(config["layer_types"]) == {"full_attention"}
        return dense and config["position_embedding_type"] == "rope"
    return config["model_type"] in ("llama", "mistral", "qwen2", "qwen3", "granite")
