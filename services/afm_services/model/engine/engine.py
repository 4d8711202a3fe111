"""The embedded engine: token ids in, ids and log-probs out, for Hugging Face causal models.

The model runs on one worker thread, a step at a time. Requests join and leave on the event loop between
steps, so nothing is shared while a step runs. A weight update waits for running requests and holds back new
ones, so every sample comes from exactly one version.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file

from afm.core.errors import Conflict, Exhausted, InvalidInput
from afm.core.offload import offloaded
from afm.core.yarn import yarn_overrides
from afm.ports.model import GenerateRequest, GenerateResponse
from afm_services.model.engine.attention import PAGED_ATTENTION
from afm_services.model.engine.block_pool import BLOCK_TOKENS
from afm_services.model.engine.generation import Generation
from afm_services.model.engine.networks import network_of
from afm_services.model.engine.scheduler import BatchScheduler, blocks_for
from afm_services.model.vocabulary import Vocabulary

MAX_REQUESTS = 8192

# One thread for all engines: each step already uses every core.
_COMPUTE = ThreadPoolExecutor(max_workers=1, thread_name_prefix="engine")

transformers.logging.disable_progress_bar()


@dataclass(frozen=True)
class EngineOptions:
    context_length: int
    cache_mib: int = 512
    batch_size: int = 256
    device: str = ""


class Engine:
    def __init__(self, checkpoint: Path, options: EngineOptions) -> None:
        model = _load_model(checkpoint, options)
        self._shapes = _shapes(dict(model.named_parameters()))
        self._network = network_of(model)
        self._vocabulary = Vocabulary(checkpoint)
        self._context_length = options.context_length
        self._scheduler = BatchScheduler(self._network, model.device, _cache_blocks(model, options), options.batch_size)
        self._replies: dict[Generation, asyncio.Future[GenerateResponse]] = {}
        self._listeners: dict[Generation, Callable[[Sequence[int]], None]] = {}
        self._arrived: list[Generation] = []
        self._stepping: asyncio.Task[None] | None = None
        self._admission = asyncio.Lock()
        self.weight_version = 0

    @property
    def computed_tokens(self) -> int:
        """How many tokens have been through the model. Those found in the cache have not."""
        return self._scheduler.computed_tokens

    async def generate(
        self, request: GenerateRequest, on_tokens: Callable[[Sequence[int]], None] | None = None
    ) -> GenerateResponse:
        if len(self._replies) >= MAX_REQUESTS:
            raise Exhausted(f"The engine already has {MAX_REQUESTS} requests")
        await offloaded(len(request.token_ids), self._vocabulary.check, request, self._context_length)
        generation = Generation(request, self._vocabulary)
        reply: asyncio.Future[GenerateResponse] = asyncio.get_running_loop().create_future()
        async with self._admission:
            self._replies[generation] = reply
            self._arrived.append(generation)
            if on_tokens:
                self._listeners[generation] = on_tokens
            if self._stepping is None or self._stepping.done():
                self._stepping = asyncio.create_task(self._step_while_busy())
        try:
            return await reply
        finally:
            self._listeners.pop(generation, None)

    async def update_weights(self, safetensors_file: Path, weight_version: int) -> None:
        """Replaces every parameter, or none if the file does not fit the model."""
        async with self._admission:
            if weight_version <= self.weight_version:
                raise Conflict(f"Weight version {weight_version} is not above the present {self.weight_version}")
            if self._stepping:
                await asyncio.shield(self._stepping)
            # If this call is cancelled, the copy still ends before the next step: they share the one thread.
            await asyncio.get_running_loop().run_in_executor(_COMPUTE, self._replace, safetensors_file, weight_version)

    async def aclose(self) -> None:
        """Its memory goes with the last reference to it."""

    async def _step_while_busy(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            arrived, self._arrived = self._arrived, []
            cancelled = {generation for generation, reply in self._replies.items() if reply.cancelled()}
            for generation in cancelled:
                del self._replies[generation]
            if not (self._replies or cancelled):
                return
            stepped = list(self._replies)
            try:
                finished = await loop.run_in_executor(_COMPUTE, self._step, arrived, cancelled, bool(stepped))
            except Exception as error:  # noqa: BLE001 (it goes to every caller, and the engine goes on)
                for generation in stepped:
                    if not (reply := self._replies.pop(generation)).done():
                        reply.set_exception(error)
                continue
            for generation, response in finished:
                if not (reply := self._replies.pop(generation)).done():
                    reply.set_result(response)
            for generation, listener in self._listeners.items():
                if not generation.finish_reason and (tokens := generation.take_unreported()):
                    listener(tokens)

    def _step(
        self, arrived: list[Generation], cancelled: set[Generation], any_left: bool
    ) -> list[tuple[Generation, GenerateResponse]]:
        try:
            self._scheduler.add(arrived)
            if cancelled:
                self._scheduler.remove(cancelled)
            finished = self._scheduler.step() if any_left else []
            return [(generation, generation.response(self.weight_version)) for generation in finished]
        except Exception:
            self._scheduler.reset(wipe=True)
            raise

    def _replace(self, safetensors_file: Path, weight_version: int) -> None:
        try:
            weights = load_file(safetensors_file)
        except SafetensorError as error:
            raise InvalidInput(f"The weights are not a whole safetensors file: {error}") from None
        if mismatches := _shapes(weights) ^ self._shapes:
            raise InvalidInput(
                f"The weights do not fit the model: {min(mismatches)[0]} is missing, unknown or misshapen"
            )
        self._network.load(weights)
        self._scheduler.reset()
        self.weight_version = weight_version


def _shapes(tensors: Mapping[str, torch.Tensor]) -> set[tuple[str, torch.Size]]:
    return {(name, tensor.shape) for name, tensor in tensors.items()}


def _load_model(checkpoint: Path, options: EngineOptions) -> Any:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint,
        dtype="auto",
        attn_implementation=PAGED_ATTENTION,
        use_safetensors=True,
        trust_remote_code=False,
        **yarn_overrides(checkpoint, options.context_length),
    )
    layer_types = set(getattr(model.config, "layer_types", None) or ())
    if not model.is_backend_compatible() or layer_types - {"full_attention", "sliding_attention"}:
        raise InvalidInput(f"The embedded engine does not run {model.config.model_type} models")
    return model.to(options.device or ("cuda" if torch.cuda.is_available() else "cpu")).eval()


def _cache_blocks(model: Any, options: EngineOptions) -> int:
    """What the budget pays for, but no more than a full batch can use and no less than one context."""
    config = model.config
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    block_bytes: int = 2 * config.num_hidden_layers * heads * head_size * model.dtype.itemsize * BLOCK_TOKENS
    one_context = blocks_for(options.context_length)
    return max(one_context, min(options.cache_mib * 2**20 // block_bytes, options.batch_size * one_context))
