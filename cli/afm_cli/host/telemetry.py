"""Turns on metrics, traces and JSON logs for the commands that run for long."""

import typer

COMMANDS_WITH_TELEMETRY = {
    "up",
    "worker",
    "operator",
    "job",
    "job-node",
    "run",
    "distill",
    "train",
    "eval",
    "infer",
    "promote",
}
"""`afm serve` has it too, under the name of its service."""


def start_telemetry(context: typer.Context, component: str) -> None:
    """It stays on until the command ends."""
    from afm.core.env_variables import read_variables
    from afm.telemetry.settings import TelemetrySettings
    from afm.telemetry.setup import telemetry

    context.with_resource(telemetry(read_variables(TelemetrySettings), component))
