"""Settings of the environment service, and of the programs that play tasks in place of the agent loop."""

from pathlib import Path

from pydantic import Field, SecretStr
from pydantic_settings import BaseSettings

from afm.core.env_variables import AFM_VARIABLES
from afm.core.records import Label, Name


class EnvironmentSettings(BaseSettings):
    model_config = AFM_VARIABLES

    environment_episodes: int = Field(default=64, ge=1, le=10_000)
    """The most episodes that one process of the environment service holds open. Further ones wait for their turn."""
    environment_warm: int = Field(default=2, ge=0, le=1000)
    """The number of episodes that the environment service prepares ahead, for each environment that is in use."""
    environment_lease_seconds: float = Field(default=3600, gt=0, le=86_400)
    """The most seconds that the environment service waits for an episode's next step. It then closes the episode,
    which is unscored."""
    workspace_memory_mib: int = Field(default=2048, ge=16)
    """The most memory in MiB that a workspace's processes may take together. A task can ask for less, and is refused
    if it asks for more."""
    workspace_disk_mib: int = Field(default=1024, ge=1)
    """The most MiB of files that a workspace may write. A task can ask for less, and is refused if it asks for
    more. In nsjail they are held in memory."""
    workspace_processes: int = Field(default=256, ge=8, le=10_000)
    """The most processes that a workspace may have at once."""
    workspace_cpus: float = Field(default=2, ge=0.01, allow_inf_nan=False)
    """The most cores that a workspace's pod may use. A task can ask for fewer, and is refused if it asks for more.
    It does not apply in nsjail."""
    workspace_namespace: str = Field(default="", pattern=r"^([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?)?$")
    """The Kubernetes namespace in which each workspace runs as a pod. If unset, workspaces run in nsjail."""
    workspace_kubeconfig: Path | None = None
    """The kubeconfig file with which workspaces' pods are made. Default: the service account of this process's pod."""
    workspace_runtime_class: str = ""
    """The RuntimeClass of workspaces' pods, such as one for gVisor or Kata. Default: the nodes' usual runtime."""
    workspace_image: str = ""
    """The image of the pods for tasks that need only a plain system with bash and Python. Default: the stock image
    that the task's Dockerfile names, or else `python:3.11-slim`."""
    program_processes: int | None = Field(default=None, ge=1, le=10_000)
    """The most copies of an agent's command that one process runs at once on this machine. Further episodes wait for
    their turn. Default: 4 for each core."""
    program_key: SecretStr = SecretStr("")
    """The bearer token with which each episode is posted to an agent at a URL. If unset, none is sent."""
    programs_in_pods: bool = False
    """Whether an agent's command runs in a pod that the environment service makes, and never on this machine. The chart
    sets it."""
    program_secrets: dict[Name, tuple[Label, ...]] | None = None
    """The names of the Secrets that the environment service lets each project's programs use, as JSON such as
    `{"default": ["search-key"]}`. If unset, the service makes no pods for programs."""
