"""Keeps tests/unit runnable with nothing but the Python packages: a test that reaches for more fails."""

import sys

import pytest

from tests.support.unit_guard import SERVER_FIXTURES, UnitGuard

_guard = UnitGuard()
sys.addaudithook(_guard.check)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    """Starts before the fixtures of any scope do. The `cluster_store` half of a store test is not a quick test."""
    _guard.violations.clear()
    _guard.active = not item.get_closest_marker("cluster_store")
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """Fails the test even if the code under test caught the guard's error."""
    try:
        yield
    finally:
        was_active, _guard.active = _guard.active, False
    # A server that an earlier test started is found by its fixture's name.
    if was_active and (needed := [*sorted(SERVER_FIXTURES.intersection(item.fixturenames)), *_guard.violations]):
        pytest.fail(f"This test belongs in tests/integration, because it needs {', '.join(needed)}", pytrace=False)


@pytest.fixture(autouse=True)
def no_downloads_in_child_processes(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
