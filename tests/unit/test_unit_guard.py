"""The guard that keeps servers, browsers and downloads out of tests/unit."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.command import ROOT

# The audit events are raised by hand, so that nothing is sent anywhere even if the guard fails.
CASES = """
import contextlib, subprocess, sys, pytest

@pytest.fixture
def postgres(): ...

@pytest.fixture(scope="session")
def program():
    with contextlib.suppress(OSError):
        subprocess.run(["true"])

def test_allowed():
    subprocess.run([sys.executable, "-c", ""], check=True)
    sys.audit("socket.connect", None, ("127.0.0.1", 80))

def test_server(postgres): ...

def test_program(program): ...

def test_name():
    with contextlib.suppress(OSError):
        sys.audit("socket.getaddrinfo", "models.invalid", 443, 0, 0, 0)

def test_address():
    with contextlib.suppress(OSError):
        sys.audit("socket.connect", None, ("192.0.2.1", 443))
"""


def test_a_unit_test_that_needs_more_than_python_fails_even_if_it_catches_the_error(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "test_cases.py").write_text(CASES)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    result = subprocess.run([sys.executable, "-m", "pytest", tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == pytest.ExitCode.TESTS_FAILED
    assert "5 passed, 4 errors" in result.stdout
    for needed in ("postgres", "the program true", "the host models.invalid", "the host 192.0.2.1"):
        assert f"because it needs {needed}\n" in result.stdout
