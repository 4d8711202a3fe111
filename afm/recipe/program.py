"""A team's own agent, which plays each task in place of the agent loop. docs/guides/own-agent.md describes it."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from afm.core.records import HTTP_URL, CelRule, Spec
from afm.core.rollouts import RolloutLimits
from afm.ports.environment import Argument, Image, VariableName
from afm.recipe.pods import ObjectName

_ROLLOUT_VARIABLES = ("OPENAI_BASE_URL", "OPENAI_API_KEY", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY")
_ONLY_FOR_A_COMMAND = ("env", "pass_env", "image", "secrets")
_NO_COMMAND = "env, passEnv, image and secrets are for a command, and an agent at a URL has its own"
_NO_IMAGE = "secrets are given to a pod, which needs an image"


def _not_ours(name: str) -> str:
    if name in _ROLLOUT_VARIABLES or name.upper().startswith("AFM_"):
        raise ValueError(f"{name} is the platform's. Give your own value under another name")
    return name


_OwnVariable = Annotated[VariableName, AfterValidator(_not_ours)]


class ProgramSpec(Spec):
    """A program that gets a task, calls the model at the URL that it is given, and gives an answer or a reward."""

    command: Argument | Annotated[tuple[Argument, ...], Field(max_length=1000)] | None = None
    """The command that is started for each episode: a line for the shell, or a list of a program and its arguments.
    Set this or `url`."""
    url: Annotated[str, Field(pattern=HTTP_URL, max_length=2000)] | None = None
    """The URL of an agent that is already running, to which each episode is posted. Set this or `command`."""
    folder: Path | None = None
    """The folder in which the command starts on this machine. Default: the recipe's folder."""
    env: dict[_OwnVariable, Argument] = Field(default_factory=dict, max_length=100)
    """Environment variables for the command. They are stored with the recipe, so put keys in `passEnv` or `secrets`."""
    pass_env: tuple[_OwnVariable, ...] = Field(default=(), max_length=100)
    """The names of environment variables that the command inherits, such as the key of one of its tools. It otherwise
    inherits only the likes of `PATH` and `HOME`. A pod inherits none."""
    image: Image | None = None
    """The container image from which the command runs on a cluster, in a new pod for each episode. It needs bash."""
    secrets: tuple[ObjectName, ...] = Field(default=(), max_length=20)
    """The names of Secrets whose keys become the command's environment variables on a cluster. The chart's value
    `programs.secrets` must list each for the project."""
    files: tuple[Path, ...] = Field(default=(), max_length=100)
    """The paths of files or folders that hold the agent's code. When they change, the stages that use the agent run
    again. A script that the command names counts without being listed."""
    limits: RolloutLimits = Field(default_factory=RolloutLimits)
    """The limits of time, calls and tokens at which the program is stopped, and its episode is wrong."""

    rules = (
        CelRule(
            "!has(self.url) || !has(self.env) && !has(self.passEnv) && !has(self.image) && !has(self.secrets)",
            _NO_COMMAND,
        ),
        CelRule("has(self.image) || !has(self.secrets) || self.secrets.size() == 0", _NO_IMAGE),
    )

    @property
    def arguments(self) -> tuple[str, ...]:
        return ("sh", "-c", self.command) if isinstance(self.command, str) else self.command or ()

    @model_validator(mode="after")
    def _runs_one_way(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("Set exactly one of command, url")
        if self.command is not None and not "".join(self.command).strip():
            raise ValueError("command: Must not be blank")
        if self.url and any(getattr(self, name) for name in _ONLY_FOR_A_COMMAND):
            raise ValueError(_NO_COMMAND)
        if self.secrets and not self.image:
            raise ValueError(_NO_IMAGE)
        return self
