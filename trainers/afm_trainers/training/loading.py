"""How transformers reads a model that is to be trained."""

from pathlib import Path
from typing import Any

import transformers
from transformers.utils.quantization_config import Mxfp4Config

from afm.core.errors import InvalidInput


def causal_model_class(config: Any) -> Any:
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InvalidInput(f"transformers has no causal language model of the type {config.model_type}. Choose another")
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def quantization_of(config: Any) -> str:
    """The method's name, or nothing for plain weights."""
    quantization = getattr(config, "quantization_config", None)
    return str(quantization.get("quant_method", "an unnamed method")) if quantization else ""


def dequantizing(source: str | Path) -> dict[str, Any]:
    """The options of `from_pretrained` that turn gpt-oss's published MXFP4 weights into plain ones."""
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    if quantization_of(config) != "mxfp4":
        return {}
    return {"quantization_config": Mxfp4Config(dequantize=True)}
