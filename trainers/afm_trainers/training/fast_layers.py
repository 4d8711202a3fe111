"""Changes to a Hugging Face model's layers that save work, and leave its parameters and their gradients as they are.

Shapes: T tokens in the row, E hidden size, H heads, D head size.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor

from afm.core.architectures import is_like_llama
from afm_trainers.training.attention import RowLayout, attend


def use_fast_layers(model: Any) -> None:
    for module in model.modules() if is_like_llama(model.config) else ():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = MethodType(_rms_norm, module)
        elif type(module).__name__.endswith("Attention"):
            module.forward = MethodType(_self_attention, module)
    mlps = [
        (module, child)
        for module in model.modules()
        for name, child in module.named_children()
        if name in ("mlp", "shared_mlp")
    ]
    for layer, mlp in mlps[-1:]:
        if type(mlp).__name__.endswith("MLP") and not hasattr(mlp, "experts") and not hasattr(layer, "wanted_only"):
            layer.wanted_only = _WantedOnly(layer, mlp)


class _WantedOnly:
    """Runs the last layer's MLP only at the places that predict a trained token: nothing reads the others.

    The places come with the layer's arguments, so a checkpointed layer finds them again when it is run again.
    """

    def __init__(self, layer: Any, mlp: Any) -> None:
        self._wanted: Tensor | None = None
        self._shape = torch.Size()
        layer.register_forward_pre_hook(self._note, with_kwargs=True)
        mlp.register_forward_pre_hook(self._select)
        mlp.register_forward_hook(self._spread)

    def _note(self, layer: Any, arguments: Any, options: dict[str, Any]) -> None:
        layout = options.get("row_layout")
        self._wanted = layout.wanted if layout and len(layout.wanted) else None

    def _select(self, mlp: Any, arguments: tuple[Tensor]) -> tuple[Tensor]:
        self._shape = arguments[0].shape
        return arguments if self._wanted is None else (arguments[0].index_select(1, self._wanted),)

    def _spread(self, mlp: Any, arguments: Any, output: Tensor) -> Tensor:
        return output if self._wanted is None else output.new_zeros(self._shape).index_copy_(1, self._wanted, output)


def _self_attention(
    layer: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], row_layout: RowLayout, **_: Any
) -> tuple[Tensor, None]:
    """transformers' own, with no change of layout and a cheaper rotation."""
    query_THD, key_THD, value_THD = (
        project(hidden_states).view(hidden_states.shape[1], -1, layer.head_dim)
        for project in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    if hasattr(layer, "q_norm"):
        query_THD, key_THD = layer.q_norm(query_THD), layer.k_norm(key_THD)
    cos_T1D, sin_T1D = (part.transpose(0, 1) for part in position_embeddings)
    query_THD, key_THD = (
        _Rotation.apply(states, cos_T1D, sin_T1D)  # type: ignore[no-untyped-call]
        for states in (query_THD, key_THD)
    )
    everywhere = layer.config.sliding_window if layer.config.model_type == "mistral" else None
    window = getattr(layer, "sliding_window", everywhere)
    return layer.o_proj(attend(row_layout, query_THD, key_THD, value_THD, layer.scaling, window).flatten(1)[None]), None


class _Rotation(torch.autograd.Function):
    """Rotary positions in two passes. The gradient is the same rotation, backwards."""

    @staticmethod
    def forward(ctx: Any, states_THD: Tensor, cos_T1D: Tensor, sin_T1D: Tensor) -> Tensor:
        ctx.save_for_backward(cos_T1D, sin_T1D)
        return _rotated(states_THD, cos_T1D, sin_T1D, 1)

    @staticmethod
    def backward(ctx: Any, by_output_THD: Tensor) -> tuple[Tensor, None, None]:
        cos_T1D, sin_T1D = ctx.saved_tensors
        return _rotated(by_output_THD, cos_T1D, sin_T1D, -1), None, None


def _rotated(states_THD: Tensor, cos_T1D: Tensor, sin_T1D: Tensor, direction: int) -> Tensor:
    rotated_THD, half = states_THD * cos_T1D, states_THD.shape[2] // 2
    rotated_THD[..., :half].addcmul_(states_THD[..., half:], sin_T1D[..., :half], value=-direction)
    rotated_THD[..., half:].addcmul_(states_THD[..., :half], sin_T1D[..., half:], value=direction)
    return rotated_THD


def _rms_norm(norm: Any, hidden: Tensor) -> Any:
    if hidden.is_cpu and hidden.dtype is norm.weight.dtype is torch.float32:
        return _CpuRmsNorm.apply(hidden, norm.weight, norm.variance_epsilon)  # type: ignore[no-untyped-call]
    return torch.nn.functional.rms_norm(hidden, norm.weight.shape, norm.weight.to(hidden.dtype), norm.variance_epsilon)


class _CpuRmsNorm(torch.autograd.Function):
    """torch has no fused RMS norm for CPUs, but layer norm's backward kernel, given a mean of zero, is nearly one."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Any:
        scales = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square_().div_(len(weight))
        ctx.save_for_backward(hidden, weight, scales.add_(epsilon).rsqrt_())
        return (hidden * scales).mul_(weight)

    @staticmethod
    def backward(ctx: Any, by_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, scales = ctx.saved_tensors
        by_output, wanted = by_output.contiguous(), [True, ctx.needs_input_grad[1], False]
        by_hidden, by_weight, _ = torch.ops.aten.native_layer_norm_backward(
            by_output, hidden, weight.shape, torch.zeros_like(scales), scales, weight, None, wanted
        )
        # The kernel took away the gradient of a mean that was never subtracted.
        return by_hidden.add_((by_output @ weight)[..., None] * scales / len(weight)), by_weight, None
