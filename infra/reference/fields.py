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
from afm.runtime.settings.oidc import OidcIssuer
from infra.reference.markdown import code, table

Schema = dict[str, Any]

_SETTINGS = """\
# Settings

This page lists every environment variable that configures a machine or a pod: where state is kept, which servers and
providers to use, and their limits. To change what a run does, edit its [recipe](recipe.md) instead.

To give a variable several values, separate them with `|` or `,`. An empty variable counts as unset.
Keys are read only from variables, and are never written to a log or a stored record."""
_CHAT_MODELS = """\
## Chat models

`AFM_CHAT_MODELS` is a JSON object with one entry for each hosted model, and each entry takes the fields below.
They can also be spelled in snake case, such as `retry_seconds`.
The [serving guide](../guides/serving.md) has an example."""
_OIDC_ISSUERS = """\
## OIDC issuers

`AFM_OIDC_ISSUERS` is a JSON list with one entry for each provider of tokens, and each entry takes the fields below.
[Security](../operating/security.md#tokens) has examples."""
_RECIPE = """\
# Recipe fields

This page lists every field that a recipe can have, with its default and the values that it takes. Use it to look a
field up. To learn how to write a recipe, read the [recipes guide](../guides/recipes.md) first.

Each heading below is a section under the recipe's `spec`. On the command line, `--set rl.groups.size=16` sets the field
`groups.size` of the section `rl`. In a name, `[]` stands for each entry of a list. A share is a number from 0 to 1.
The [concepts page](../start/concepts.md) explains the terms."""
# Each follows the section's own description.
_NOTES = {
    "tasks": "Set one of `file`, which is a [task file](../guides/tasks.md), `files` and `generator`. "
    "`production` can be added to any of them, or used alone.",
    "agent": "The defaults below are those of the `a2fm` dialect. "
    "[Other dialects](../internals/methods.md) have their own.",
    "upstream": "External calls go to search providers, web sites and hosted models. "
    "See the [tools guide](../guides/tools.md).",
    "model": "Set exactly one of `pretrained`, `registered` and `scratch`.",
    "distill": "Set `team`, `teacher` or `imports`. The [distilling guide](../guides/distilling.md) explains them.",
    "sft": "See the [training guide](../guides/training.md).",
    "rl": "The defaults shown for `groups`, `reward` and `objective` are GRPO's. "
    "The [RL guide](../guides/rl.md) lists the few that the other algorithms change.",
    "promote": "Set `baseline`, `floor` or both. [Methods](../internals/methods.md) has the gate's rules.",
    "cluster": "[Pipelines](../operating/pipelines.md) lists the fields of a pod and of a TrainingJob, and "
    "[Releases](../operating/releases.md) those of an AgentModel and of a Promotion.",
}
_COLUMNS = ("Default", "Allowed values", "Description")
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_LARGEST_SHOWN_BOUND = 10**7


def setting_descriptions() -> dict[str, str]:
    docstrings = {name: text for base in reversed(Settings.__mro__) for name, text in _docstrings(base)}
    return dict.fromkeys(Settings.model_fields, "") | docstrings


def settings_page() -> Iterator[str]:
    schema = Settings.model_json_schema(by_alias=False)
    descriptions = setting_descriptions()
    rows = []
    for name, field in schema["properties"].items():
        aliases = Settings.model_fields[name].validation_alias
        variable, *others = aliases.choices if isinstance(aliases, AliasChoices) else [f"AFM_{name.upper()}"]
        field = _resolved(field, schema) | {"description": descriptions[name]}
        *cells, description = _row(str(variable), field)
        rows.append(
            [*cells, description + (f" It can also be set as {' or '.join(map(code, others))}." if others else "")]
        )
    chat = ChatModelSettings.model_json_schema()
    yield from (_SETTINGS, table(["Variable", *_COLUMNS], sorted(rows)), _CHAT_MODELS)
    yield table(["Field", *_COLUMNS], _rows(chat, chat, deep=False))
    issuer = OidcIssuer.model_json_schema()
    yield from (_OIDC_ISSUERS, table(["Field", *_COLUMNS], _rows(issuer, issuer)))


def recipe_page() -> Iterator[str]:
    schema = recipe_schema()
    metadata, spec = (_resolved(schema["properties"][name], schema) for name in ("metadata", "spec"))
    fields = {name: _resolved(field, schema) for name, field in spec["properties"].items()}
    fields |= {name: _resolved(field["items"], schema) | field for name, field in fields.items() if "items" in field}
    plain = [_row(f"spec.{name}", field) for name, field in fields.items() if "properties" not in field]
    yield from (_RECIPE, table(["Field", *_COLUMNS], [*_rows(metadata, schema, "metadata."), *plain]))
    for name, section in fields.items():
        if "properties" in section:
            rows = _rows(section, schema, deep=name != "cluster")
            introduction = f"{section['description']} {_NOTES.get(name, '')}".strip()
            yield from (f"## {name}", introduction, table(["Field", *_COLUMNS], rows))


def _rows(section: Schema, root: Schema, prefix: str = "", deep: bool = True) -> Iterator[list[str]]:
    for name, field in section["properties"].items():
        field = _resolved(field, root)
        if field.get("deprecated"):  # An earlier name, which the row of the plain one mentions.
            continue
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
