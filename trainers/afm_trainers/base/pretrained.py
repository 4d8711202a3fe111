"""A model from the Hugging Face hub or a folder, as a checkpoint of ours. No code that comes with it is run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from afm.errors import InvalidInput
from afm.habits import Framing

_MESSAGE = "\N{OBJECT REPLACEMENT CHARACTER}"


def check_pretrained(source: str, context_length: int) -> None:
    """Reads only the model's configuration."""
    with _as_bad_input(source):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    positions = getattr(config, "max_position_embeddings", None) or context_length
    if context_length > positions:
        raise InvalidInput(
            f"spec.agent.limits.contextLength: {context_length} is over the model's {positions} positions"
        )


def write_pretrained_model(folder: Path, source: str, precision: torch.dtype) -> Framing:
    with _as_bad_input(source):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype=precision, use_safetensors=True, trust_remote_code=False
        )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if not tokenizer.chat_template:
        return Framing(before=tokenizer.bos_token or "")
    # The template is rendered this once. It is not append-only, so an episode never passes through it.
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": _MESSAGE}], tokenize=False, add_generation_prompt=True
    )
    before, _, after = chat.partition(_MESSAGE)
    return Framing(before=before, after=after)


@contextmanager
def _as_bad_input(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise InvalidInput(f"spec.model.pretrained: cannot load {source}: {str(error).splitlines()[0]}") from None
