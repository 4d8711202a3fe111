"""The command `afm metrics`."""

from typing import TYPE_CHECKING, Annotated

import typer

from afm.core.errors import NotFound
from afm_cli.commands.options import AsJson, Home, Project
from afm_cli.host.run_command import on_platform
from afm_cli.output.terminal import show_json, show_table

if TYPE_CHECKING:
    from afm.ports.metrics import StepMetrics
    from afm_cli.host.platform import Platform

app = typer.Typer()


@app.command()
def metrics(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The name of the run, which is its recipe's name.")],
    stage: Annotated[str, typer.Option(help="Show only the metrics of this stage: sft or rl. Default: both.")] = "",
    as_json: AsJson = False,
    project: Project = "default",
    home: Home = None,
) -> None:
    """Summarise a run's training metrics, even while it trains. With --json, print one line for each step."""
    from afm.core.records import validated
    from afm.ports.metrics import ListMetricsRequest

    async def read(platform: "Platform") -> list["StepMetrics"]:
        request = validated(ListMetricsRequest, {"project": project, "run": run, "stage": stage})
        steps: list[StepMetrics] = []
        while (page := await platform.services.metrics.list_metrics(request)).steps:
            steps += page.steps
            request = request.model_copy(update={"cursor": page.cursor})
        return steps

    if not (steps := on_platform(home, project, read)):
        raise NotFound(f"The run {run!r} has no metrics{f' of {stage!r}' if stage else ''}")
    if as_json:
        for step in steps:
            show_json(step)
    else:
        _summarise(steps)


def _summarise(steps: list["StepMetrics"]) -> None:
    curves: dict[tuple[str, str], dict[int, float]] = {}
    for step in steps:
        for name, value in sorted(step.values.items()):
            curves.setdefault((step.stage, name), {})[step.step] = value
    rows = []
    for (stage, name), curve in curves.items():
        values = list(curve.values())
        numbers = (values[0], values[-1], min(values), max(values))
        rows.append((stage, name, f"{min(curve)}-{max(curve)}", *(f"{number:.4g}" for number in numbers)))
    show_table(["stage", "metric", "steps", "first", "latest", "lowest", "highest"], rows)
