"""A causal model as the trainers see it: examples in, their trained tokens' log-probs out.

Shapes: T tokens in the row, P places that predict a trained token, N trained tokens, E hidden size.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from afm.core.architectures import Multipliers
from afm.core.errors import InvalidInput
from afm_trainers.training.attention import PACKED_ATTENTION, RowLayout
from afm_trainers.training.examples import Example
from afm_trainers.training.fast_layers import use_fast_layers
from afm_trainers.training.lm_head import logprobs_and_entropy
from afm_trainers.training.packing import PackedRow

_LOGIT_CHANGES = ("final_logit_softcapping", "logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")


class TokenLogProbs(NamedTuple):
    """Of each trained token, in the examples' order, in float32."""

    logprobs_N: Tensor
    entropies_N: Tensor
    """Of the distributions that the tokens come from. They carry no gradient."""


class LogProbModel(torch.nn.Module):
    """Parameters are used only within `forward` and its backward, so this can be the root of a sharded model."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        config = model.config
        layer_types = set(getattr(config, "layer_types", None) or ())
        if not model.is_backend_compatible() or layer_types - {"full_attention", "sliding_attention"}:
            raise InvalidInput(f"The trainers cannot keep packed examples apart in {config.model_type} models")
        self._logits_divisor = Multipliers.of(config.to_dict()).logits_divisor
        changes = [name for name in _LOGIT_CHANGES if getattr(config, name, None) not in (None, 1)]
        if changes and self._logits_divisor == 1:
            raise InvalidInput(f"The trainers do not run models that change their logits, as {changes[0]} does")
        config._attn_implementation = PACKED_ATTENTION
        use_fast_layers(model)
        self.model = model

    def forward(self, examples: Sequence[Example], temperature: float = 1.0) -> TokenLogProbs:
        row = PackedRow(examples)
        tokens_T, positions_T, targets_N, wanted_P, places_N = (
            torch.from_numpy(array).to(self.model.device)
            for array in (row.tokens_T, row.positions_T, row.targets_N, *np.unique(row.sources_N, return_inverse=True))
        )
        hidden_1TE = self.model.base_model(
            input_ids=tokens_T[None],
            position_ids=positions_T[None],
            use_cache=False,
            row_layout=RowLayout(row, wanted_P),
        ).last_hidden_state
        hidden_PE = hidden_1TE.squeeze(0).index_select(0, wanted_P)
        head, divisor = self.model.get_output_embeddings(), temperature * self._logits_divisor
        return TokenLogProbs(*logprobs_and_entropy(hidden_PE, head, places_N, targets_N, divisor))
