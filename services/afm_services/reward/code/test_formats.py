"""The forms in which a task gives its tests. docs/guides/verifiers.md shows each."""

import json
import sys
from typing import Annotated, Any, Self, TypedDict

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, model_validator

from afm.core.errors import InvalidInput
from afm.core.records import Record, validated
from afm_services.reward.code.harness import LONG_INTEGER

MAX_TESTS = 2000

_Stream = Annotated[str, BeforeValidator(lambda text: "\n".join(map(str, text)) if isinstance(text, list) else text)]


class _Tests(Record):
    model_config = ConfigDict(extra="ignore", coerce_numbers_to_str=True)

    @model_validator(mode="after")
    def _pair_up(self) -> Self:
        if len(getattr(self, "inputs", ())) != len(getattr(self, "outputs", ())):
            raise ValueError("There must be one output for each input")
        return self


class StreamTests(_Tests):
    inputs: list[_Stream] = Field(min_length=1, max_length=MAX_TESTS, validation_alias=AliasChoices("stdin", "inputs"))
    outputs: list[_Stream] = Field(validation_alias=AliasChoices("expected_output", "outputs"))


class CallTests(_Tests):
    fn_name: str
    inputs: list[list[Any]] = Field(min_length=1, max_length=MAX_TESTS)
    outputs: list[Any]


class AssertTests(_Tests):
    test: str = Field(pattern=r"\S", validation_alias=AliasChoices("test", "functional"))
    entry_point: str = ""
    prompt: str = ""
    """Code that the prediction continues."""


Tests = StreamTests | CallTests | AssertTests


class PackedTests(TypedDict, total=False):
    """Tests as a few strings, which cross from a worker quickly however many values they hold."""

    error: str
    streams: list[tuple[str, str]]
    harness_input_json: str
    outputs_json: str


def pack_tests(answer: str) -> PackedTests:
    try:
        tests = _read_tests(answer)
    except InvalidInput as error:
        return {"error": str(error)}
    if isinstance(tests, StreamTests):
        return {"streams": list(zip(tests.inputs, tests.outputs, strict=True))}
    harness_input = dict(tests)
    outputs = harness_input.pop("outputs", [])
    return {"harness_input_json": _compact(harness_input), "outputs_json": _compact(outputs)}


def read_json(text: str) -> Any:
    """An integer with more digits than Python converts is kept as text, in an object of its own."""
    longest = sys.int_info.default_max_str_digits
    return json.loads(text, parse_int=lambda digits: int(digits) if len(digits) <= longest else {LONG_INTEGER: digits})


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _read_tests(answer: str) -> Tests:
    if not answer.lstrip().startswith("{"):
        return validated(AssertTests, {"test": answer}, "The tests")
    try:
        values = read_json(answer)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"The tests are not valid JSON: {error}") from None
    if "test" in values or "functional" in values:
        return validated(AssertTests, values, "The tests")
    return (
        validated(CallTests, values, "The tests")
        if values.get("fn_name")
        else validated(StreamTests, values, "The tests")
    )
