"""Dialects: the text formats in which a model plans, calls tools and answers."""

from afm.agent.dialects.a2fm import A2fmDialect
from afm.agent.dialects.base import Dialect
from afm.agent.dialects.code import CodeDialect
from afm.agent.dialects.mhqa import MultiHopDialect
from afm.agent.dialects.web import WebDialect
from afm.core.errors import InvalidInput

_DIALECTS: dict[str, Dialect] = {
    "a2fm": A2fmDialect(),
    "web": WebDialect(),
    "mhqa": MultiHopDialect(),
    "code": CodeDialect(),
}

ALL_TAGS = tuple(sorted({tag for dialect in _DIALECTS.values() for tag in dialect.tags}))


def dialect_named(name: str) -> Dialect:
    if name not in _DIALECTS:
        raise InvalidInput(f"Unknown dialect {name!r}; this release has: {', '.join(_DIALECTS)}")
    return _DIALECTS[name]
