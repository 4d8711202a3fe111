"""Has a teacher give its log-prob of each token that the student sampled, in the context that the student saw."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from afm.core.errors import InvalidInput, Outage
from afm.core.records import digest_of
from afm.core.trajectory import Author, Segment, StopReason, Trajectory, Verdict
from afm.ports.model import GenerateRequest, GenerateResponse
from afm_trainers.training.examples import Example

Generate = Callable[[GenerateRequest], Awaitable[GenerateResponse]]


@dataclass(frozen=True)
class Teacher:
    project: str
    checkpoint: str
    context_length: int

    async def judge(self, rollout: Trajectory, generate: Generate) -> Trajectory:
        """If the teacher fails on any branch, the whole rollout is unscored, whatever its verdict was."""
        if rollout.stop_reason is StopReason.OUTAGE:
            return rollout
        try:
            *earlier, last = [await self._judged(branch.segments, generate) for branch in rollout.branches]
        except (Outage, InvalidInput) as error:
            detail = f"The teacher gave no log-probs: {error}"
            outcome = {"verdict": Verdict.UNSCORED, "score": 0.0, "stop_reason": StopReason.OUTAGE}
            return rollout.model_copy(update=outcome | {"stop_detail": detail})
        pairs = zip(rollout.earlier_branches, earlier, strict=True)
        branches = tuple(branch.model_copy(update={"segments": segments}) for branch, segments in pairs)
        return rollout.model_copy(update={"earlier_branches": branches, "segments": last})

    async def _judged(self, segments: Sequence[Segment], generate: Generate) -> tuple[Segment, ...]:
        example = Example.of((segment.author, segment.token_ids) for segment in segments)
        # A server must have room to sample one token. So a token that fills the context keeps the student's log-prob,
        # and carries no signal.
        token_ids = example.token_ids[: self.context_length - 1]
        places = tuple(place for place in range(len(token_ids)) if example.trained[place])
        logprobs = [logprob for segment in segments for logprob in segment.logprobs]
        if places:
            request = GenerateRequest(
                project=self.project,
                model=self.checkpoint,
                token_ids=token_ids,
                max_tokens=1,
                scored_positions=places,
                affinity=digest_of(segments[0].text),
            )
            if len(found := (await generate(request)).prompt_logprobs) != len(places):
                raise Outage("The model service scores no prompts. Is it of an earlier release?")
            logprobs[: len(places)] = found
        rest = iter(logprobs)
        return tuple(
            segment.model_copy(update={"teacher_logprobs": tuple(islice(rest, len(segment.logprobs)))})
            if segment.author is Author.MODEL
            else segment
            for segment in segments
        )


def log_ratios(rollout: Trajectory) -> list[float]:
    """For each token that a teacher has judged, the student's log-prob less the teacher's. Their mean estimates KL."""
    return [
        own - teachers
        for segment in rollout.all_segments
        if segment.teacher_logprobs
        for own, teachers in zip(segment.logprobs, segment.teacher_logprobs, strict=True)
    ]
