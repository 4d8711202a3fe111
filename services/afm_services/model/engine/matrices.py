"""A linear layer's matrix, laid out once for the CPU's kernels, which a plain linear layer does at every call."""

import torch
from torch import Tensor

MIN_PACKED_BYTES = 2**20  # A smaller matrix gains less than the kernels cost to set up.

_USUAL_ROWS = 16


class PackedLinear:
    """It keeps a copy of its own, so the file or model that the weights came from can go."""

    def __init__(self, *weights: Tensor, bias: Tensor | None = None) -> None:
        """Several weights with one input are stacked, to be read in one product."""
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        self._packed = weight.nbytes >= MIN_PACKED_BYTES and _has_kernels(weight)
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS) if self._packed else weight.clone()
        self._bias = bias

    def __call__(self, rows: Tensor) -> Tensor:
        if not self._packed:
            return torch.nn.functional.linear(rows, self._weight, self._bias)
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, self._weight, self._bias, "none", [], "")
        return product


def _has_kernels(weight: Tensor) -> bool:
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    if weight.dtype is torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype is torch.float32
