"""The scenario's files run in order, and each leaves what the next needs. See docs/internals/test-cluster.md."""

import json
from pathlib import Path

import pytest

from e2e.installation import NAMESPACE, Installation
from infra.cluster.access import Access
from infra.cluster.connections import crossings, forget_connections, recorded_connections
from infra.cluster.network_policies import Endpoint
from infra.cluster.processes import ROOT

_STEP_SECONDS = 3600


def pytest_addoption(parser):
    add = parser.getgroup("afm", "the cluster to test on").addoption
    add("--kubeconfig", type=Path, help="Required, as are --context and --image.")
    add("--context")
    add("--image", metavar="REPOSITORY:TAG", help="The Containerfile's cpu target, where the nodes can get it.")
    add("--helm-set", action="append", default=[], metavar="KEY=VALUE", help="One more of the chart's values.")
    add("--made-up-gpus", action="store_true", help="Let the scenario advertise four GPUs on the first node.")
    add("--check-connections", action="store_true", help="Only the test cluster records its pods' connections.")
    add("--short", action="store_true", help="Shorten the quickstart, to debug the scenario.")
    add("--steps", default="1-8", metavar="FIRST[-LAST]", help="Run only the files with these numbers.")
    add("--evidence", type=Path, default=ROOT / ".e2e/failures", help="Where a failed step's logs go.")


def pytest_configure(config):
    if not config.option.help and not all(map(config.getoption, ("kubeconfig", "context", "image"))):
        raise pytest.UsageError("Name a cluster with --kubeconfig, --context and --image, or run `make e2e`.")
    config.option.maxfail = config.option.maxfail or 1


def pytest_collection_modifyitems(config, items):
    first, _, last = config.option.steps.partition("-")

    def is_chosen(step):
        return config.option.check_connections if step == "connections" else first <= step <= (last or first)

    items[:] = [item for item in items if is_chosen(item.path.stem.split("_")[1])]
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


@pytest.fixture(scope="session")
def crossed():
    """Which components have connected to which, and whether the chart's NetworkPolicies allow it."""
    return set()


@pytest.fixture(scope="session")
def forbidden():
    """The crossings that a step has made on purpose, although the policies do not allow them."""
    return set()


@pytest.fixture(scope="session")
def pods_by_address():
    return {}


@pytest.fixture(scope="module", autouse=True)
def noting_connections(afm, crossed, pods_by_address, pytestconfig):
    """For each step by itself, so that only the steps that are chosen count."""
    if not pytestconfig.option.check_connections:
        yield
        return
    policies = [one for one in afm.rendered() if one["kind"] == "NetworkPolicy"]
    assert policies
    fields = r'--output=jsonpath={.status.podIP} {.metadata.namespace} {.metadata.labels}{"\n"}'
    with afm.watching("pods", "--all-namespaces", fields) as lines:
        yield
    for address, namespace, labels in (line.split(" ", 2) for line in lines):
        pods_by_address[address] = Endpoint(json.loads(labels or "{}"), address, namespace)
    crossed |= crossings(recorded_connections(), pods_by_address, policies)
    forget_connections()
