"""A model from the Hugging Face hub or a folder, as a checkpoint of ours. No code that comes with it is run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open

from afm.core.errors import InvalidInput, MissingResource
from afm.core.habits import Framing
from afm.core.yarn import yarn_overrides_of
from afm.text.chat_template import TEMPLATE_FILES
from afm_trainers.training.loading import dequantizing

_MODEL_FILES = ["config.json", "generation_config.json", "model*.safetensors", "model.safetensors.index.json"]
_DEFAULTED = (
    *("max_position_embeddings", "n_positions", "vocab_size", "eos_token_id", "tie_word_embeddings"),
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    "head_dim",
)
_MESSAGE = "\N{OBJECT REPLACEMENT CHARACTER}"


def check_pretrained(source: str, context_length: int) -> None:
    """Reads only the model's configuration."""
    with _as_bad_input(source, "spec.model.pretrained: "):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    try:
        yarn_overrides_of(config.to_dict(), context_length)
    except InvalidInput as error:
        raise InvalidInput(f"spec.agent.limits.contextLength: {context_length} is too long. {error}") from None


def template_folder(source: str) -> Path:
    """Holds the model's chat template. Nothing else of a model on the hub is fetched."""
    with _as_bad_input(source):
        return Path(source if Path(source).is_dir() else snapshot_download(source, allow_patterns=list(TEMPLATE_FILES)))


def read_config_and_tokenizer(source: str, field: str) -> tuple[Any, Any]:
    """No weights are fetched. `field` is the recipe's that names the model."""
    with _as_bad_input(source, f"{field}: "):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        return config, transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def write_pretrained_model(folder: Path, source: str, precision: torch.dtype) -> Framing:
    with _as_bad_input(source):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype=precision, use_safetensors=True, trust_remote_code=False, **dequantizing(source)
        )
    model.save_pretrained(folder)
    return _write_tokenizer(folder, source)


def link_pretrained_model(folder: Path, source: str) -> Framing:
    """Its weights are linked as they are, and never loaded, so a model of any size can be brought in."""
    with _as_bad_input(source):
        local = Path(source if Path(source).is_dir() else snapshot_download(source, allow_patterns=_MODEL_FILES))
    for file in {file for pattern in _MODEL_FILES for file in local.glob(pattern)}:
        (folder / file.name).symlink_to(file.resolve())
    if not ((folder / "config.json").exists() and any(folder.glob("*.safetensors"))):
        raise InvalidInput(f"{source} needs a config.json and weights in safetensors files")
    _check_weights(folder, source)
    _write_defaults(folder, source)
    return _write_tokenizer(folder, source)


def _write_defaults(folder: Path, source: str) -> None:
    """Spells out what the configuration leaves to its architecture, for the parts that read it without transformers."""
    file = folder / "config.json"
    with _as_bad_input(source):
        given = json.loads(file.read_bytes())
        if not isinstance(given, dict):
            raise ValueError("its config.json is not an object")
        if given.get("model_type") not in transformers.CONFIG_MAPPING:
            return
        whole = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict()
    defaults = {key: whole[key] for key in _DEFAULTED if key not in given and whole.get(key) is not None}
    rope = given.get("rope_parameters") or given.get("rope_scaling") or {}
    if whole.get("rope_parameters") and not (given.get("rope_theta") or rope.get("rope_theta")):
        defaults["rope_parameters"] = whole["rope_parameters"]
    if defaults:
        file.unlink()  # It is a link to the user's own.
        file.write_text(json.dumps(given | defaults, indent=2), encoding="utf-8")


def _check_weights(folder: Path, source: str) -> None:
    """Reads only their headers, which say how long each file must be."""
    index, names = folder / "model.safetensors.index.json", {file.name for file in folder.glob("*.safetensors")}
    if index.exists():
        with _as_bad_input(source):
            shards = set(json.loads(index.read_bytes()).get("weight_map", {}).values())
        if missing := sorted(shards - names):
            raise InvalidInput(f"{source} lacks {missing[0]}, which its index lists")
    for name in sorted(names):
        try:
            safe_open(folder / name, "pt")
        except (SafetensorError, OSError):
            raise InvalidInput(f"{source}: {name} is not whole. Was it cut short, or left as a Git LFS link?") from None


def _write_tokenizer(folder: Path, source: str) -> Framing:
    with _as_bad_input(source):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    tokenizer.save_pretrained(folder)
    if not tokenizer.chat_template:
        return Framing(before=tokenizer.bos_token or "")
    # A tag dialect puts a bare question into this wrapper.
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": _MESSAGE}], tokenize=False, add_generation_prompt=True
    )
    before, _, after = chat.partition(_MESSAGE)
    return Framing(before=before, after=after)


@contextmanager
def _as_bad_input(source: str, field: str = "") -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        error_type = MissingResource if isinstance(error, OSError) and not Path(source).is_dir() else InvalidInput
        raise error_type(f"{field}cannot load {source}: {str(error).splitlines()[0]}") from None
