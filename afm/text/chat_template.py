"""A checkpoint's chat template, rendered as transformers renders it, but without transformers."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from afm.core.errors import InvalidInput

TEMPLATE_FILE = "chat_template.jinja"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
TEMPLATE_FILES = (TEMPLATE_FILE, TOKENIZER_CONFIG_FILE, "additional_chat_templates/tool_use.jinja")
MAX_TEMPLATE_CHARACTERS = 200_000

_DICT_ATTRIBUTES = frozenset(dir(dict))


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: tuple[tuple[str, str], ...] = ()
    """Such as `bos_token`, by the names under which the template knows them."""
    tool_use_source: str = ""
    """A few checkpoints have a second template, for conversations with tools."""

    @classmethod
    def from_json(cls, text: str) -> "ChatTemplate | None":
        if not text:
            return None
        given = json.loads(text)
        return cls(given["source"], tuple(given["special_tokens"].items()), given["tool_use_source"])

    @classmethod
    def load(cls, checkpoint: Path) -> "ChatTemplate | None":
        return cls.from_json(read_template_json(checkpoint))

    def render(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]] = (), *, for_reply: bool
    ) -> str:
        """Text in the messages acts as whatever it spells, so escape it first."""
        variables = {"messages": messages, "tools": tools or None, "documents": None, **dict(self.special_tokens)}
        try:
            template = _compiled((tools and self.tool_use_source) or self.source)
            return str(template.render(variables, add_generation_prompt=for_reply))
        except Exception as error:  # noqa: BLE001 A template is a program, and can fail as any can.
            raise InvalidInput(f"The model's chat template refuses the conversation: {str(error)[:300]}") from None


def read_template_json(checkpoint: Path) -> str:
    """What `ChatTemplate.from_json` takes. It is empty if the checkpoint has no template."""
    try:
        default, config_text, tool_use = (
            file.read_text(encoding="utf-8") if (file := checkpoint / name).exists() else "" for name in TEMPLATE_FILES
        )
        config = json.loads(config_text or "{}")
        inline = config.get("chat_template") or ""
        named = {"default": inline} if isinstance(inline, str) else {one["name"]: one["template"] for one in inline}
        tokens = {name: one.get("content") if isinstance(one, dict) else one for name, one in config.items()}
    except (ValueError, AttributeError, KeyError, TypeError):
        raise InvalidInput(f"The model's {TOKENIZER_CONFIG_FILE} or {TEMPLATE_FILE} cannot be read") from None
    if not (source := default or named.get("default")):
        return ""
    special = {name: token for name, token in tokens.items() if name.endswith("_token") and isinstance(token, str)}
    tool_use = tool_use or named.get("tool_use", "")
    return json.dumps({"source": source, "special_tokens": special, "tool_use_source": tool_use})


@lru_cache(maxsize=32)
def _compiled(source: str) -> Any:
    """A template comes with a model, so it runs in Jinja's sandbox."""
    from jinja2 import ext, sandbox  # Only the services' extra brings it.

    class Generation(ext.Extension):
        """`{% generation %}` marks the assistant's text for other trainers, and changes no output."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    class Sandbox(sandbox.ImmutableSandboxedEnvironment):
        def getattr(self, obj: Any, attribute: str) -> Any:
            """Jinja reaches a key such as `message.role` only after an attribute of that name has raised an error."""
            if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
                return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
            return super().getattr(obj, attribute)

    if len(source) > MAX_TEMPLATE_CHARACTERS:
        raise ValueError(f"a template holds at most {MAX_TEMPLATE_CHARACTERS:,} characters")
    environment = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_now)
    return environment.from_string(source)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _now(pattern: str) -> str:
    return datetime.now().astimezone().strftime(pattern)
