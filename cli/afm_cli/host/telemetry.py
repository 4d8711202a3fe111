"""Turns on metrics, traces and JSON logs for the commands that run for long."""

import typer

WATCHED = {"up", "worker", "operator", "job", "job-node", "run", "distill", "train", "eval", "infer", "promote"}
"""And `serve`, under its service's name."""


def watch(context: typer.Context, component: str) -> None:
    """Until the command ends."""
    from afm.core.variables import read_variables
    from afm.telemetry.settings import TelemetrySettings
    from afm.telemetry.setup import telemetry

    context.with_resource(telemetry(read_variables(TelemetrySettings), component))
