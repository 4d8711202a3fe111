"""Runs the real afm command."""

import io
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from afm_cli.main import app

ROOT = Path(__file__).resolve().parents[2]
AFM = [sys.executable, "-m", "afm_cli"]


def overrides(*settings):
    return [part for setting in settings for part in ("--set", setting)]


QUICKSTART = ["run", ROOT / "recipes/quickstart.yaml"]
# Tests count on these, so that tuning the quickstart does not change what they run.
_TRAINING = (
    "sft.batchSize=32",
    "sft.learningRate=2e-3",
    "rl={queriesPerStep: 16, mix: {fact: 0.94, sum: 0.02, lookup: 0.02, product: 0.02}, learningRate: 1.25e-4, "
    "decayShare: 0.3, validateEvery: 40, validationTasks: 1000}",
)
# Long enough to learn the format and the facts.
SMALL_RUN = QUICKSTART + overrides(
    *_TRAINING,
    "tasks.options={trainTasks: 1500, validationTasks: 40, testTasks: 200}",
    "sft.epochs=8",
    "rl.steps=4",
    "rl.validateEvery=2",
    "promote={baseline: base}",
)
# Learns nothing, and passes a gate that asks for nothing.
TINY_SIZES = (
    "tasks.options={trainTasks: 40, validationTasks: 10, testTasks: 20}",
    "model.scratch={layers: 1, width: 32, heads: 2}",
    "sft.epochs=4",
    "rl.steps=3",
    "rl.queriesPerStep=2",
    "promote={floor: 0, minTasks: 10}",
)
TINY_RUN = QUICKSTART + overrides(*_TRAINING, *TINY_SIZES)


def afm(*arguments, home, code=0, env=None, launcher=AFM):
    command = [*launcher, *map(str, arguments), "--home", str(home)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), check=False)
    assert result.returncode == code, result.stdout + result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


def afm_here(*arguments, code=0):
    """What the command prints, run in this process to save its imports."""
    with redirect_stdout(io.StringIO()) as printed:
        assert (app(list(map(str, arguments)), standalone_mode=False) or 0) == code, printed.getvalue()
    return printed.getvalue()


def afm_json(*arguments, home, code=0):
    return json.loads(afm(*arguments, "--json", home=home, code=code).stdout)


def report_of(home, run="quickstart"):
    return json.loads((home / "runs" / run / "report.json").read_text())


def stages_started(result):
    return re.findall(r"^(\w+): started$", result.stderr, re.MULTILINE)


@contextmanager
def afm_up(home, env=None):
    """Yields the process, its gRPC address and its HTTP URL."""
    command = [*AFM, "up", "--grpc-port", "0", "--http-port", "0", "--home", str(home)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | (env or {})) as process:
        try:
            yield process, *re.search(r"gRPC on (\S+), HTTP on (\S+)", process.stdout.readline()).groups()
        finally:
            process.terminate()


@contextmanager
def afm_serve(*arguments, home, env=None, stderr=None):
    """Yields the service's address. It must stop cleanly. `stderr` is an open file for its log."""
    command, env = [*AFM, "serve", *arguments, "--port", "0", "--home", str(home)], os.environ | (env or {})
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True, env=env) as process:
        try:
            yield re.search(r"Serving \w+ on (\S+)", process.stdout.readline())[1]
        finally:
            process.terminate()
    assert process.returncode == 0
