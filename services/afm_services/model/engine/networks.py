"""The model as the engine runs it: a step's tokens in, the logits of some of them out.

Shapes: T new tokens, R of them that are sampled from, E hidden size, H heads, D head size, V vocabulary.
"""

from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from afm.core.architectures import Multipliers, is_like_llama
from afm_services.model.engine.attention import attend
from afm_services.model.engine.layout import StepLayout
from afm_services.model.engine.matrices import PackedLinear

Weights = Mapping[str, Tensor]


class Network(Protocol):
    def logits(self, tokens_T: Tensor, layout: StepLayout, rows_R: Tensor) -> Tensor: ...

    def load(self, weights: Weights) -> None:
        """Takes a copy of every parameter, by its name in transformers."""


def network_of(model: Any) -> Network:
    fused = is_like_llama(model.config) and model.config.hidden_act == "silu"
    return FusedLlama(model) if fused and not getattr(model, "is_quantized", False) else TransformersNetwork(model)


class TransformersNetwork:
    """transformers' own code, with our attention."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def logits(self, tokens_T: Tensor, layout: StepLayout, rows_R: Tensor) -> Tensor:
        logits_1RV: Tensor = self._model(
            input_ids=tokens_T[None],
            position_ids=layout.positions_T[None],
            logits_to_keep=rows_R,
            use_cache=False,
            step_layout=layout,
        ).logits
        return logits_1RV[0]

    def load(self, weights: Weights) -> None:
        for name, parameter in self._model.named_parameters():
            parameter.detach().copy_(weights[name])


class FusedLlama:
    """Llama and its like in a quarter of the operations: four products a layer, and the rest mostly in place."""

    def __init__(self, model: Any) -> None:
        self._config = model.config
        self._multipliers = Multipliers.of(model.config)
        self._rotary = model.model.rotary_emb
        attentions = [layer.self_attn for layer in model.model.layers]
        self._head_size: int = attentions[0].head_dim
        everywhere = self._config.sliding_window if self._config.model_type == "mistral" else None
        self._windows = [getattr(attention, "sliding_window", everywhere) for attention in attentions]
        self._embeddings_VE = torch.empty_like(model.model.embed_tokens.weight, requires_grad=False)
        self._layers: dict[int, _Layer] = {}
        self.load({name: parameter.detach() for name, parameter in model.named_parameters()})

    def load(self, weights: Weights) -> None:
        def under(prefix: str) -> Weights:
            own = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
            return {name: value.to(self._embeddings_VE) for name, value in own.items()}

        self._embeddings_VE.copy_(weights["model.embed_tokens.weight"])
        self._head = PackedLinear(under("lm_head.").get("weight", self._embeddings_VE))
        self._norm_E = under("model.norm.")["weight"].clone()
        for index in range(len(self._windows)):
            self._layers[index] = _Layer(under(f"model.layers.{index}."))

    def logits(self, tokens_T: Tensor, layout: StepLayout, rows_R: Tensor) -> Tensor:
        heads, key_heads, half = (
            self._config.num_attention_heads,
            self._config.num_key_value_heads,
            self._head_size // 2,
        )
        epsilon, scales = self._config.rms_norm_eps, self._multipliers
        hidden_TE = _scale(self._embeddings_VE.index_select(0, tokens_T), scales.embeddings)
        cos_T1D, sin_T1D = (part.transpose(0, 1) for part in self._rotary(hidden_TE, layout.positions_T[None]))
        sin_T1D[..., :half].neg_()
        for index, layer in self._layers.items():
            states_THD = layer.query_key_value(_norm(hidden_TE, layer.attention_norm_E, epsilon))
            rotated_THD, value_THD = states_THD.view(len(tokens_T), -1, 2 * half).split(
                [heads + key_heads, key_heads], 1
            )
            if layer.head_norms_HD is not None:
                rotated_THD = _norm(rotated_THD, layer.head_norms_HD, epsilon)
            rotated_THD = rotated_THD.roll(half, 2).mul_(sin_T1D).addcmul_(rotated_THD, cos_T1D)
            query_THD, key_THD = rotated_THD.split([heads, key_heads], 1)
            attended_THD = attend(layout, index, query_THD, key_THD, value_THD, scales.attention, self._windows[index])
            if index == len(self._layers) - 1:
                hidden_TE, attended_THD = hidden_TE[rows_R], attended_THD[rows_R]
            hidden_TE += _scale(layer.output(attended_THD.flatten(1)), scales.residuals)
            gate, up = layer.gate_up(_norm(hidden_TE, layer.mlp_norm_E, epsilon)).chunk(2, 1)
            hidden_TE += _scale(layer.down(torch.nn.functional.silu(gate).mul_(up)), scales.residuals)
        return _scale(self._head(_norm(hidden_TE, self._norm_E, epsilon)), 1 / scales.logits_divisor)


class _Layer:
    def __init__(self, weights: Weights) -> None:
        def matrix(*names: str) -> PackedLinear:
            biases = [weights[f"{name}_proj.bias"] for name in names if f"{name}_proj.bias" in weights]
            return PackedLinear(
                *(weights[f"{name}_proj.weight"] for name in names), bias=torch.cat(biases) if biases else None
            )

        self.attention_norm_E = weights["input_layernorm.weight"].clone()
        self.query_key_value = matrix("self_attn.q", "self_attn.k", "self_attn.v")
        self.output = matrix("self_attn.o")
        self.mlp_norm_E = weights["post_attention_layernorm.weight"].clone()
        if "shared_mlp.input_linear.weight" in weights:  # Granite 4 stores gate and up as one matrix.
            self.gate_up = PackedLinear(weights["shared_mlp.input_linear.weight"])
            self.down = PackedLinear(weights["shared_mlp.output_linear.weight"])
        else:
            self.gate_up = matrix("mlp.gate", "mlp.up")
            self.down = matrix("mlp.down")
        self.head_norms_HD = None
        if "self_attn.q_norm.weight" in weights:
            pairs = [
                (weights[f"self_attn.{name}_norm.weight"], weights[f"self_attn.{name}_proj.weight"]) for name in "qk"
            ]
            self.head_norms_HD = torch.cat([norm_D.expand(len(rows) // len(norm_D), -1) for norm_D, rows in pairs])


def _scale(states: Tensor, factor: float) -> Tensor:
    return states if factor == 1 else states.mul_(factor)


def _norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if not hidden.is_cpu:
        return torch.nn.functional.rms_norm(hidden, hidden.shape[-1:], eps=epsilon).mul_(weight)
    # On a CPU, torch's own takes more passes and twice the operations.
    lengths = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
    scales = torch.full_like(lengths, epsilon).addcmul_(lengths, lengths, value=1 / hidden.shape[-1]).rsqrt_()
    return torch.mul(hidden, scales, out=torch.empty_like(hidden)).mul_(weight)
