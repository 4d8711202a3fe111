"""Reads Harbor's task folders. A task carries its files, since the service may be on another machine."""

import json
import re
import tomllib
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from pydantic import ConfigDict, Field

from afm.core.errors import InvalidInput
from afm.core.records import MAX_TEXT_CHARACTERS, Record, validated
from afm.core.tasks import MAX_METADATA_CHARACTERS, Task
from afm.core.workspace import DEFAULT_WORKDIR, WORKSPACE, WorkspaceTask
from afm.readers.questions.options import ReadOptions
from afm.readers.text import read_text, warn_once
from afm.readers.workspaces.dockerfile import Dockerfile, NeedsBuild
from afm.readers.workspaces.folders import TOO_LARGE, Unsupported, files_under

_CONFIG = "task.toml"
_MAX_DEPTH = 3  # Harbor's downloads put each task under a folder or two of their own.
_MAX_CONFIG_CHARACTERS = 100_000
_STOCK_IMAGE = re.compile(r"(docker\.io/)?(library/)?(python(?!:2)|debian|ubuntu)(:(?!.*alpine)[\w.-]+)?")
_CANARY = re.compile(r"\A(?:\s*(?:<!--|#)[^\n]*canary GUID[^\n]*\n)+", re.IGNORECASE)
_HOST_VARIABLE = re.compile(r"\$\{(\w+)(?::-(.*))?\}")
_SIZE = r"(?i)^\s*\d{1,9}(\.\d+)?\s*[KMG]\s*$"
_UNSUPPORTED = ("steps", "agents", "gpus", "tpu", "mcp_servers", "healthcheck", "skills_dir", "environment", "collect")
_WITHOUT_EFFECT = ("version", "schema_version", "task", "source", "build_timeout_sec")


class _Table(Record):
    model_config = ConfigDict(extra="allow")


class _Phase(_Table):
    timeout_sec: float | None = None
    user: str | int | None = None
    network_mode: Literal["public", "no-network", "allowlist"] | None = None
    env: dict[str, str] = Field(default_factory=dict)


class _Verifier(_Phase):
    environment_mode: Literal["shared", "separate"] = "shared"


class _Environment(_Table):
    docker_image: str = ""
    os: str = "linux"
    workdir: str | None = None
    env: dict[str, str] = Field(default_factory=dict)
    network_mode: Literal["public", "no-network", "allowlist"] | None = None
    allow_internet: bool | None = None
    cpus: float | None = None
    memory_mb: int | None = None
    storage_mb: int | None = None
    memory: str | None = Field(default=None, pattern=_SIZE)
    storage: str | None = Field(default=None, pattern=_SIZE)


class _Artifact(_Table):
    source: str


class _Config(_Table):
    metadata: dict[str, Any] = Field(default_factory=dict)
    environment: _Environment = Field(default_factory=_Environment)
    agent: _Phase = Field(default_factory=_Phase)
    verifier: _Verifier = Field(default_factory=_Verifier)
    solution: _Phase = Field(default_factory=_Phase)
    artifacts: list[str | _Artifact] = Field(default_factory=list)


def harbor_folders(path: Path, reading: ReadOptions) -> list[Path]:
    """The tasks' folders at this path, or none if it is a task file, or a folder from which files are included."""
    if path.name == _CONFIG:
        return [path.parent]
    if not path.is_dir():
        return []
    try:
        if any(file.is_file() and _is_named(file, reading.include) for file in path.iterdir()):
            return []
        found = list(_folders_under(path, _MAX_DEPTH))
    except OSError as error:
        raise InvalidInput(f"{error.filename}: {error.strerror}") from None
    if found and (missing := [name for name in reading.include if not any(_is_named(one, [name]) for one in found)]):
        raise InvalidInput(f"{path} has no task named {missing[0]}")
    return [folder for folder in found if not reading.include or _is_named(folder, reading.include)]


