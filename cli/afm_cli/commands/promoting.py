"""Makes or rejoins a Promotion on a cluster, and follows it. It needs the Kubernetes API and no service of ours."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kubernetes import client, config
from kubernetes.client.exceptions import ApiException
from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger
from urllib3.exceptions import HTTPError

from afm.client.promotion_decisions import EndReason
from afm.core.errors import AfmError, Conflict, InvalidInput, NotFound, Outage
from afm.core.exit_codes import ExitCode
from afm.core.records import DEFAULT_PROJECT, PRODUCTION, digest_of, validated
from afm.recipe.rollout import PromotionSpec
from afm_cli.commands.options import GATE_EXIT_CODES
from afm_cli.output.terminal import complain, show, show_json

Resource = dict[str, Any]

_GROUP, _VERSION = "afm.dev", "v1alpha1"
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_POLL_SECONDS, _CALL_SECONDS, _OUTAGE_SECONDS = 1, 30, 300
_ERRORS: dict[int | None, type[AfmError]] = {400: InvalidInput, 404: NotFound, 409: Conflict, 422: InvalidInput}
_EXIT_CODES = {EndReason.INVALID_INPUT: ExitCode.BAD_INPUT, EndReason.GATE_ERROR: ExitCode.FAILED}


@dataclass(frozen=True)
class Namespace:
    api: client.CustomObjectsApi
    name: str

    @classmethod
    def open(cls, kubeconfig: Path | None, context: str | None, name: str | None) -> "Namespace":
        """As kubectl would find it: by a kubeconfig, or else as the pod that this runs in."""
        settings = client.Configuration()
        try:
            merged = KubeConfigMerger(str(kubeconfig or config.KUBE_CONFIG_DEFAULT_LOCATION)).config
            if merged is None:
                raise FileNotFoundError("there is no such file")
            loader = KubeConfigLoader(merged, context, config_base_path=None)
            loader.load_and_set(settings)
            default = loader.current_context["context"].get("namespace", "default")
        except Exception as error:  # noqa: BLE001  # The loader lets out whatever a misshapen file causes.
            if kubeconfig or context or not _POD_NAMESPACE.exists():
                # A parser's message would quote the file, which holds keys.
                cause = error if isinstance(error, config.ConfigException | OSError) else "it is not a kubeconfig"
                raise InvalidInput(f"{kubeconfig or 'KUBECONFIG'}: {cause}") from None
            config.load_incluster_config(settings)
            default = _POD_NAMESPACE.read_text(encoding="utf-8").strip()
        settings.retries = 0
        return cls(client.CustomObjectsApi(client.ApiClient(settings)), name or default)

    def get(self, plural: str, name: str) -> Resource:
        return self._call(self.api.get_namespaced_custom_object, plural, name)

    def create(self, plural: str, manifest: Resource) -> Resource:
        return self._call(self.api.create_namespaced_custom_object, plural, manifest)

    def _call(self, method: Any, plural: str, subject: str | Resource) -> Resource:
        try:
            resource: Resource = method(_GROUP, _VERSION, self.name, plural, subject, _request_timeout=_CALL_SECONDS)
        except ApiException as error:
            try:
                message = json.loads(error.body or "")["message"]
            except (ValueError, TypeError, KeyError):
                message = f"{plural}.{_GROUP}: {error.reason}"
            passing = error.status == 429 or (error.status or 0) >= 500
            raise _ERRORS.get(error.status, Outage if passing else AfmError)(f"In {self.name}: {message}") from None
        except HTTPError as error:
            raise Outage(f"The cluster cannot be reached: {error}") from None
        return resource


def join(namespace: Namespace, spec: PromotionSpec, name: str, project: str, alias: str) -> Resource:
    """The same request gets the same name, so a step that is run again starts nothing new."""
    served = namespace.get("agentmodels", spec.agent_model)
    for option, asked, default in (("project", project, DEFAULT_PROJECT), ("alias", alias, PRODUCTION)):
        if asked not in (default, held := served["spec"].get(option, default)):
            raise InvalidInput(f"--{option}: the AgentModel {spec.agent_model} has the {option} {held}")
    wanted = spec.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    name = name or f"{spec.agent_model[:40]}-v{spec.version}-{digest_of(wanted)[:8]}"
    manifest = {"apiVersion": f"{_GROUP}/{_VERSION}", "kind": "Promotion", "metadata": {"name": name}, "spec": wanted}
    try:
        return namespace.create("promotions", manifest)
    except Conflict:
        found = namespace.get("promotions", name)
    theirs = validated(PromotionSpec, found["spec"], name).model_dump(by_alias=True, exclude={"action", "note"})
    if other := [field for field, value in spec.model_dump(by_alias=True).items() if theirs.get(field, value) != value]:
        raise InvalidInput(f"The Promotion {name} exists, and differs in {', '.join(other)}: give another --name")
    if _holds(found, "Complete") and served.get("status", {}).get("version") != spec.version:
        raise Conflict(
            f"{name} promoted {spec.candidate}, which has since been replaced: give a new --name to try again"
        )
    complain(f"Rejoining the Promotion {name}.")
    return found


def follow(namespace: Namespace, promotion: Resource, timeout: float | None) -> Resource:
    """Returns when the Promotion has ended or the time is up, and leaves it running either way."""
    name, uid, told = promotion["metadata"]["name"], promotion["metadata"]["uid"], ""
    began = last_seen = time.monotonic()
    while not _has_ended(promotion) and (timeout is None or time.monotonic() - began < timeout):
        if (news := _news_of(promotion)) != told:
            complain(told := news)
        time.sleep(_POLL_SECONDS)
        try:
            promotion, last_seen = namespace.get("promotions", name), time.monotonic()
        except Outage:
            if time.monotonic() - last_seen > _OUTAGE_SECONDS:
                raise
        except NotFound:
            uid = ""
        if promotion["metadata"]["uid"] != uid:
            raise Conflict(f"The Promotion {name} was deleted before it ended")
    return promotion


def report(promotion: Resource, *, waited: bool, as_json: bool) -> ExitCode:
    name, candidate, status = promotion["metadata"]["name"], promotion["spec"]["candidate"], promotion.get("status", {})
    ended = _has_ended(promotion)
    if as_json:
        outcome = {"decision": status["decision"] if ended else None}
        show_json({"promotion": name, "candidate": candidate, "reason": None, "reasons": [], **status, **outcome})
    elif ended:
        show(f"Promotion {name}: {status['decision']} for {candidate} ({status['reason']}).")
        for reason in status.get("reasons", ()):
            show(f"  {reason}.")
    else:
        show(f"Promotion {name} is under way. The same command with --wait rejoins it.")
    if ended:
        return _EXIT_CODES.get(status["reason"], GATE_EXIT_CODES[status["decision"]])
    if waited:
        complain(f"The time is up. {_news_of(promotion)}")
    return ExitCode.FAILED if waited else ExitCode.DONE


def _conditions(promotion: Resource) -> dict[str, Resource]:
    return {condition["type"]: condition for condition in promotion.get("status", {}).get("conditions", ())}


def _holds(promotion: Resource, condition: str) -> bool:
    return _conditions(promotion).get(condition, {}).get("status") == "True"


def _has_ended(promotion: Resource) -> bool:
    return _holds(promotion, "Complete") or _holds(promotion, "Failed")


def _news_of(promotion: Resource) -> str:
    conditions = _conditions(promotion)
    stuck = conditions.get("Reconciled", {}).get("status") == "False"
    latest = conditions.get("Reconciled" if stuck else "Progressing")
    return f"{latest['reason']}: {latest['message']}" if latest else "The operator has not yet taken it up."
