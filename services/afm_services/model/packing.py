"""Lays a model's matrices out for the CPU's kernels once, which a plain linear layer does at every call."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

MIN_PACKED_BYTES = 64 * 2**20  # A smaller model gains less than the kernels cost to set up.
MAX_PACKED_BYTES = 4 * 2**30  # The packed matrices are copies.

_USUAL_ROWS = 16


def pack_weights(model: Any) -> None:
    """Call it again when the weights have changed."""
    if _has_kernels(model) and MIN_PACKED_BYTES <= model.get_memory_footprint() <= MAX_PACKED_BYTES:
        for layer in model.modules():
            if type(layer) is torch.nn.Linear:
                packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), _USUAL_ROWS)
                layer.forward = partial(_multiply, packed, layer.bias)  # type: ignore[method-assign]


def _has_kernels(model: Any) -> bool:
    if model.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if model.dtype is torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return model.dtype is torch.float32


def _multiply(packed: Tensor, bias: Tensor | None, rows: Tensor) -> Any:
    return torch.ops.mkldnn._linear_pointwise(rows, packed, bias, "none", [], "")
