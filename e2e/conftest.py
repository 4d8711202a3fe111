"""The scenario's files run in order, and each leaves what the next needs. See docs/internals/test-cluster.md."""

from pathlib import Path

import pytest

from e2e.installation import NAMESPACE, Installation
from infra.cluster.access import Access
from infra.cluster.processes import ROOT

_STEP_SECONDS = 3600


def pytest_addoption(parser):
    add = parser.getgroup("afm", "the cluster to test on").addoption
    add("--kubeconfig", type=Path, help="Required, as are --context and --image.")
    add("--context")
    add("--image", metavar="REPOSITORY:TAG", help="The Containerfile's cpu target, where the nodes can get it.")
    add("--helm-set", action="append", default=[], metavar="KEY=VALUE", help="One more of the chart's values.")
    add("--made-up-gpus", action="store_true", help="Let the scenario advertise four GPUs on the first node.")
    add("--short", action="store_true", help="Shorten the quickstart, to debug the scenario.")
    add("--steps", default="1-6", metavar="FIRST[-LAST]", help="Run only the files with these numbers.")
    add("--evidence", type=Path, default=ROOT / ".e2e/failures", help="Where a failed step's logs go.")


def pytest_configure(config):
    if not config.option.help and not all(map(config.getoption, ("kubeconfig", "context", "image"))):
        raise pytest.UsageError("Name a cluster with --kubeconfig, --context and --image, or run `make e2e`.")
    config.option.maxfail = config.option.maxfail or 1


def pytest_collection_modifyitems(config, items):
    first, _, last = config.option.steps.partition("-")
    items[:] = [item for item in items if first <= item.path.name.split("_")[1] <= (last or first)]
    for item in items:
        item.add_marker(pytest.mark.timeout(_STEP_SECONDS))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (installation := item.funcargs.get("afm")):
        folder = item.config.option.evidence / item.name
        installation.save_evidence(folder)
        report.sections.append(("evidence", f"Logs and descriptions are in {folder}"))
    return report


@pytest.fixture(scope="session")
def afm(pytestconfig):
    given = pytestconfig.option
    return Installation(Access(given.kubeconfig.resolve(), given.context, NAMESPACE), given.image, given.helm_set)
