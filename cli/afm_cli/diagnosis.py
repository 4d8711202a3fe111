"""Tries each part that depends on the machine, for real."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from afm.errors import AfmError, Outage
from afm.ports.store import ListVersionsRequest
from afm.records import DEFAULT_PROJECT
from afm.runtime.extras import require_extra
from afm.runtime.scratch import Scratch
from afm.runtime.settings import Settings
from afm_cli.connection import open_platform
from afm_services.sandbox.jail import find_nsjail
from afm_services.sandbox.service import JailSandbox

_MIN_FREE_BYTES = 2**30
# Kernel settings that forbid the user namespaces which nsjail needs: the forbidding value, and one that allows them.
_NAMESPACE_SWITCHES = {
    "user.max_user_namespaces": ("0", "15000"),
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),
}


@dataclass(frozen=True)
class Finding:
    part: str
    ok: bool
    detail: str
    remedy: str = ""


async def diagnose(settings: Settings) -> list[Finding]:
    try:
        with Scratch.under(settings.home) as scratch:
            findings = [_home(settings.home), await _sandbox(settings, scratch), await _services(settings)]
    except OSError as error:
        findings = [Finding("home", False, str(error), "Name a folder that you can write to, with --home or AFM_HOME.")]
    return [*findings, _torch()]


def _home(home: Path) -> Finding:
    free = shutil.disk_usage(home).free
    enough = free >= _MIN_FREE_BYTES
    remedy = "" if enough else "Free some space, or name another disk with --home. The home's cache/ can be deleted."
    return Finding("home", enough, f"{home}, with {free / 2**30:.1f} GiB free", remedy)


async def _services(settings: Settings) -> Finding:
    try:
        async with open_platform(settings, DEFAULT_PROJECT) as platform:
            versions = await platform.services.store.list_versions(ListVersionsRequest())
    except AfmError as error:
        return Finding(
            "services", False, str(error), "Start them at AFM_ADDRESS, or unset it." if settings.address else ""
        )
    return Finding("services", True, f"the store answers over gRPC, and has {len(versions)} model versions")


def _torch() -> Finding:
    try:
        require_extra("torch")
    except AfmError as error:
        return Finding("torch", False, str(error))
    import torch

    gpus = torch.cuda.device_count()
    return Finding("torch", True, f"{torch.__version__}, with {torch.get_num_threads()} threads and {gpus} GPUs")


async def _sandbox(settings: Settings, scratch: Scratch) -> Finding:
    try:
        await JailSandbox(settings, scratch).check()
    except Outage as outage:
        return Finding("sandbox", False, str(outage), _jail_remedy(settings))
    return Finding("sandbox", True, f"Python runs in {find_nsjail(settings)}")


def _jail_remedy(settings: Settings) -> str:
    if sys.platform != "linux":
        return "nsjail needs Linux: use a Linux machine, virtual machine or container."
    if find_nsjail(settings) is None:
        return "Point AFM_NSJAIL at an nsjail, put one on PATH, or in the checkout run: pip install '.[nsjail]'"
    for name, (forbidding, allowing) in _NAMESPACE_SWITCHES.items():
        switch = Path("/proc/sys", *name.split("."))
        if switch.exists() and switch.read_text().strip() == forbidding:
            return f"This kernel forbids user namespaces. An administrator can allow them: sysctl {name}={allowing}"
    return (
        "nsjail must be allowed to make user namespaces and mounts. In a container, that takes seccomp and "
        "AppArmor profiles which allow them, but no privilege. The user that runs afm must be able to read its Python."
    )
