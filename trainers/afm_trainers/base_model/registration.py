"""Brings a checkpoint from a folder or the Hugging Face hub into the registry, for `afm register`."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from afm.agent.offered_tools import with_offered_tools
from afm.agent.rendering import check_template, save_fitted
from afm.client.artifacts import ArtifactClient
from afm.core.habits import HABITS_FILE, NATIVE, Habits
from afm.core.records import validated
from afm.core.yarn import yarn_overrides
from afm.ports.services import Services
from afm.ports.store import Kind, ModelVersion, RegisterVersionRequest
from afm.recipe.agent import AgentSpec


@dataclass(frozen=True)
class Registration:
    source: str
    request: RegisterVersionRequest
    """Its checkpoint is a placeholder until the files are stored."""
    habits: Habits
    own_habits: Habits | None
    """The agent settings that came with the checkpoint."""
    tools: list[str] | None

    @classmethod
    def of(
        cls,
        source: str,
        project: str,
        name: str,
        *,
        dialect: str | None,
        instructions: Path | None,
        context_length: int | None,
        tools: list[str] | None,
        corpus: str | None,
    ) -> "Registration":
        """Checks the arguments and reads no weights. Unless the dialect changes, the checkpoint's own settings stay."""
        target = {"project": project, "model": name, "stage": "register", "checkpoint": "0" * 64}
        request = validated(RegisterVersionRequest, target)
        own = Habits.load(Path(source)) if (Path(source) / HABITS_FILE).exists() else None
        agent = _without_none(
            dialect=dialect or (own and own.dialect),
            instructions_file=instructions,
            tools=_without_none(offered=tools, corpus=corpus),
            limits=_without_none(context_length=context_length, output_tokens=context_length),
        )
        habits = validated(AgentSpec, agent).habits()
        if own and own.dialect == habits.dialect:
            changes = {
                "instructions": habits.instructions if instructions else own.instructions,
                "limits": own.limits.model_copy(update=_without_none(context_length=context_length)),
                "tools": own.tools.model_copy(update=_without_none(corpus=corpus)),
            }
            habits = own.model_copy(update=changes)
        return cls(source, request, habits, own, tools)

    async def register(
        self, services: Services, artifacts: ArtifactClient, say: Callable[[str], None] = lambda note: None
    ) -> ModelVersion:
        # It imports torch, which is slow.
        from afm_trainers.training.pretrained import link_pretrained_model, template_folder

        habits = await with_offered_tools(self.habits, self.tools, services.tools)
        if habits.dialect == NATIVE:  # Before any weights are downloaded.
            for note in check_template(habits, await asyncio.to_thread(template_folder, self.source)):
                say(note)
        with artifacts.scratch.folder() as folder:
            framing = await asyncio.to_thread(link_pretrained_model, folder, self.source)
            yarn_overrides(folder, self.habits.limits.context_length)  # Refuses a length that the model cannot reach.
            framing = self.own_habits.framing if self.own_habits else framing
            save_fitted(habits.model_copy(update={"framing": framing}), folder)
            origin = Path(self.source).resolve().name if Path(self.source).is_dir() else self.source
            checkpoint = await artifacts.put(folder, Kind.CHECKPOINT, labels={"origin": origin})
        return await services.store.register_version(self.request.model_copy(update={"checkpoint": checkpoint}))


def _without_none(**values: object) -> dict[str, object]:
    return {name: value for name, value in values.items() if value is not None}
