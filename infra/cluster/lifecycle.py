"""The test cluster from outside: it is started, given images, entered and removed."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from infra.cluster.cgroups import Cgroups, hierarchies
from infra.cluster.node import CNI_PLUGINS, READY
from infra.cluster.processes import ROOT, ClusterError, run

# For each of Debian's packages, a program that shows it to be there.
_PACKAGES = {
    "buildah": "buildah",
    "conntrack": "conntrack",
    "containerd": "ctr",
    "containernetworking-plugins": f"{CNI_PLUGINS}/bridge",
    "debootstrap": "debootstrap",
    "iproute2": "ip",
    "nftables": "nft",
    "runc": "runc",
    "util-linux": "nsenter",
}
_NAMESPACES = ("--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup")


def check_machine() -> None:
    otherwise = "Or name a cluster of your own: see docs/internals/test-cluster.md."
    if sys.platform != "linux" or os.geteuid() or "freezer" not in hierarchies():
        raise ClusterError(f"The test cluster needs root, on Linux with version 1 of cgroups. {otherwise}")
    if missing := [package for package, program in _PACKAGES.items() if not shutil.which(program)]:
        raise ClusterError(f"The test cluster needs: apt-get install {' '.join(missing)}\n{otherwise}")


@dataclass(frozen=True)
class Cluster:
    folder: Path
    """Holds all of its state, and is removed with it."""

    @property
    def kubeconfig(self) -> Path:
        return self.folder / "kubeconfig"

    def is_up(self) -> bool:
        process, cgroups = self._started()
        return cgroups.holds(process)

    def up(self) -> None:
        """It stays up after this process has ended."""
        self.down()
        self.folder.mkdir(parents=True, mode=0o700)
        cgroups = Cgroups.named(f"afm-test-cluster-{uuid.uuid4().hex[:8]}")
        self._record(0, cgroups)
        cgroups.create()
        command = ["unshare", *_NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
        with (self.folder / "node.log").open("w") as log:
            node = subprocess.Popen(
                [*command, sys.executable, "-m", "infra.cluster.node", self.folder],
                cwd=ROOT,
                env={"PATH": os.environ["PATH"], "HOME": str(self.folder)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=cgroups.join,
            )
        self._record(node.pid, cgroups)
        while not (self.folder / READY).exists():
            if node.poll() is not None:
                raise ClusterError(f"The node stopped:\n{Path(log.name).read_text()}")
            time.sleep(0.2)

    def down(self) -> None:
        process, cgroups = self._started()
        if cgroups.holds(process):
            cgroups.set_frozen(False)
            os.kill(process, signal.SIGKILL)
        cgroups.remove()
        if self.folder.exists():
            shutil.rmtree(self.folder)

    def set_frozen(self, frozen: bool) -> None:
        self._started()[1].set_frozen(frozen)

    def entering(self, *namespaces: str) -> list[str]:
        """What to put before a command, so that it runs in these namespaces of the node's."""
        if not self.is_up():
            raise ClusterError("The test cluster is not up. Start it with `python -m infra.cluster up`.")
        return ["nsenter", f"--target={self._started()[0]}", *namespaces, "--"]

    def load(self, layout: Path) -> None:
        """Gives the node the images of an OCI layout, less the layers that it has."""
        ctr = [*self.entering("--net", "--mount"), "ctr", "--namespace=k8s.io"]
        known = {digest.partition(":")[2] for digest in run(*ctr, "content", "list", "--quiet").stdout.split()}
        command = [*ctr, "images", "import", "-"]
        with (
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as importing,
            tarfile.open(fileobj=importing.stdin, mode="w|", bufsize=2**20) as archive,
        ):
            for path in layout.rglob("*"):
                if path.is_file() and path.name not in known:
                    archive.add(path, path.relative_to(layout))
        if importing.returncode:
            raise ClusterError("containerd refused the images")

    def _record(self, process: int, cgroups: Cgroups) -> None:
        (self.folder / "started.json").write_text(json.dumps([process, cgroups.folders], default=str))

    def _started(self) -> tuple[int, Cgroups]:
        record = self.folder / "started.json"
        process, folders = json.loads(record.read_text()) if record.exists() else (0, [])
        return process, Cgroups([Path(folder) for folder in folders])
