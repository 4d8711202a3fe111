"""The base classes and constrained types that every record and setting is made of."""

import hashlib
import json
import re
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    StringConstraints,
    ValidationError,
)
from pydantic.alias_generators import to_camel
from pydantic_core import CoreSchema

from afm.core.errors import InvalidInput

DEFAULT_PROJECT = "default"
DEFAULT_CORPUS = "default"
WEB = "web"  # In place of a corpus's name.
PRODUCTION = "production"
CHAT = "chat/"  # Leads the name of a chat model. No registered model's name has a slash.

MAX_TEXT_CHARACTERS = 1_000_000
MAX_ANSWER_CHARACTERS = 32_000_000

NAME = r"^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$"
VERSION_REFERENCE = NAME.removesuffix("$") + ":[1-9][0-9]{0,8}$"
TOOL_ID = r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$"
REQUEST_ID = r"^[A-Za-z0-9][A-Za-z0-9_.:-]*$"
HTTP_URL = r"^https?://[^\s/?#]+\S*$"
DEVICE = r"^(cpu|mps|cuda(:[0-9]+)?)?$"

_SURROGATE = re.compile(r"[\ud800-\udfff]")


def without_lone_surrogates(value: object) -> object:
    """In text, half a surrogate pair, which no file or message can carry, becomes U+FFFD."""
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()  # Many times quicker than a search.
        except UnicodeEncodeError:
            return _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", value)
    return value


def is_empty(value: object) -> bool:
    """For `exclude_if`: a record that does not use a newer field is stored and digested as it was without it."""
    return not value


Prose = Annotated[str, BeforeValidator(without_lone_surrogates)]
# Safe as a folder's name and as a Kubernetes label, and too short to be taken for an artifact's id.
Name = Annotated[str, StringConstraints(pattern=NAME, max_length=63)]
Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
Label = Annotated[str, StringConstraints(max_length=512), BeforeValidator(without_lone_surrogates)]
Text = Annotated[str, StringConstraints(max_length=MAX_TEXT_CHARACTERS)]
Question = Annotated[str, StringConstraints(pattern=r"\S", max_length=MAX_TEXT_CHARACTERS)]
Share = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**64)]

_PLAIN_MESSAGES = {
    HTTP_URL: "Must be a URL that starts with http:// or https://",
    TOOL_ID: "Use letters, digits, '_', '.' and '-'",
    REQUEST_ID: (
        "A response that was not stored has no id: serve with AFM_STORE_REQUESTS to store responses. "
        "An id consists of letters, digits, '_', '.', ':' and '-'"
    ),
    DEVICE: "Use cpu, cuda, cuda:N or mps",
    NAME: "Use lower-case letters and digits, with '-', '_' or '.' between them",
    VERSION_REFERENCE: "Must be NAME:VERSION",
    r"\S": "Must not be blank",
}


class Record(BaseModel):
    """An immutable value that is checked when it is made."""

    # An error that no one expects is logged, so it must not quote a question or a key.
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True, hide_input_in_errors=True
    )

    names_every_bad_item: ClassVar[bool] = False
    """Otherwise each list and map is checked up to its first bad item, so that errors cannot outgrow the input."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /) -> CoreSchema:
        schema = handler(source)
        if not cls.names_every_bad_item:
            _fail_fast(handler.resolve_ref_schema(schema).get("schema"), cls)
        return schema


def _fail_fast(schema: object, owner: type) -> None:
    """Records within the owner have their own say."""
    if isinstance(schema, list):
        for part in schema:
            _fail_fast(part, owner)
    elif isinstance(schema, dict) and not (schema.get("type") == "model" and schema["cls"] is not owner):
        if schema.get("type") in ("list", "tuple", "dict"):
            schema["fail_fast"] = True
        for key, part in schema.items():
            if key != "default" or schema.get("type") != "default":
                _fail_fast(part, owner)


class CelRule(NamedTuple):
    """What a validator checks, in CEL, so that Kubernetes refuses the same. A field that was left out has no value."""

    rule: str
    message: str
    field: str = ""


def cel_field(path: str, default: object) -> str:
    """In CEL, the value at this path of a Spec, which a resource may leave out."""
    return f"self.?{path.replace('.', '.?')}.orValue({json.dumps(default)})"


class Spec(Record):
    """A record that users write in a recipe, where its fields are spelled in camelCase."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, use_attribute_docstrings=True)

    names_every_bad_item = True

    rules: ClassVar[tuple[CelRule, ...]] = ()
    """They add to those of the base classes."""

    def written(self) -> dict[str, Any]:
        """As its author wrote it: only what was set, in camelCase."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)


class Request(Record):
    project: Name = DEFAULT_PROJECT


RecordT = TypeVar("RecordT", bound=Record)


def describe_problems(error: ValidationError, prefix: str = "") -> str:
    """One line for each problem, led by the field's path. Values are left out: they may be secret or huge."""
    lines = []
    for problem in error.errors(include_url=False, include_input=False)[:20]:
        path = ".".join(str(part)[:200] for part in (prefix, *problem["loc"]) if part != "")
        message = _PLAIN_MESSAGES.get(problem.get("ctx", {}).get("pattern", ""), problem["msg"])
        if problem["type"] == "extra_forbidden":
            message = "Unknown field"
        elif problem["type"] == "string_unicode":
            message = "Is not Unicode text: it holds half a surrogate pair, such as \\ud83d, or undecodable bytes"
        elif problem["type"] == "iteration_error":
            message = problem["ctx"]["error"].partition(": ")[2]
        message = message.removeprefix("Value error, ")
        lines.append(f"{path}: {message}" if path else message)
    return "\n".join(lines)


def validated(record_type: type[RecordT], values: Any, place: str = "") -> RecordT:
    """Makes a record from outside values, or says what is wrong with them and where they came from."""
    try:
        return record_type.model_validate(values)
    except ValidationError as error:
        raise InvalidInput(f"{place}: {describe_problems(error)}".removeprefix(": ")) from None


def digest_of(*values: object) -> str:
    """A digest of JSON values that is the same on every machine."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def seed_of(*values: object) -> int:
    """An independent seed for each distinct list of values."""
    return int(digest_of(*values)[:16], 16)
