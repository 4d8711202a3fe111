"""Dialects: the text formats in which a model plans, calls tools and answers."""

from afm.agent.dialects.a2fm import A2fmDialect
from afm.agent.dialects.base import Dialect, TagDialect
from afm.agent.dialects.code import CodeDialect
from afm.agent.dialects.mhqa import MultiHopDialect
from afm.agent.dialects.native import NativeDialect
from afm.agent.dialects.web import WebDialect
from afm.core.errors import InvalidInput
from afm.core.habits import NATIVE

_TAG_DIALECTS: dict[str, TagDialect] = {
    "a2fm": A2fmDialect(),
    "web": WebDialect(),
    "mhqa": MultiHopDialect(),
    "code": CodeDialect(),
}
_DIALECTS: dict[str, Dialect] = {**_TAG_DIALECTS, NATIVE: NativeDialect()}

ALL_TAGS = tuple(sorted({tag for dialect in _DIALECTS.values() for tag in dialect.tags}))


def dialect_named(name: str) -> Dialect:
    if name not in _DIALECTS:
        raise InvalidInput(f"Unknown dialect {name!r}; this release has: {', '.join(_DIALECTS)}")
    return _DIALECTS[name]


def tag_dialect_named(name: str) -> TagDialect:
    if dialect_named(name) is _DIALECTS[NATIVE]:
        raise InvalidInput(f"This needs a tag dialect, not {NATIVE}: {', '.join(_TAG_DIALECTS)}")
    return _TAG_DIALECTS[name]
