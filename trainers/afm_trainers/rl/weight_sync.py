"""Syncs the trainer's weights to the model service, which samples the rollouts."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from afm.core.errors import Conflict, NotFound, Outage
from afm.core.trajectory import Author, Trajectory
from afm.ports.model import Adapter, ClosePolicyRequest, DescribeModelRequest, OpenPolicyRequest, UpdateWeightsRequest
from afm.recipe.training import LoraSpec
from afm.runtime.files.transfer import CHUNK_BYTES
from afm_trainers.core.run import Run
from afm_trainers.training.trainer import Trainer


class WeightSync:
    def __init__(self, run: Run, policy: str, takes_adapters: bool) -> None:
        self.policy = policy
        self.weight_version = 0
        self._run = run
        self._takes_adapters = takes_adapters
        self._shares_home = True

    async def publish(self, trainer: Trainer, weight_version: int) -> None:
        with self._run.artifacts.scratch.folder() as folder:
            if self._takes_adapters:
                await trainer.write_adapter(folder)
            else:
                await trainer.write_weights(folder / "model.safetensors")
            (weights,) = folder.glob("*.safetensors")
            try:
                await self._run.services.model.update_weights(self._requests(weights, weight_version))
            except NotFound:
                self._shares_home = False
                await self._run.services.model.update_weights(self._requests(weights, weight_version))
        self.weight_version = weight_version

    def staleness(self, rollouts: Iterable[Trajectory], at_most: int) -> int:
        """How many versions the oldest token is behind. An episode that runs ahead may span several."""
        parts = (part for rollout in rollouts for part in rollout.all_segments if part.author is Author.MODEL)
        lags = {self.weight_version - (part.weight_version or 0) for part in parts if part.token_ids}
        if wrong := [lag for lag in lags if not 0 <= lag <= at_most]:
            raise Conflict(
                f"The weights are at version {self.weight_version} and maxStaleness is {at_most}, "
                f"but the sampler drew from version {self.weight_version - wrong[0]}"
            )
        return max(lags, default=0)

    async def _requests(self, weights: Path, weight_version: int) -> AsyncIterator[UpdateWeightsRequest]:
        """A service on the same home reads the file where it lies."""
        place = UpdateWeightsRequest(project=self._run.project, policy=self.policy, weight_version=weight_version)
        if self._shares_home:
            yield place.model_copy(update={"scratch_file": "/".join(weights.parts[-3:])})
            return
        with weights.open("rb") as file:
            while data := file.read(CHUNK_BYTES):
                yield place.model_copy(update={"data": data})


@asynccontextmanager
async def open_weight_sync(run: Run, checkpoint: str, lora: LoraSpec | None = None) -> AsyncIterator[WeightSync]:
    models = run.services.model
    adapter = Adapter(rank=lora.rank, alpha=lora.alpha) if lora else None
    wanted = OpenPolicyRequest(project=run.project, checkpoint=checkpoint, adapter=adapter, owner=run.recipe.name)
    name = await models.open_policy(wanted)
    try:
        described = await models.describe_model(DescribeModelRequest(project=run.project, model=name))
        yield WeightSync(run, name, described.takes_adapters)
    finally:
        with suppress(Outage):
            await models.close_policy(ClosePolicyRequest(project=run.project, policy=name))
