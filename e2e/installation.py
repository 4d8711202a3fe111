"""The release under test, reached only as its users reach it: by kubectl, helm and a pod in its namespace."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from ruamel.yaml import YAML

from infra.cluster.processes import ROOT

NAMESPACE, RELEASE = "afm-e2e", "afm"
WORKSPACES = f"{NAMESPACE}-{RELEASE}-workspaces"
GPUS = 4
PROGRAM_SECRETS = ("search-key", "absent")
KINDS = "agentpipelines,trainingjobs,agentmodels,promotions"
_CHART = ROOT / "charts/afm"
_CLIENT = "client"


def resource(kind, name, **spec):
    return {"apiVersion": "afm.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def source_of(name):
    return (Path(__file__).parent / "in_pod" / f"{name}.py").read_text()


def condition(found, kind):
    return next((one for one in found.get("status", {}).get("conditions", ()) if one["type"] == kind), {})


def holds(found, kind):
    return condition(found, kind).get("status") == "True"


def eventually(look, what, seconds=300):
    """Gives the first true thing that `look` returns."""
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, f"Waited {seconds} s for {what}"
        time.sleep(2)
    return found


class Installation:
    def __init__(self, access, image, values):
        self.kubectl, self.helm, self.attempt = access.kubectl, access.helm, access.attempt
        self._access, self.image = access, image
        repository, _, tag = image.rpartition(":")
        own = [f"image.repository={repository}", f"image.tag={tag}", f"image.gpuTag={tag}", f"operator.gpuQuota={GPUS}"]
        servers = json.loads(self.kubectl("get", "endpointslices/kubernetes", "--namespace=default", "--output=json"))
        cidrs = ",".join(f"{endpoint['addresses'][0]}/32" for endpoint in servers["endpoints"])
        # The platform's own image has bash and Python, and is the only one that the test cluster has.
        workspaces = ["enabled=true", f"image={image}", f"apiServerCidrs={{{cidrs}}}", "memoryMib=256", "diskMib=256"]
        own += [f"workspaces.{value}" for value in (*workspaces, "cpus=1")]
        own += ["programs.enabled=true", f"programs.secrets.default={{{','.join(PROGRAM_SECRETS)}}}"]
        settings = [f"--set={value}" for value in own + values]
        self._release = [RELEASE, _CHART, f"--values={_CHART}/values-small.yaml", *settings]

    def install(self, *values, texts=()):
        """Or upgrades. Returns when all of the chart's pods are ready."""
        settings = [f"--set={value}" for value in values] + [f"--set-string={one}" for one in texts]
        self.helm("upgrade", "--install", *self._release, *settings, "--wait", "--timeout=15m")

    def rendered(self):
        return list(filter(None, YAML(typ="safe").load_all(self.helm("template", *self._release, "--set=crds=false"))))

    def apply(self, *manifests):
        self.kubectl(
            "apply", "--filename=-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
        )

    def delete(self, *what):
        """Returns when the children are gone too."""
        self.kubectl("delete", *what, "--cascade=foreground", "--ignore-not-found", "--timeout=5m")

    def get(self, reference):
        return json.loads(self.kubectl("get", reference, "--ignore-not-found", "--output=json") or "{}")

    def list(self, kinds, selector=""):
        return json.loads(self.kubectl("get", kinds, f"--selector={selector}", "--output=json"))["items"]

    def pods(self, selector):
        """Less those that are being deleted."""
        return [pod for pod in self.list("pods", selector) if "deletionTimestamp" not in pod["metadata"]]

    def pods_of(self, component):
        return self.pods(f"app.kubernetes.io/component={component}")

    def logs_of(self, owner):
        return self.kubectl("logs", f"--selector=afm.dev/owner={owner}", "--tail=-1")

    def until(self, reference, test, what, seconds=300):
        """Gives the resource once it passes the test. One that has failed instead will never pass."""

        def look():
            found = self.get(reference)
            if found.get("status") and test(found):
                return found
            assert not holds(found, "Failed"), f"{reference} failed before {what}: {found['status']}"
            return None

        return eventually(look, f"{reference}: {what}", seconds)

    def until_condition(self, reference, kind, seconds=300):
        return self.until(reference, lambda found: holds(found, kind), kind, seconds)

    def until_reason(self, reference, reason):
        """Gives the condition that has it."""

        def with_reason(found):
            return [one for one in found["status"].get("conditions", ()) if one["reason"] == reason]

        return with_reason(self.until(reference, with_reason, reason))[0]

    def kill_operator(self):
        (pod,) = self.pods_of("operator")
        self.kubectl("delete", "pod", pod["metadata"]["name"], "--force", "--grace-period=0")

    @contextmanager
    def recording(self, kind, *fields):
        """Fills a set with every combination of these fields that an object has, however briefly."""
        columns = ",".join(f"{number}:{field}" for number, field in enumerate(fields))
        seen = set()
        with self.watching(kind, "--no-headers", f"--output=custom-columns={columns}") as lines:
            yield seen
        seen.update(tuple(line.split()) for line in lines)

    @contextmanager
    def watching(self, kind, *options):
        """Fills a list with the lines that kubectl prints of each object and each change."""
        watch, lines = [*self._access.command("kubectl"), "get", kind, "--watch", *options], []
        # The API server ends a watch after 30 to 60 minutes.
        renewed = ["sh", "-c", 'while "$@"; do :; done', "sh", *watch]
        with tempfile.TemporaryFile("w+") as output:
            with subprocess.Popen(renewed, stdout=output, process_group=0) as process:
                try:
                    yield lines
                    assert process.poll() is None, "The watch failed"
                finally:
                    if process.poll() is None:
                        os.killpg(process.pid, signal.SIGTERM)
            output.seek(0)
            lines += output.read().split("\n")[:-1]

    def workspace_pods(self):
        """Programs' pods are among them."""
        return json.loads(self.kubectl("get", "pods", f"--namespace={WORKSPACES}", "--output=json"))["items"]

    def metrics_of(self, pod):
        """As text, or blank while the pod does not serve them."""
        path = f"/api/v1/namespaces/{NAMESPACE}/pods/{pod['metadata']['name']}:9090/proxy/metrics"
        return self.kubectl("get", f"--raw={path}", check=False)

    def run_in(self, pod, *command):
        return self.kubectl("exec", pod["metadata"]["name"], "--", *command)

    def copy_in(self, folder, path):
        """Into the client pod."""
        self.kubectl("cp", str(folder), f"{self._client()['metadata']['name']}:{path}")

    def command(self, *arguments):
        """What an `afm` command prints in the client pod."""
        return json.loads(self._printed_by(arguments))

    def rows(self, *arguments):
        """The same, for a command that prints a line for each record."""
        return [json.loads(line) for line in self._printed_by(arguments).splitlines()]

    @cached_property
    def callers_key(self):
        """Made as the chart's notes say."""
        command = ["afm", "keys", "create", "product", "--role", "caller"]
        return self.kubectl("exec", f"deployment/{RELEASE}-store", "--", *command).strip()

    @contextmanager
    def script(self, name, *arguments):
        """Runs a file of in_pod/ in the client pod. Its input ends with the block, and then it must end well."""
        command = [*self._access.command("kubectl"), "exec", "--stdin", self._client()["metadata"]["name"], "--"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*command, "python3", "-c", source_of(name), *arguments], **pipes) as process:
            try:
                yield process
            except BaseException:
                process.terminate()
                raise
        assert process.returncode == 0

    def save_evidence(self, folder):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        commands = {
            "overview": ["get", f"{KINDS},deployments,statefulsets,jobs,pods", "--output=wide"],
            "resources": ["describe", KINDS],
            "pods": ["describe", "jobs,pods,nodes"],
            "events": ["events"],
            "workspaces": ["describe", "pods,events", f"--namespace={WORKSPACES}"],
        }
        for pod in self.kubectl("get", "pods", "--output=name", check=False).split():
            name = pod.removeprefix("pod/")
            commands |= {name: ["logs", pod, "--all-containers"], f"{name}.previous": ["logs", pod, "--previous"]}
        for name, command in commands.items():
            if text := self.kubectl(*command, check=False):
                (folder / f"{name}.txt").write_text(text)

    def _printed_by(self, arguments):
        return self.run_in(self._client(), "afm", *arguments, "--json")

    def _client(self):
        """A pod with the settings and the labels of the operator's own, so that it may reach the store."""
        if found := self.get(f"pod/{_CLIENT}"):
            return found
        operator = self.get(f"deployment/{RELEASE}-operator")["spec"]["template"]["spec"]
        variables = operator["containers"][0]["env"]
        told = {one["name"]: one.get("value") for one in variables}
        container = {
            "name": _CLIENT,
            "image": self.image,
            "imagePullPolicy": told["AFM_OPERATOR_IMAGE_PULL_POLICY"],
            "command": ["sleep", "infinity"],
            "env": [one for one in variables if one["name"].endswith("_KEY")],
            "envFrom": [{"configMapRef": {"name": told["AFM_OPERATOR_POD_CONFIG_MAP"]}}],
            "resources": {"requests": {"cpu": "100m"}},  # With none, it would get no time while others are busy.
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }
        spec = {
            "containers": [container],
            "imagePullSecrets": operator.get("imagePullSecrets", []),
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": 1,
        }
        ours = {"name": "afm", "instance": RELEASE, "component": "stage"}
        labels = {f"app.kubernetes.io/{name}": value for name, value in ours.items()}
        self.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": _CLIENT, "labels": labels}, "spec": spec})
        return self.until_condition(f"pod/{_CLIENT}", "Ready")
