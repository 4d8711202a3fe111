"""The pages of settings and of a recipe's fields, from their JSON Schemas."""

import ast
import inspect
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from pydantic import AliasChoices

from afm.recipe.schema import recipe_schema
from afm.runtime.settings import Settings
from afm.runtime.settings.models import ChatModelSettings
from infra.reference.markdown import code, table

Schema = dict[str, Any]

_SETTINGS = """\
# Settings

These variables describe a machine or a pod. What a run does is in its [recipe](recipe.md).
A variable that takes several values has `|` or `,` between them, and an empty one counts as unset.
Keys come only from variables, and reach no log or record."""
_CHAT_MODELS = """\
## Chat models

The fields of each entry of `AFM_CHAT_MODELS`. [Serving](../guides/serving.md#chat-models) has an example."""
_RECIPE = """\
# Recipe fields

[Recipes](../guides/recipes.md) explains the file. In a name, `[]` stands for each entry of a list."""
_NOTES = {
    "tasks": "Set `file`, which is a [task file](../guides/tasks.md), or `generator`. "
    "`production` adds to either, or stands alone.",
    "agent": "The habits that the run's checkpoints carry. These are `a2fm`'s defaults, and "
    "[other dialects](../internals/methods.md#the-chain-of-agents-dialects) have their own.",
    "upstream": "The run's terms for [calls to the outside](../guides/tools.md#calls-to-the-outside).",
    "model": "Set one of `pretrained`, `registered` and `scratch`.",
    "distill": "Set `team`, `teacher` or `imports`. [Distilling](../guides/distilling.md) explains them.",
    "sft": "See [Training](../guides/training.md).",
    "rl": "The defaults of `groups`, `reward` and `objective` are GRPO's, and "
    "[the others](../guides/rl.md#algorithms) change a few.",
    "promote": "Set `baseline`, `floor` or both. [Methods](../internals/methods.md#the-gate) has the gate's rules.",
    "cluster": "Only [Kubernetes](../operating/pipelines.md) reads this. Its sections have the fields of "
    "[any pod](../operating/pipelines.md#pods), a [TrainingJob](../operating/pipelines.md#fields), "
    "an [AgentModel](../operating/releases.md) and a [Promotion](../operating/releases.md#fields).",
}
_COLUMNS = ("Default", "Takes", "")
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_LARGEST_SHOWN_BOUND = 10**7


def settings_page() -> Iterator[str]:
    schema = Settings.model_json_schema(by_alias=False)
    descriptions = {name: text for base in reversed(Settings.__mro__) for name, text in _docstrings(base)}
    rows = []
    for name, field in sorted(schema["properties"].items()):
        aliases = Settings.model_fields[name].validation_alias
        others = aliases.choices[1:] if isinstance(aliases, AliasChoices) else []
        field = _resolved(field, schema) | {"description": descriptions.get(name, "")}
        *cells, description = _row(f"AFM_{name.upper()}", field)
        rows.append([*cells, description + (f" Also read: {', '.join(map(code, others))}." if others else "")])
    chat = ChatModelSettings.model_json_schema()
    yield from (_SETTINGS, table(["Variable", *_COLUMNS], rows), _CHAT_MODELS)
    yield table(["Field", *_COLUMNS], _rows(chat, chat, deep=False))


def recipe_page() -> Iterator[str]:
    schema = recipe_schema()
    metadata, spec = (_resolved(schema["properties"][name], schema) for name in ("metadata", "spec"))
    fields = {name: _resolved(field, schema) for name, field in spec["properties"].items()}
    plain = [_row(f"spec.{name}", field) for name, field in fields.items() if "properties" not in field]
    yield from (_RECIPE, table(["Field", *_COLUMNS], [*_rows(metadata, schema, "metadata."), *plain]))
    for name, section in fields.items():
        if "properties" in section:
            rows = _rows(section, schema, deep=name != "cluster")
            yield from (f"## {name}", _NOTES.get(name, ""), table(["Field", *_COLUMNS], rows))


def _rows(section: Schema, root: Schema, prefix: str = "", deep: bool = True) -> Iterator[list[str]]:
    for name, field in section["properties"].items():
        field = _resolved(field, root)
        if name in (section.get("default") or {}):
            field["default"] = section["default"][name]
        inner, joint = (_resolved(field["items"], root), "[].") if "items" in field else (field, ".")
        has_rows = deep and "properties" in inner
        if "description" in field or not has_rows:
            yield _row(prefix + name, field, is_required=name in section.get("required", ()))
        if has_rows:
            yield from _rows(inner, root, prefix + name + joint)


def _row(name: str, field: Schema, is_required: bool = False) -> list[str]:
    if not field.get("description"):
        raise SystemExit(f"{name} needs a docstring")
    default = "Required" if is_required else "" if "properties" in field else code(field.get("default"))
    return [code(name), default, _values(field), field["description"]]


def _values(field: Schema) -> str:
    if choices := field.get("items", field).get("enum"):
        return ", ".join(map(code, choices))
    bounds = {sign: field[key] for key, sign in _BOUNDS.items() if field.get(key, float("inf")) < _LARGEST_SHOWN_BOUND}
    if bounds.keys() == {"≥", "≤"}:
        return f"{bounds['≥']:,.10g} to {bounds['≤']:,.10g}"
    return ", ".join(f"{sign} {bound:,.10g}" for sign, bound in bounds.items())


def _resolved(field: Schema, root: Schema) -> Schema:
    """Without a reference or a null. A class's docstring is for those who read the code."""
    field = field.get("anyOf", [{}])[0] | field
    target: Schema = root["$defs"][field["$ref"].rpartition("/")[2]] if "$ref" in field else {}
    return {**{key: value for key, value in target.items() if key != "description"}, **field}


def _docstrings(settings: type) -> Iterator[tuple[str, str]]:
    """pydantic could read these too, but would do so at every start of the command."""
    if settings.__module__.startswith("afm."):
        for pair in pairwise(ast.iter_child_nodes(ast.parse(inspect.getsource(settings)).body[0])):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    yield name, text