def harbor_tasks(folders: Sequence[Path], reading: ReadOptions) -> list[Task]:
    for_rows = (
        "preset",
        "question_key",
        "answer_key",
        "context_key",
        "source_key",
        "solution_key",
        "encoding",
        "sheets",
    )
    if unusable := [name for name in for_rows if getattr(reading, name)]:
        raise InvalidInput(f"{folders[0]} is a Harbor task, for which `{unusable[0]}` has no meaning")
    tasks: dict[str, Task] = {}
    tagged: set[str] = set()
    for folder in folders:
        config = _read_config(folder / _CONFIG)
        tags = {key: _tags_of(config.metadata[key]) for key in reading.tag_keys if key in config.metadata}
        task = _read_task(folder, config, [tag for found in tags.values() for tag in found])
        tagged |= tags.keys()
        if tasks.setdefault(task.id, task) is not task:
            raise InvalidInput(f"{folder}: another task's folder has the same name")
    if missing := [key for key in reading.tag_keys if key not in tagged]:
        raise InvalidInput(f"No task's [metadata] has the tag key {missing[0]!r}")
    return list(tasks.values())


def _is_named(path: Path, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(path.name, pattern) for pattern in patterns)


def _folders_under(folder: Path, depth: int) -> Iterator[Path]:
    if (folder / _CONFIG).exists() or ((folder / "instruction.md").exists() and (folder / "tests").exists()):
        yield folder
    elif depth:
        for inner in sorted(folder.iterdir()):
            if inner.is_dir() and not inner.name.startswith((".", "__MACOSX")):
                yield from _folders_under(inner, depth - 1)


