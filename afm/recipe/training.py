"""What a recipe's `sft` and `rl` sections share, and the first of them."""

from typing import ClassVar, Self

from pydantic import Field, PositiveFloat, model_validator

from afm.core.records import CelRule, Share, Spec, setting
from afm.recipe.stages import Count


class LoraSpec(Spec):
    rank: int = Field(default=16, ge=1, le=512)
    """Of each adapter."""
    alpha: int = Field(default=32, ge=1, le=4096)
    """An adapter's output is scaled by alpha / rank."""


class OptimiserSpec(Spec):
    lora: LoraSpec | None = None
    """Unset, every weight is trained."""
    learning_rate: float = Field(default=1e-5, gt=0, le=1)
    """AdamW's peak rate."""
    warmup_share: Share = 0.03
    """The rate rises in a line over this first share of the steps."""
    decay_share: Share = 0.5
    """The rate falls to zero along a cosine over this last share of the steps."""
    weight_decay: Share = 0.0
    """On matrices only."""
    max_gradient_norm: PositiveFloat = 1.0
    """A longer gradient is scaled down to it."""
    micro_batch_tokens: Count = 4096
    """Bounds memory, and does not change the gradient. A longer example goes alone."""
    save_every: Count = 200
    """Steps between the saves of the state that a broken run goes on from."""
    workers: int = Field(default=1, ge=1, le=1024)
    """Ranks that share the model and each batch, with a GPU each. Their number does not change the gradient."""
    restarts: int = Field(default=3, ge=0, le=1000)
    """How often the ranks are started again after one is lost."""

    rules: ClassVar[tuple[CelRule, ...]] = (
        CelRule(
            f"{setting('warmupShare', warmup_share)} + {setting('decayShare', decay_share)} <= 1.000000001",
            "warmupShare and decayShare add up to more than 1",
        ),
    )

    @property
    def needs_reference(self) -> bool:
        """Whether the starting weights are run beside the trained ones."""
        return False

    @model_validator(mode="after")
    def _phases_fit(self) -> Self:
        if self.warmup_share + self.decay_share > 1 + 1e-9:
            raise ValueError("warmupShare and decayShare add up to more than 1")
        return self


class SftSpec(OptimiserSpec):
    epochs: float = Field(default=3, gt=0, le=1000)
    """Passes over the data set. An example longer than the context is counted and dropped."""
    batch_size: Count = 32
    """Examples in one step."""
    validation_share: float = Field(default=0.02, ge=0, le=0.5)
    """Of the questions, up to 500, held out. Their loss chooses the checkpoint; with none, it is the last."""
    validate_every: Count = 200
    """Steps between the measurements of that loss."""
