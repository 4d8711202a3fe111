"""afm funnel."""

from itertools import islice
from typing import Annotated

import typer

from afm_cli.commands.options import AsJson, Home, Project
from afm_cli.host.run_command import on_platform
from afm_cli.output.terminal import show, show_json, show_table

app = typer.Typer()

_KEPT = "kept"
_DETAIL_CHARACTERS = 200


@app.command()
def funnel(
    run: Annotated[str, typer.Argument(help="The recipe's name.")],
    stage: Annotated[str, typer.Option(help="List the runs that this stage dropped, or `kept`.")] = "",
    reason: Annotated[str, typer.Option(help="List the runs that were dropped for this.")] = "",
    task: Annotated[str, typer.Option(help="List the runs of the task with this id.")] = "",
    recorded: Annotated[str, typer.Option("--id", help="Show one run, step by step.")] = "",
    limit: Annotated[int, typer.Option(min=1, help="The most runs to list.")] = 50,
    as_json: AsJson = False,
    project: Project = "default",
    home: Home = None,
) -> None:
    """Show what became of a distillation's runs, and why."""
    from afm.core.errors import InvalidInput, NotFound
    from afm.core.extras import require_extra

    require_extra("services")
    from afm.core.teacher_run import TeacherRun
    from afm.ports.store import Kind
    from afm_cli.output.results import show_funnel, show_recorded_run
    from afm_trainers.distill.filters import FUNNEL_STAGES
    from afm_trainers.distill.funnel import Funnel, outcomes_in

    if stage not in ("", _KEPT, *FUNNEL_STAGES):
        raise InvalidInput(f"--stage: use one of {', '.join(FUNNEL_STAGES)}, or {_KEPT}")
    folder = on_platform(home, project, lambda platform: platform.artifacts.fetch(Kind.RUNS, run))
    given = {"dropped_at": stage, "reason": reason, "task_id": task, "id": recorded}
    wanted = {name: "" if value == _KEPT == stage else value for name, value in given.items() if value}
    if not wanted:
        (show_json if as_json else show_funnel)(Funnel.load(folder))
        return
    matching = (fate for fate in outcomes_in(folder) if all(getattr(fate, name) == wanted[name] for name in wanted))
    fates = list(islice(matching, 1 if recorded else limit))
    if recorded and not fates:
        raise NotFound(f"The distillation {run!r} has no run {recorded!r}")
    if as_json:
        for fate in fates:
            outcome = {"dropped_at": fate.dropped_at, "reason": fate.reason, "detail": fate.detail}
            show_json({**outcome, "run": TeacherRun.model_validate_json(fate.run_json)})
    elif recorded:
        show_recorded_run(TeacherRun.model_validate_json(fates[0].run_json))
        show(
            f"Dropped at {fates[0].dropped_at}: {fates[0].reason}. {fates[0].detail}"
            if fates[0].dropped_at
            else "Kept."
        )
    else:
        rows = [
            (it.id, it.origin, it.task_id, it.mode, it.dropped_at or _KEPT, it.reason, it.detail[:_DETAIL_CHARACTERS])
            for it in fates
        ]
        show_table(["id", "from", "task", "mode", "dropped at", "reason", "detail"], rows)