def _read_config(path: Path) -> _Config:
    try:
        return validated(_Config, tomllib.loads(_text_of(path, _MAX_CONFIG_CHARACTERS)), str(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidInput(f"{path} is not valid TOML: {error}") from None


def _text_of(path: Path, max_characters: int) -> str:
    if path.is_symlink():
        raise InvalidInput(f"{path} is a link, and no link is followed in a task")
    return read_text(path, max_characters)


def _tags_of(value: object) -> list[str]:
    return [str(tag).strip() for tag in (value if isinstance(value, list) else [value])]


def _read_task(folder: Path, config: _Config, tags: list[str]) -> Task:
    name, question = folder.resolve().name, ""
    try:
        _refuse_unsupported(folder, config)
        question = _CANARY.sub("", _text_of(folder / "instruction.md", MAX_TEXT_CHARACTERS)).strip()
        if not question:
            raise InvalidInput(f"{folder / 'instruction.md'} is empty")
        given = {key: value for key, value in _workspace_fields(folder, config).items() if value is not None}
        workspace = _supported(given | {"name": name}, config)
        metadata = workspace.model_dump(mode="json", by_alias=True, exclude_defaults=True)
        if len(json.dumps(metadata, ensure_ascii=False)) > MAX_METADATA_CHARACTERS:
            raise Unsupported(TOO_LARGE)
    except Unsupported as error:
        metadata = {"name": name, "unsupported": str(error)}
    except OSError as error:
        raise InvalidInput(f"{error.filename}: {error.strerror}") from None
    fields = {"id": name, "question": question, "tags": list(dict.fromkeys([*tags, WORKSPACE])), "metadata": metadata}
    return validated(Task, fields | {"environment": {"name": WORKSPACE}}, str(folder))


def _refuse_unsupported(folder: Path, config: _Config) -> None:
    tables: dict[str, _Table] = {f"{name}.": table for name, table in config if isinstance(table, _Table)}
    for prefix, table in ({"": config} | tables).items():
        if getattr(table, "network_mode", None) == "allowlist":
            raise Unsupported("A workspace has no list of allowed hosts: set network_mode to public or no-network")
        if getattr(table, "user", None) not in (None, "root", "0", 0):
            raise Unsupported(f"A workspace cannot honour {prefix}user, unless it is root")
        for key, value in (table.model_extra or {}).items():
            if value and key in _UNSUPPORTED:
                raise Unsupported(f"A workspace cannot honour {prefix}{key}")
            if value and key not in _WITHOUT_EFFECT:
                warn_once(f"{_CONFIG}: {prefix}{key[:100]} is not used")
    if config.environment.os.lower() != "linux":
        raise Unsupported("A workspace runs only Linux")
    others = ["environment/docker-compose.y*ml"]
    if config.verifier.environment_mode == "separate":  # Otherwise Harbor does not use these either.
        others += ["tests/Dockerfile", "tests/docker-compose.y*ml"]
    for other in (path for pattern in others for path in folder.glob(pattern)):
        raise Unsupported(f"A workspace has one image and one container, and it has {other.relative_to(folder)}")


def _supported(fields: dict[str, Any], config: _Config) -> WorkspaceTask:
    """Harbor allows what we may not, such as a longer time-out, and that must not keep the other tasks from use."""
    try:
        task = validated(WorkspaceTask, fields)
    except InvalidInput as error:
        raise Unsupported(f"A workspace cannot honour its {error}") from None
    paths = [one if isinstance(one, str) else one.source for one in config.artifacts]
    if paths and config.verifier.environment_mode == "shared":
        warn_once(f"{_CONFIG}: artifacts is not used")
    elif workdir := task.workdir or (not (task.image or task.needs_build) and DEFAULT_WORKDIR):
        for path in (one for one in paths if not PurePosixPath(workdir, one).is_relative_to(workdir)):
            raise Unsupported(f"Its tests need the artifact {path[:200]}, and get only the changes in {workdir}")
    return task


def _workspace_fields(folder: Path, config: _Config) -> dict[str, Any]:
    environment, tests = config.environment, files_under(folder / "tests")
    if "test.sh" not in tests:
        raise InvalidInput(f"{folder} has no tests/test.sh")
    start = _starting_state(folder / "environment", environment.docker_image)
    network = environment.network_mode == "public" if environment.network_mode else environment.allow_internet
    agent, verifier = config.agent, config.verifier
    return start | {
        "workdir": environment.workdir or start.get("workdir"),
        "as_root": agent.user is not None or verifier.user is not None,
        "tests": tests,
        "solution": files_under(folder / "solution"),
        "variables": start.get("variables", {}) | _without_host_variables(environment.env | agent.env),
        "test_variables": _without_host_variables(verifier.env),
        "solution_variables": _without_host_variables(config.solution.env),
        "network": agent.network_mode == "public" if agent.network_mode else network,
        "test_network": verifier.network_mode == "public" if verifier.network_mode else network,
        "agent_seconds": agent.timeout_sec,
        "test_seconds": verifier.timeout_sec,
        "cpus": environment.cpus,
        "memory_mib": environment.memory_mb or _mib_of(environment.memory),
        "disk_mib": environment.storage_mb or _mib_of(environment.storage),
    }


def _starting_state(folder: Path, image: str) -> dict[str, Any]:
    """An image that was built from the folder's Dockerfile already holds its files."""
    if not (folder / "Dockerfile").exists():
        return {"image": image, "files": files_under(folder)}
    if image:
        return {"image": image}
    try:
        dockerfile = Dockerfile.parse(_text_of(folder / "Dockerfile", _MAX_CONFIG_CHARACTERS))
        files = dockerfile.files(files_under(folder) if dockerfile.copies else {})
    except NeedsBuild as reason:
        return {"needs_build": str(reason)}
    except Unsupported as reason:
        return {"needs_build": str(reason).partition(". ")[0].replace("Its ", "its ")}
    base = "stock_image" if _STOCK_IMAGE.fullmatch(dockerfile.base) else "image"
    workdir = None if dockerfile.workdir == "/" else dockerfile.workdir  # As with an image, that names no folder.
    return {base: dockerfile.base, "workdir": workdir, "variables": dockerfile.variables, "files": files}


def _without_host_variables(variables: dict[str, str]) -> dict[str, str]:
    """Harbor fills these from its own variables. Ours hold keys, which would be stored with the task."""
    values = {}
    for name, value in variables.items():
        if (wanted := _HOST_VARIABLE.fullmatch(value)) and wanted[2] is None:
            raise Unsupported(f"A workspace gets no variable of this machine, and it asks for {wanted[1]}")
        values[name] = wanted[2] if wanted else value
    return values


def _mib_of(size: str | None) -> int | None:
    if size is None:
        return None
    number, unit = size.strip()[:-1], size.strip()[-1].upper()
    return round(float(number) * {"K": 2**-10, "M": 1, "G": 2**10}[unit])
