"""The Trainer that the SFT and RL loops call. It is the same for one process and for many ranks."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from afm.core.errors import AfmError, Conflict, Outage, Stopped
from afm.core.records import Record, RecordT
from afm.ports.store import CANDIDATE_OF
from afm.recipe.training import OptimiserSpec
from afm_trainers.core import sigterm
from afm_trainers.core.resume_state import ResumeState, erased_copies, find_state, training_data
from afm_trainers.core.run import Run, TrainingFailed
from afm_trainers.training import distributed
from afm_trainers.training.examples import Example
from afm_trainers.training.learner import Learner, Objective
from afm_trainers.training.loaded_model import NonFiniteStep
from afm_trainers.training.rank_worker import RankWorker
from afm_trainers.training.state_saver import StateSaver

_PROMPT_SECONDS = 10  # How long a stop may wait for a step that has begun to change the weights.
_LISTEN_SECONDS = 1

ResultT = TypeVar("ResultT")


class Trainer:
    def __init__(
        self,
        run: Run,
        stage: str,
        spec: OptimiserSpec,
        start: str,
        copies: tuple[str, ...],
        rank_worker: RankWorker,
        saved: ResumeState | None,
    ) -> None:
        self.step = saved.step if saved else 0
        """How many steps are finished."""
        self.last_good = saved.last_good if saved else start
        """The checkpoint that is registered if a step is not finite. The stage keeps it up to date."""
        self.runners_up = list(saved.runners_up) if saved else []
        """Other checkpoints that the stage may yet choose. A saved state keeps them from retention."""
        self._run = run
        self._stage = stage
        self._spec = spec
        self._parents = [start, *training_data(run, stage)]
        self._labels: dict[str, str] = {}
        self._teachers: tuple[str, ...] = ()
        self._copies = copies
        self._rank_worker = rank_worker
        self._saved = saved
        self._saver = StateSaver(run, stage, rank_worker, self.step)
        self._finished: ResumeState
        """As of the last `end_step`, whatever the stage has changed since."""
        self._candidates: set[str] = set()
        self._changed_at: float | None = None
        """When the step under way first changed the weights."""
        self._ends_slowly = False
        self._finishing_step = ExitStack()

    def progress(self, record_type: type[RecordT]) -> RecordT | None:
        """The record that was saved with the state that this goes on from, if any."""
        return record_type.model_validate(self._saved.progress) if self._saved else None

    async def update(
        self, examples: Sequence[Example], objective: Objective, step: int, steps: int, temperature: float = 1.0
    ) -> dict[str, float]:
        """One update of the weights, at the schedule's rate for `step`, from 0. Returns the objective's sums."""
        if not examples:
            return {"loss": 0.0, "gradient_norm": 0.0}
        await self._prepare_to_change_weights()
        sums = await self._compute(Learner.backward, examples, objective, temperature)
        self._changed_at = self._changed_at or time.monotonic()
        await self.call(Learner.step, step, steps)
        return sums

    async def logprobs(
        self, examples: Sequence[Example], temperature: float = 1.0, *, reference: bool = False
    ) -> list[tuple[float, ...]]:
        """Of each example's trained tokens. The reference is the starting checkpoint, also after a resume."""
        return await self._compute(Learner.logprobs, examples, temperature, reference)

    def credit_teacher(self, checkpoint: str) -> None:
        """Puts it in the lineage of the checkpoints that are stored from now on, and keeps it for a resume."""
        self._teachers = (checkpoint,)
        if checkpoint not in self._parents:
            self._parents.append(checkpoint)
            self._labels["teacher"] = checkpoint

    def expect_slow_end(self) -> None:
        """Call this before a step's first update if a stop should not wait for what follows, such as a validation."""
        self._ends_slowly = True

    async def end_step(self, progress: Record) -> None:
        """Counts a step, and begins a save when that is due. If a stop was asked for, it saves and raises Stopped."""
        with sigterm.uninterrupted():
            self._finishing_step.close()
            self.step += 1
            self._finished = ResumeState(
                fingerprint=self._run.fingerprint,
                step=self.step,
                last_good=self.last_good,
                runners_up=tuple(self.runners_up),
                progress=progress.model_dump(mode="json"),
                erased_copies=self._copies,
                teachers=self._teachers,
            )
            if self._changed_at is not None:
                self._ends_slowly = time.monotonic() - self._changed_at > _PROMPT_SECONDS
            self._changed_at = None
            await self._saver.drop_snapshot()
            if sigterm.asked.is_set():
                await self.save_state()
                raise sigterm.stopping()
            if is_due := self.step % self._spec.save_every == 0:
                await self._saver.wait()
            if not self._saver.is_storing:  # A state that is on its way may name one.
                await self._discard_candidates(but=[self.last_good, *self.runners_up])
            if self._saver.failure:  # Nothing is lost if the second try works. If it does not, training cannot go on.
                await self.save_state()
            elif is_due:
                await self._saver.take_snapshot(self._finished)
                self._saver.store_snapshot()

    async def save_state(self) -> None:
        """Returns once the last finished step is saved. If the weights have changed since, that needs its snapshot."""
        await self._saver.wait()
        if not self._saver.has(self.step) and self._changed_at is None:
            await self._saver.take_snapshot(self._finished)
        self._saver.store_snapshot()
        await self._saver.wait()
        if self._saver.failure:
            raise self._saver.failure

    async def write_weights(self, path: Path) -> None:
        """One safetensors file of the whole model, with adapters merged."""
        await self.call(Learner.save_weights, path)

    async def write_adapter(self, folder: Path) -> None:
        """Only with LoRA: peft's two files, to be applied to the starting checkpoint."""
        await self.call(Learner.save_adapter, folder)

    async def save(self) -> str:
        """Stores a checkpoint that anything can serve, and returns its id."""
        return await self._put_checkpoint({"step": str(self.step)})

    async def save_candidate(self) -> str:
        """A checkpoint of the step under way. It is removed once it is neither `last_good` nor a runner-up."""
        checkpoint = await self._put_checkpoint({"step": str(self.step + 1), CANDIDATE_OF: self._run.recipe.name})
        self._candidates.add(checkpoint)
        return checkpoint

    async def call(self, method: Callable[..., ResultT], *arguments: Any) -> ResultT:
        """Runs `method(learner, *arguments)` on every rank, and returns rank 0's result."""
        return cast(ResultT, (await self._rank_worker.on_all_ranks(RankWorker.call, method, *arguments))[0])

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Surrounds the training. Unless it is cancelled, a save that is under way is finished on the way out."""
        listening = asyncio.create_task(self._listen_for_stop())
        try:
            try:
                async with sigterm.interrupting(self._save_to_stop):
                    yield
            except Exception:
                with suppress(Exception):  # The first failure is the one to report.
                    await self._tidy_up()
                raise
            await self._tidy_up()
        finally:
            self._finishing_step.close()
            self._saver.abandon()
            listening.cancel()
            await asyncio.gather(listening, return_exceptions=True)

    async def _compute(self, method: Callable[..., ResultT], *arguments: Any) -> ResultT:
        """A stop ends it before its next micro-batch, if the last finished step can then still be saved."""
        if self._changed_at is not None and not self._saver.has(self.step):
            return await self.call(method, *arguments)
        try:
            results = await self._rank_worker.on_all_ranks(RankWorker.call_until_stopped, method, *arguments)
        except Stopped:
            raise sigterm.stopping() from None
        return cast(ResultT, results[0])

    async def _prepare_to_change_weights(self) -> None:
        """A snapshot takes time and memory, so a step that will end within moments is finished instead."""
        if self._changed_at is not None or self._saver.has(self.step):
            return
        if self._ends_slowly:
            with sigterm.uninterrupted():
                await self._saver.take_snapshot(self._finished)
        else:
            self._finishing_step.enter_context(sigterm.uninterrupted())

    async def _save_to_stop(self) -> str:
        await self.save_state()
        step = self._saver.saved_step
        when = f"and saved after {self._stage} step {step:,}" if step else f"before {self._stage} step 1 had ended"
        return f"Stopped on request, {when}. Run this again to go on."

    async def _listen_for_stop(self) -> None:
        """Another rank may get the signal while rank 0 has no command for it."""
        while distributed.world_size() > 1 and not sigterm.asked.is_set():
            await asyncio.sleep(_LISTEN_SECONDS)
            await self._rank_worker.on_all_ranks(RankWorker.report)

    async def _put_checkpoint(self, labels: Mapping[str, str]) -> str:
        await self._saver.wait()  # The two would compete for host memory and scratch space.
        labels = {**self._labels, **labels}
        return (await self._rank_worker.on_all_ranks(RankWorker.put_checkpoint, self._parents, labels))[0]

    async def _tidy_up(self) -> None:
        await self._saver.wait()
        await self._discard_candidates(but=[self.last_good])

    async def _discard_candidates(self, but: Collection[str]) -> None:
        """The store refuses one that the saved state names. That goes when the state does."""
        for checkpoint in self._candidates.difference(but):
            self._candidates.remove(checkpoint)
            with suppress(Conflict, Outage):
                await self._run.artifacts.discard(checkpoint)


@asynccontextmanager
async def open_trainer(
    run: Run, stage: str, spec: OptimiserSpec, start: str, longest_example: int | None = None
) -> AsyncIterator[Trainer]:
    """Trains from the checkpoint `start`, or goes on from the stage's saved state.

    Examples are taken to be as long as its context, unless `longest_example` is known.
    """
    copies = await erased_copies(run, stage)
    rank_worker = RankWorker(run.artifacts, run.settings)
    await rank_worker.on_all_ranks(RankWorker.prepare, start, spec, stage, longest_example)
    await rank_worker.on_all_ranks(RankWorker.load, start, spec, run.seed_for(stage, "adapters"))
    if saved := await find_state(run, stage):
        await rank_worker.on_all_ranks(RankWorker.restore, saved.shards)
        run.progress.say(f"{stage}: going on after step {saved.step:,}")
    elif copies:
        run.progress.say(f"{stage}: starting from the first step, on data from which rows were erased")
    trainer = Trainer(run, stage, spec, start, copies, rank_worker, saved)
    try:
        async with trainer.running():
            yield trainer
    except NonFiniteStep as error:
        kept = await run.register(trainer.last_good, stage)
        raise TrainingFailed(
            f"{error} at {stage} step {trainer.step + 1}, so training stopped. "
            f"The last good checkpoint is {kept}. Try a lower spec.{stage}.learningRate.",
            trainer.last_good,
        ) from None
    except torch.OutOfMemoryError:
        if distributed.world_size() > 1:
            raise  # The other ranks are waiting in an exchange, so the whole group must fail.
        raise AfmError(
            f"The device ran out of memory. Lower spec.{stage}.microBatchTokens or AFM_TRAINER_MEMORY_GIB."
        ) from None
    finally:
        await rank_worker.close()
