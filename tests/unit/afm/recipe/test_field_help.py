"""Everything that a user can set or read has help that can be understood alone."""

import re

import pytest

from afm.recipe.schema import recipe_schema
from afm.runtime.settings.models import ChatModelSettings
from afm.telemetry.metrics import METRICS
from afm_operator.kinds import KINDS
from infra.reference.fields import setting_descriptions
from tests.support.command import ROOT

# These openings continue the field's name, and so mean nothing without it.
FRAGMENT = re.compile(r"(Of|For|In|On|By|At most|Default|Such as|The same|Their|Those|Its)\b")


def model_fields():
    models = [ChatModelSettings, *(model for kind in KINDS for model in (kind.spec, kind.status))]
    for schema in (recipe_schema(), *(model.model_json_schema() for model in models)):
        for model in (schema, *schema.get("$defs", {}).values()):
            for name, field in model.get("properties", {}).items():
                yield f"{model['title']}.{name}", field.get("description", "")


def settings():
    return setting_descriptions().items()


def metrics():
    return ((name, metric.help) for name, metric in METRICS.items())


def comments_above(pattern, marker, lines):
    comment = []
    for line in lines:
        if line.lstrip().startswith(marker):
            comment.append(line.lstrip().removeprefix(marker).strip())
            continue
        if re.match(pattern, line):
            yield line.strip(), " ".join(comment)
        comment = []


def proto_fields():
    lines = [line for path in ROOT.glob("protos/afm/v1/*.proto") for line in path.read_text().splitlines()]
    return comments_above(r" +\S.* \w+ = \d+;", "//", lines)


def chart_values():
    lines = (ROOT / "charts/afm/values.yaml").read_text().splitlines()
    return comments_above(r" *(?!requests|limits)\w+:", "#", lines)


@pytest.mark.parametrize("source", [model_fields, settings, metrics, proto_fields, chart_values])
def test_every_field_has_help_that_stands_alone(source):
    fields = list(source())
    assert len(fields) > 20
    unclear = [
        (name, text) for name, text in fields if len(text.split()) < 5 or FRAGMENT.match(text) or text[-1] != "."
    ]
    assert unclear == []
