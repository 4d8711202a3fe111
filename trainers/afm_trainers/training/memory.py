"""How much memory one rank needs, from a model's sizes alone. No torch is needed, and nothing is measured."""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from afm.core.errors import InvalidInput
from afm.recipe.training import OptimiserSpec

GIB = 2**30
_TRAINED_BYTES = 16  # A weight, its gradient and two moments, in float32.
_CHUNK_LOGITS = 2**28
_MAX_TOKENS = 2**27
_MAX_WORKERS = 1024


@dataclass(frozen=True)
class ModelSizes:
    layers: int
    width: int
    inner_width: int
    """Of one MLP."""
    key_width: int
    """Of all the keys' heads together."""
    vocabulary: int
    tied: bool = False
    mlp_matrices: int = 3
    experts: int = 1
    active_experts: int = 1
    query_width: int | None = None
    """Of all the queries' heads together, where that is not the model's width."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "ModelSizes | None":
        """From a config.json, if it names its sizes as Llama's or GPT-2's does."""

        def size(*names: str, otherwise: int = 0) -> int:
            return next((config[name] for name in names if type(config.get(name)) is int), otherwise)

        layers, width, heads = (
            size(*names)
            for names in (
                ("num_hidden_layers", "n_layer"),
                ("hidden_size", "n_embd"),
                ("num_attention_heads", "n_head"),
            )
        )
        if min(layers, width, heads, size("vocab_size")) <= 0:
            return None
        return cls(
            layers=layers,
            width=width,
            inner_width=size("moe_intermediate_size", "intermediate_size", "n_inner", otherwise=4 * width),
            key_width=size("num_key_value_heads", otherwise=heads) * size("head_dim", otherwise=width // heads),
            vocabulary=size("vocab_size"),
            tied=bool(config.get("tie_word_embeddings", "n_embd" in config)),
            mlp_matrices=2 if "n_embd" in config else 3,
            experts=size("num_experts", "num_local_experts", otherwise=1),
            active_experts=size("num_experts_per_tok", otherwise=1),
            query_width=heads * size("head_dim", otherwise=width // heads),
        )

    @classmethod
    def typical(cls, parameters: float) -> "ModelSizes":
        """A dense model of about so many parameters, in today's usual proportions."""
        width = max(64, round((parameters / 0.15) ** (1 / 3)))
        one_layer = cls(1, width, 5 * width, width // 6, 150_000, tied=parameters < 5e9)
        return replace(one_layer, layers=max(1, round((parameters - one_layer.outside_layers) / one_layer.in_a_layer)))

    @property
    def attention_width(self) -> int:
        """Of the queries, keys, values and attention's output together."""
        return 2 * (self.query_width or self.width) + 2 * self.key_width

    @property
    def in_a_layer(self) -> int:
        return self.width * (self.attention_width + self.mlp_matrices * self.inner_width * self.experts)

    @property
    def outside_layers(self) -> int:
        return self.vocabulary * self.width * (1 if self.tied else 2)

    @property
    def parameters(self) -> int:
        return self.layers * self.in_a_layer + self.outside_layers

    def in_adapters(self, rank: int) -> int:
        edges = 4 * self.width + self.attention_width + self.mlp_matrices * (self.width + self.inner_width)
        return self.layers * rank * edges


@dataclass(frozen=True)
class MemoryEstimate:
    """In bytes, on one rank."""

    sizes: ModelSizes
    spec: OptimiserSpec
    number_bytes: int
    """Of the checkpoint's precision."""

    @property
    def state(self) -> float:
        """Weights, gradients and moments, which the ranks divide between them."""
        frozen = self.sizes.parameters * self.number_bytes
        if self.spec.lora:
            return (frozen + self.sizes.in_adapters(self.spec.lora.rank) * _TRAINED_BYTES) / self.spec.workers
        return (self.sizes.parameters * _TRAINED_BYTES + frozen * self.spec.needs_reference) / self.spec.workers

    @property
    def working_copies(self) -> float:
        """Layers that are gathered whole with their gradients, or one process's weights in the lower precision."""
        if self.spec.workers > 1:
            gathered = self.sizes.outside_layers + 2 * self.sizes.in_a_layer
            return gathered * (self.number_bytes if self.spec.lora else 2 * self.number_bytes + 4)
        return 0 if self.spec.lora or self.number_bytes == 4 else self.sizes.parameters * self.number_bytes

    def activations(self, tokens: int, recomputed: bool) -> float:
        sizes = self.sizes
        kept = 2 * sizes.width + sizes.attention_width + 4 * sizes.inner_width * sizes.active_experts
        # What passes between layers has the embeddings' type: float32 only where one process trains them.
        between_layers = sizes.width * (self.number_bytes if self.spec.lora or self.spec.workers > 1 else 4)
        in_a_layer = kept * self.number_bytes + 2 * sizes.width * 4
        in_all = sizes.layers * between_layers + 2 * in_a_layer if recomputed else (sizes.layers + 1) * in_a_layer
        return tokens * in_all + 3 * 4 * min(tokens * sizes.vocabulary, _CHUNK_LOGITS)

    def total(self, tokens: int, recomputed: bool) -> float:
        return self.state + self.working_copies + self.activations(tokens, recomputed)

    def tokens_that_fit(self, capacity: float, recomputed: bool) -> int:
        return bisect_right(range(1, _MAX_TOKENS), capacity, key=lambda tokens: self.total(tokens, recomputed))

    def require_fit(self, capacity: float, longest_example: int, stage: str) -> None:
        """Refuses a micro-batch that cannot fit even with its activations computed again, and says what would fit."""
        tokens = max(longest_example, self.spec.micro_batch_tokens)
        fitting = max(self.tokens_that_fit(capacity, recomputed) for recomputed in (False, True))
        if fitting >= tokens:
            return
        remedies = []
        if fitting >= longest_example:
            remedies.append(f"lower spec.{stage}.microBatchTokens to {fitting}")
        elif fitting:
            remedies.append(f"lower spec.agent.limits.contextLength and spec.{stage}.microBatchTokens to {fitting}")
        for workers in range(self.spec.workers + 1, _MAX_WORKERS + 1):
            if replace(self, spec=self.spec.model_copy(update={"workers": workers})).total(tokens, True) <= capacity:
                remedies.append(f"raise spec.{stage}.workers to {workers}")
                break
        remedies += [] if self.spec.lora else [f"set spec.{stage}.lora"]
        raise InvalidInput(
            f"spec.{stage}: a micro-batch of {tokens:,} tokens needs about {self.total(tokens, True) / GIB:.3g} GiB on "
            f"each worker, and there are {capacity / GIB:.3g}. You could "
            + ", or ".join([*remedies, "set AFM_TRAINER_MEMORY_GIB if there is more"])
        )
