"""Provides the two programs of the tests that conda-forge lacks: Chromium and PgBouncer. Needs no root.

One that is on PATH is used as it is. A missing one is downloaded with apt, and unpacked into .venv/system-programs.
Where apt has no Chromium, as on Ubuntu, Playwright downloads its own.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / ".venv/system-programs"


def find(program: str) -> str | None:
    return shutil.which(program, path=f"{os.environ['PATH']}{os.pathsep}{FOLDER / 'bin'}")


def install_chromium() -> None:
    root = FOLDER / "chromium"
    if _unpack(["chromium-headless-shell", "chromium-common", "fonts-dejavu-core"], root):
        fonts = root / "fonts.conf"  # Chromium draws no text without a font.
        fonts.write_text('<fontconfig><dir prefix="relative">usr/share/fonts</dir></fontconfig>')
        program = root / "usr/lib/chromium/chromium-headless-shell"
        _write_launcher("chromium", program, LD_LIBRARY_PATH=_library_path(root), FONTCONFIG_FILE=str(fonts))
        return
    download = [sys.executable, "-m", "playwright", "install", "--only-shell", "chromium"]
    if subprocess.run(download, env=os.environ | {"PLAYWRIGHT_BROWSERS_PATH": str(root)}, check=False).returncode:
        sys.exit("Neither apt nor Playwright could download Chromium. Install it, so that `chromium` is on PATH.")
    _write_launcher("chromium", next(root.glob("*/*/*headless?shell")))


def install_pgbouncer() -> None:
    root = FOLDER / "pgbouncer"
    if not _unpack(["pgbouncer"], root):
        sys.exit("apt could not download PgBouncer. Install it, so that `pgbouncer` is on PATH.")
    _write_launcher("pgbouncer", root / "usr/sbin/pgbouncer", LD_LIBRARY_PATH=_library_path(root))


def _unpack(packages: list[str], root: Path) -> bool:
    """Unpacks these packages, and those of their dependencies that the system lacks. False if apt cannot get them."""
    if not shutil.which("apt-get"):
        return False
    with tempfile.TemporaryDirectory(prefix="afm-apt-") as cache:
        for folder in ("lists/partial", "archives/partial"):
            Path(cache, folder).mkdir(parents=True)
        Path(cache).chmod(0o755)  # Started by root, apt downloads as another user.
        apt = ["apt-get", "-qq", f"-oDir::State::Lists={cache}/lists", f"-oDir::Cache={cache}", "-oDebug::NoLocking=1"]
        subprocess.run([*apt, "update"], check=False)  # The source that fails may be one that we do not need.
        download = [*apt, "install", "--download-only", "--reinstall", "--no-install-recommends", *packages]
        if subprocess.run(download, check=False).returncode:
            return False
        root.mkdir(parents=True, exist_ok=True)
        for archive in Path(cache, "archives").glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", archive, root], check=True)
    return True


def _library_path(root: Path) -> str:
    patterns = ("lib/*-linux-gnu", "usr/lib/*-linux-gnu", "usr/lib/*-linux-gnu/pulseaudio")
    return os.pathsep.join(str(folder) for pattern in patterns for folder in root.glob(pattern))


def _write_launcher(name: str, program: Path, **variables: str) -> None:
    """Written last, and only for a program that starts, so that a broken installation is not found."""
    command = ["env", *(f"{variable}={value}" for variable, value in variables.items()), str(program)]
    subprocess.run([*command, "--version"], check=True)
    launcher = FOLDER / "bin" / name
    launcher.parent.mkdir(exist_ok=True)
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    launcher.chmod(0o755)


if __name__ == "__main__":
    if not find("chromium"):
        install_chromium()
    if not find("pgbouncer"):
        install_pgbouncer()
