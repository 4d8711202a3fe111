"""Reads a recipe's YAML and applies --set to it."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from itertools import chain
from operator import getitem
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from afm.core.errors import InvalidInput
from afm.core.records import RecordT, describe_problems
from afm.recipe.manifest import Recipe
from afm.recipe.rl import GroupsSpec, GuardsSpec

MAX_RECIPE_BYTES = 2**20
MAX_EXPANDED_CHARACTERS = 8 * 2**20
MAX_EXPANDED_VALUES = 200_000
STAGE_SECTIONS = ("model", "distill", "sft", "rl", "evaluate", "promote")

_TOP_FIELDS = ("apiVersion", "kind", "metadata", "spec")
_PATH_FIELDS = (
    *(("tasks", "file"), ("tasks", "folder"), ("tasks", "corpus")),
    *(("model", "pretrained"), ("rl", "teacher", "pretrained"), ("agent", "instructionsFile")),
)
_PROGRAMS = (("agent", "program"), ("distill", "team", "program"))
_LISTS_OF_FILES = (("distill", "imports"), ("distill", "overlap", "sets"), ("environments",))
_FILES = {"spec", "spec.tasks", "spec.tasks.files"}  # Setting one of these replaces `tasks.files`.
_SECTIONS_WITH_ALIASES = {"spec.rl.groups": GroupsSpec.field_names(), "spec.rl.guards": GuardsSpec.field_names()}


def load_recipe(path: Path, overrides: Sequence[str] = (), folder: Path | None = None) -> Recipe:
    """Paths in the file are relative to `folder`, by default its own, and those in overrides to the current one."""
    document = read_yaml(path)
    if not isinstance(document, dict):
        raise InvalidInput(f"{path} is not a recipe: it needs the fields {', '.join(_TOP_FIELDS)}")
    if isinstance(document.get("spec"), dict):
        refuse_empty_stages(document["spec"])
    _make_paths_absolute(document, folder or path.parent)
    overridden: set[str] = set()
    for override in overrides:
        _apply_override(override, document, overridden)
    _place_task_files(document, Path.cwd() if _FILES & overridden else folder or path.parent, overridden)
    _make_paths_absolute(document, Path.cwd())
    return validate_strictly(Recipe, document)


def refuse_empty_stages(spec: Mapping[str, object]) -> None:
    for section in STAGE_SECTIONS:
        if section in spec and spec[section] is None:
            raise InvalidInput(
                f"spec.{section}: Is empty. Write `{section}: {{}}` for the defaults, or remove the line"
            )


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            source = file.read(MAX_RECIPE_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"{path}: {error.strerror}") from None
    if len(source) > MAX_RECIPE_BYTES:
        raise InvalidInput(f"{path} is over {MAX_RECIPE_BYTES:,} bytes, which is too large for a recipe")
    return _parse_yaml(source, str(path))


def validate_strictly(spec_type: type[RecordT], values: Any, path: str = "") -> RecordT:
    """Validates as Kubernetes would: camelCase only, and no `true` or "3" where a number belongs."""
    try:
        return spec_type.model_validate_json(json.dumps(values), strict=True, by_alias=True, by_name=False)
    except ValidationError as error:
        raise InvalidInput(describe_problems(error, path)) from None


def _parse_yaml(source: bytes | str, place: str) -> Any:
    """Plain JSON values. Aliases are expanded under a limit, so that a few lines cannot fill the memory."""
    try:
        yaml = YAML(typ="safe", pure=True)
        if (root := yaml.compose(source)) is None:
            return None
        _require_small_expansion(root, place)
        return json.loads(json.dumps(yaml.constructor.construct_document(root), default=str))
    except MarkedYAMLError as error:
        number = error.problem_mark.line
        lines = (source.decode(errors="replace") if isinstance(source, bytes) else source).split("\n")
        near = "\n".join(lines[max(number - 1, 0) : number + 1])[:200]
        raise InvalidInput(f"{place}, line {number + 1}: {error.problem}, in {near!r}") from None
    except (YAMLError, ValueError, TypeError) as error:
        raise InvalidInput(f"{place} is not valid YAML in UTF-8: {error}") from None
    except RecursionError:
        raise InvalidInput(f"{place} is nested too deeply") from None


def _require_small_expansion(root: Node, place: str) -> None:
    """Counts before anything is built, since building is what copies the entries that a merge key names."""
    sizes: dict[int, tuple[int, int] | None] = {}

    def size_of(node: Node) -> tuple[int, int]:
        if isinstance(node, ScalarNode):
            return 1, len(node.value)
        if id(node) not in sizes:
            sizes[id(node)] = None
            parts = [size_of(part) for part in (chain(*node.value) if isinstance(node, MappingNode) else node.value)]
            values, characters = 1 + sum(part[0] for part in parts), sum(part[1] for part in parts)
            if values > MAX_EXPANDED_VALUES or characters > MAX_EXPANDED_CHARACTERS:
                limits = f"{MAX_EXPANDED_VALUES:,} values or {MAX_EXPANDED_CHARACTERS:,} characters"
                raise InvalidInput(f"{place}: its contents and aliases expand to over {limits}")
            sizes[id(node)] = values, characters
        if not (size := sizes[id(node)]):
            raise ValueError("an alias is inside what it stands for")
        return size

    size_of(root)


def _apply_override(override: str, document: dict[str, Any], overridden: set[str]) -> None:
    """It replaces the file's value under either of a field's names. `overridden` collects the paths that were set."""
    path, equals, value = override.partition("=")
    keys = path.strip().split(".")
    if not equals or not all(keys) or len(keys) > 16:
        raise InvalidInput(f"--set {override}: write it as --set rl.steps=20")
    if keys[0] not in _TOP_FIELDS:
        keys.insert(0, "spec")
    section: Any = document
    for depth, key in enumerate(keys[:-1], 1):
        if isinstance(section, list):
            section = dict(zip(map(str, range(len(section))), section, strict=True)).get(key)
        else:
            section[key] = section = {} if section.get(key) is None else section[key]
        if not isinstance(section, dict | list if depth < len(keys) - 1 else dict):
            raise InvalidInput(f"--set {path}: {'.'.join(keys[:depth])} has no fields")
    parent = ".".join(keys[:-1])
    for names in _SECTIONS_WITH_ALIASES.get(parent, ()):
        for name in names:
            if keys[-1] in names and f"{parent}.{name}" not in overridden:
                section.pop(name, None)
    overridden.add(".".join(keys))
    section[keys[-1]] = _parse_yaml(value, f"--set {path}")


def _place_task_files(document: dict[str, Any], folder: Path, overridden: set[str]) -> None:
    """Gives `tasks.files` their default folder. One that `--set` names by itself is in the current folder."""
    with suppress(KeyError, TypeError, AttributeError):
        tasks = document["spec"]["tasks"]
        if tasks["files"] and tasks.get("folder") is None:
            tasks["folder"] = str(folder)
        for number, entry in enumerate(tasks["files"]):
            if f"spec.tasks.files.{number}.file" in overridden:
                entry["file"] = str(Path.cwd() / os.path.expanduser(entry["file"]))  # noqa: PTH111


def _make_paths_absolute(document: dict[str, Any], folder: Path) -> None:
    """A missing or misshapen section is for validation to report."""
    fields: list[tuple[str | int, ...]] = list(_PATH_FIELDS)
    for keys in _LISTS_OF_FILES:
        with suppress(KeyError, TypeError):
            fields += [(*keys, index, "file") for index in range(len(reduce(getitem, keys, document["spec"])))]
    for keys in _PROGRAMS:
        with suppress(KeyError, TypeError, AttributeError):
            program = reduce(getitem, keys, document["spec"])
            if program.get("command") is not None:
                program.setdefault("folder", ".")
            fields.append((*keys, "folder"))
            if isinstance(program["files"], list):
                fields += [(*keys, "files", index) for index in range(len(program["files"]))]
    for *route, field in fields:
        with suppress(KeyError, TypeError):
            section = reduce(getitem, route, document["spec"])
            value = section[field]
            if isinstance(value, str) and (field != "pretrained" or value.startswith((".", "/", "~"))):
                if "\0" in value:
                    raise InvalidInput(f"spec.{'.'.join(map(str, route))}.{field}: a path cannot hold a NUL character")
                section[field] = str((folder / os.path.expanduser(value)).resolve())  # noqa: PTH111
