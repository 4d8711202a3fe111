"""Runs recipes in this process."""

from collections.abc import Collection

from afm.core.exit_codes import ExitCode
from afm.ports.access import Role
from afm.recipe.manifest import Recipe
from afm.runtime.files.scratch import publish_text
from afm.runtime.settings import Settings
from afm.text.control_codes import report_json
from afm_cli.commands.options import GATE_EXIT_CODES
from afm_cli.host.platform import exclusively, open_platform, project_folder
from afm_cli.output.progress import terminal_progress
from afm_cli.output.results import show_promotion, show_report
from afm_cli.output.terminal import complain, show
from afm_trainers.core.run import Run
from afm_trainers.evaluation.promotion import holder_of
from afm_trainers.pipeline import runner
from afm_trainers.pipeline.preflight import check_recipe
from afm_trainers.pipeline.report import RunReport


async def run_recipe(recipe: Recipe, settings: Settings, only: Collection[str]) -> ExitCode:
    """Training gets services of its own, so that it neither slows nor depends on a running `afm up`."""
    brings_corpus = check_recipe(recipe.spec)
    role = Role.PROMOTER if recipe.spec.promote and not only else Role.TRAINER
    report_file = project_folder(settings.home, recipe.spec.project) / "runs" / recipe.name / "report.json"
    with exclusively(report_file.with_name("run.lock"), f"The run {recipe.name!r} is going on in another process"):
        async with (
            open_platform(settings, recipe.spec.project, join_running=False) as platform,
            platform.needing(role, "This run"),
        ):
            with terminal_progress() as progress:
                run = Run(recipe, platform.services, platform.artifacts, progress, settings, platform.address)
                stages = await runner.plan(run, brings_corpus, only)
                stages = runner.narrow(run, stages, only) if only else stages
                if stages:  # If this run dies, the last one's report must not pass for its own.
                    report_file.unlink(missing_ok=True)
                await runner.execute(run, stages)
            report = await RunReport.of(run)
            holder = report.promotion and await holder_of(run, recipe.model_name, report.promotion.alias)
        publish_text(report_json(report), report_file)
    show_report(report)
    if report.promotion:
        show_promotion(report.promotion, holder.reference if holder else "")
    show(f"Report: {report_file}")
    if report.promotion and not only:
        return GATE_EXIT_CODES[report.promotion.decision]
    if not all(result.finished for result in run.results.values()):
        complain("Outages left too many episodes unscored. Run this again when the services are back.")
        return ExitCode.FAILED
    return ExitCode.DONE


async def stored_report(run_name: str, settings: Settings, project: str) -> RunReport:
    async with open_platform(settings, project) as platform:
        recipe = await runner.stored_recipe(run_name, platform.artifacts)
        with terminal_progress() as progress:
            run = Run(recipe, platform.services, platform.artifacts, progress, settings)
            await runner.reopen(run)
        return await RunReport.of(run)
