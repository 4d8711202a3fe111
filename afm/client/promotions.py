"""Creates a Promotion on a cluster and follows it. This needs the Kubernetes API, and no service of ours."""

import json
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kubernetes import client, config
from kubernetes.client.exceptions import ApiException
from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed
from urllib3.exceptions import HTTPError

from afm.core.errors import AfmError, Conflict, InvalidInput, NotFound, Outage
from afm.core.records import DEFAULT_PROJECT, PRODUCTION, digest_of, validated
from afm.recipe.promotion import PromotionSpec

_Manifest = dict[str, Any]

_GROUP, _VERSION = "afm.dev", "v1alpha1"
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_POLL_SECONDS, _CALL_SECONDS, _OUTAGE_SECONDS = 1, 30, 300
_ERRORS: dict[int | None, type[AfmError]] = {400: InvalidInput, 404: NotFound, 409: Conflict, 422: InvalidInput}


@dataclass(frozen=True)
class PromotionView:
    """A Promotion as the cluster last showed it."""

    manifest: _Manifest

    @property
    def name(self) -> str:
        return str(self.manifest["metadata"]["name"])

    @property
    def candidate(self) -> str:
        return str(self.manifest["spec"]["candidate"])

    @property
    def status(self) -> dict[str, Any]:
        return dict(self.manifest.get("status", {}))

    @property
    def is_complete(self) -> bool:
        return self._condition("Complete").get("status") == "True"

    @property
    def has_ended(self) -> bool:
        return self.is_complete or self._condition("Failed").get("status") == "True"

    @property
    def progress(self) -> str:
        """What the operator is doing, or why it cannot go on."""
        is_stuck = self._condition("Reconciled").get("status") == "False"
        latest = self._condition("Reconciled" if is_stuck else "Progressing")
        return f"{latest['reason']}: {latest['message']}" if latest else "The operator has not yet taken it up."

    def _condition(self, kind: str) -> dict[str, str]:
        return next((condition for condition in self.status.get("conditions", ()) if condition["type"] == kind), {})


@dataclass(frozen=True)
class PromotionClient:
    api: client.CustomObjectsApi
    namespace: str

    @classmethod
    def open(cls, kubeconfig: Path | None, context: str | None, namespace: str | None) -> "PromotionClient":
        """Finds the cluster as kubectl would: by a kubeconfig, or else as the pod that this runs in."""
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
        return cls(client.CustomObjectsApi(client.ApiClient(settings)), namespace or default)

    def create_or_rejoin(
        self, spec: PromotionSpec, name: str, project: str, alias: str, say: Callable[[str], None]
    ) -> PromotionView:
        """The same request gets the same name, so a pipeline's step that is run again starts nothing new."""
        served = self._get("agentmodels", spec.agent_model)
        for option, asked, default in (("project", project, DEFAULT_PROJECT), ("alias", alias, PRODUCTION)):
            if asked not in (default, actual := served["spec"].get(option, default)):
                raise InvalidInput(f"--{option}: the AgentModel {spec.agent_model} has the {option} {actual}")
        wanted = spec.model_dump(mode="json", by_alias=True, exclude_defaults=True)
        name = name or f"{spec.agent_model[:40]}-v{spec.version}-{digest_of(wanted)[:8]}"
        manifest = {
            "apiVersion": f"{_GROUP}/{_VERSION}",
            "kind": "Promotion",
            "metadata": {"name": name},
            "spec": wanted,
        }
        try:
            return PromotionView(self._call(self.api.create_namespaced_custom_object, "promotions", manifest))
        except Conflict:
            existing = PromotionView(self._get("promotions", name))
        ours = spec.model_dump(by_alias=True)
        theirs = validated(PromotionSpec, existing.manifest["spec"], name).model_dump(
            by_alias=True, exclude={"action", "note"}
        )
        if differing := [field for field, value in ours.items() if theirs.get(field, value) != value]:
            raise InvalidInput(
                f"The Promotion {name} exists, and differs in {', '.join(differing)}: give another --name"
            )
        if existing.is_complete and served.get("status", {}).get("version") != spec.version:
            raise Conflict(
                f"{name} promoted {spec.candidate}, which has since been replaced: give a new --name to try again"
            )
        say(f"Rejoining the Promotion {name}.")
        return existing

    def wait(self, promotion: PromotionView, timeout: float | None, say: Callable[[str], None]) -> PromotionView:
        """Returns when the Promotion has ended or the seconds are up, and leaves it running either way."""
        deadline, last_said = time.monotonic() + (math.inf if timeout is None else timeout), ""
        while not promotion.has_ended and time.monotonic() < deadline:
            if promotion.progress != last_said:
                say(last_said := promotion.progress)
            time.sleep(_POLL_SECONDS)
            retrying = Retrying(
                retry=retry_if_exception_type(Outage),
                wait=wait_fixed(_POLL_SECONDS),
                stop=stop_after_delay(min(_OUTAGE_SECONDS, deadline - time.monotonic())),
                reraise=True,
            )
            try:
                promotion = retrying(self._refreshed, promotion)
            except Outage:
                if time.monotonic() < deadline:
                    raise
        return promotion

    def _refreshed(self, promotion: PromotionView) -> PromotionView:
        with suppress(NotFound):
            latest = self._get("promotions", promotion.name)
            if latest["metadata"]["uid"] == promotion.manifest["metadata"]["uid"]:
                return PromotionView(latest)
        raise Conflict(f"The Promotion {promotion.name} was deleted before it ended")

    def _get(self, plural: str, name: str) -> _Manifest:
        return self._call(self.api.get_namespaced_custom_object, plural, name)

    def _call(self, method: Any, plural: str, subject: str | _Manifest) -> _Manifest:
        try:
            resource: _Manifest = method(
                _GROUP, _VERSION, self.namespace, plural, subject, _request_timeout=_CALL_SECONDS
            )
        except ApiException as error:
            try:
                message = json.loads(error.body or "")["message"]
            except (ValueError, TypeError, KeyError):
                message = f"{plural}.{_GROUP}: {error.reason}"
            is_transient = error.status == 429 or (error.status or 0) >= 500
            raise _ERRORS.get(error.status, Outage if is_transient else AfmError)(
                f"In {self.namespace}: {message}"
            ) from None
        except HTTPError as error:
            raise Outage(f"The cluster cannot be reached: {error}") from None
        return resource
