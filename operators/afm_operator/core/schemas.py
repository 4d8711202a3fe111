"""Turns a Pydantic model into the structural schema that a CRD needs.

It has no defaults: the API server would write them into the resource, and some depend on other fields.
"""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from afm.core.records import Spec
from afm_operator.core.resources import Manifest

_KEPT = ("type", "description", "enum", "pattern", "required", "x-kubernetes-validations")
_KEPT_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_ANYTHING = {"x-kubernetes-preserve-unknown-fields": True}
_LARGEST_BOUND = 2**53  # The API server holds bounds as floats.


class _WithRules(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        made = super().model_schema(schema)
        if rules := [rule for base in reversed(schema["cls"].__mro__) for rule in vars(base).get("rules", ())]:
            made["x-kubernetes-validations"] = [
                {"rule": rule, "message": message, **({"fieldPath": field} if field else {})}
                for rule, message, field in rules
            ]
        return made


def structural_schema(model: type[Spec]) -> Manifest:
    schema = model.model_json_schema(schema_generator=_WithRules)
    return _convert(schema, schema.get("$defs", {}))


def _convert(schema: Manifest, definitions: Manifest) -> Manifest:
    if "$ref" in schema:
        return _convert(definitions[schema["$ref"].rpartition("/")[2]] | _without(schema, "$ref"), definitions)
    if "anyOf" in schema:
        return _union(schema, definitions)
    made = {key: schema[key] for key in (*_KEPT, *_KEPT_COUNTS) if key in schema} | _bounds(schema)
    if "const" in schema:
        made["enum"] = [schema["const"]]
    if schema.get("format") == "date-time":
        made["format"] = "date-time"
    if isinstance(default := schema.get("default"), int | float | str) and default != "":
        made["description"] = f"{made.get('description', '')} Default: {json.dumps(default)}.".strip()
    if "items" in schema:
        made["items"] = _convert(schema["items"], definitions)
    if "properties" in schema:
        made["properties"] = {name: _convert(field, definitions) for name, field in schema["properties"].items()}
    elif schema.get("type") == "object":
        made |= _mapping(schema, definitions)
    return made if "type" in made else made | _ANYTHING


def _union(schema: Manifest, definitions: Manifest) -> Manifest:
    choices = [choice for choice in schema["anyOf"] if choice.get("type") != "null"]
    rest = _without(schema, "anyOf")
    if len(choices) == 1:
        made = _convert(choices[0] | rest, definitions)
    elif [choice.get("type") for choice in choices] == ["integer", "string"]:
        made = _without(_convert(choices[1] | rest, definitions), "type") | {"x-kubernetes-int-or-string": True}
    else:
        made = _convert(rest, definitions)
    # A null that is written out can mean more than a field that is left out, so it must not be dropped.
    return made | ({"nullable": True} if len(choices) < len(schema["anyOf"]) else {})


def _mapping(schema: Manifest, definitions: Manifest) -> Manifest:
    values = next(iter(schema.get("patternProperties", {}).values()), schema.get("additionalProperties"))
    values = _convert(values, definitions) if isinstance(values, dict) else _ANYTHING
    if values == _ANYTHING:  # As a map of untyped values, the field would be hidden from rules.
        return _ANYTHING
    if keys := _convert(schema.get("propertyNames", {}), definitions).get("enum"):
        return {"properties": dict.fromkeys(keys, values)}
    return {"additionalProperties": values}


def _bounds(schema: Manifest) -> dict[str, Any]:
    bounds: dict[str, Any] = {}
    for closed, open_ in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if (bound := schema.get(closed, schema.get(open_))) is not None and abs(bound) <= _LARGEST_BOUND:
            bounds |= {closed: bound} if closed in schema else {closed: bound, open_: True}
    return bounds


def _without(schema: Manifest, key: str) -> Manifest:
    return {name: value for name, value in schema.items() if name != key}
