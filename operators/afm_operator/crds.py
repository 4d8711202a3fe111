"""Prints the CRDs. `make stubs` puts them in the chart."""

import io
from typing import Any

from ruamel.yaml import YAML

from afm_operator.core.kind import ResourceKind
from afm_operator.core.resources import GROUP, VERSION, Column, Manifest
from afm_operator.core.schemas import structural_schema
from afm_operator.kinds import KINDS


def definition_of(kind: ResourceKind[Any, Any]) -> Manifest:
    spec, status = structural_schema(kind.spec), structural_schema(kind.status)
    status["properties"]["conditions"] |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    # The name is a label of its children.
    name = {"type": "string", "maxLength": 63, **({"pattern": kind.name_pattern} if kind.name_pattern else {})}
    schema = {
        "type": "object",
        "description": spec.get("description", ""),
        "required": ["spec"],
        "properties": {"metadata": {"type": "object", "properties": {"name": name}}, "spec": spec, "status": status},
    }
    columns = [Column("Phase", ".status.phase"), *kind.columns, Column("Age", ".metadata.creationTimestamp", "date")]
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [
            {"name": one.name, "jsonPath": one.path, "type": one.type, "priority": int(one.wide)} for one in columns
        ],
        "schema": {"openAPIV3Schema": schema},
    }
    names = {"kind": kind.name, "plural": kind.plural, "shortNames": [kind.short_name], "categories": ["afm"]}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.plural}.{GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {"group": GROUP, "scope": "Namespaced", "names": names, "versions": [version]},
    }


def crds_yaml() -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.version = (1, 1)  # Kubernetes reads this version, in which more words need quotes.
    yaml.default_flow_style, yaml.width = None, 1000
    yaml.representer.ignore_aliases = lambda _: True
    yaml.dump_all(map(definition_of, KINDS), text)
    documents = (line for line in text.getvalue().splitlines(keepends=True) if line not in ("%YAML 1.1\n", "...\n"))
    return "# Generated from the recipe's models by `make stubs`.\n" + "".join(documents)


if __name__ == "__main__":
    print(crds_yaml(), end="")
