"""Opens a stored run's gate in this process, for `afm promote` and the `afm gate` of a Promotion's Job."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from afm.recipe.stages import PromoteSpec
from afm_cli.host.platform import Platform
from afm_cli.output.progress import terminal_progress
from afm_trainers.core.run import Run
from afm_trainers.pipeline.stored_gate import reopen_gate


@asynccontextmanager
async def open_stored_gate(
    platform: Platform, run_name: str, **changes: object
) -> AsyncIterator[tuple[Run, PromoteSpec]]:
    with terminal_progress() as progress:
        run, gate = await reopen_gate(run_name, platform.services, platform.artifacts, progress, platform.settings)
        progress.start("promote")
        yield run, gate.model_copy(update=changes)
