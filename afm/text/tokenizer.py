"""A checkpoint's tokenizer, without torch or transformers."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import tokenizers
from tokenizers.decoders import DecodeStream

from afm.core.offload import LONG_TEXT_CHARACTERS
from afm.core.records import digest_of

TOKENIZER_FILE = "tokenizer.json"


class Tokenizer:
    def __init__(self, tokenizer_json: str) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        definition = json.loads(tokenizer_json)
        self.fingerprint = digest_of(
            [definition.get(part) for part in ("model", "added_tokens", "normalizer", "pre_tokenizer")]
        )
        self.control_tokens: tuple[str, ...] = tuple(
            token["content"]
            for token in definition["added_tokens"]
            if token["special"] or token["content"].startswith(("<", "["))
        )

    @classmethod
    def load(cls, checkpoint: Path) -> "Tokenizer":
        return cls((checkpoint / TOKENIZER_FILE).read_text(encoding="utf-8"))

    def encode(self, text: str) -> tuple[int, ...]:
        """Control tokens in the text act as such: escape foreign text first."""
        if len(text) >= LONG_TEXT_CHARACTERS:  # Only the batch call releases the GIL.
            return tuple(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        return tuple(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(token_ids), skip_special_tokens=False))

    def piecewise_decoder(self) -> Callable[[Sequence[int]], str]:
        """Gives the text that each further stretch of ids adds. Half a character waits for its other half."""
        stream = DecodeStream(skip_special_tokens=False)
        return lambda token_ids: "".join(stream.step(self._tokenizer, token) or "" for token in token_ids)
