"""From the trees of a rollout's exchanges to branches, in which each sampled token is the model's exactly once."""

from collections.abc import Sequence
from dataclasses import dataclass

from afm.agent.recording.exchanges import Exchange, joined
from afm.core.messages import Message, ToolDescription
from afm.core.trajectory import Branch, Segment


@dataclass(eq=False)
class _Growing:
    segments: list[Segment]
    messages: tuple[Message, ...] = ()
    given_messages: int = 0
    tools: tuple[ToolDescription, ...] = ()


def branches_of(exchanges: Sequence[Exchange]) -> tuple[list[Branch], list[int]]:
    """The branches, of which the last exchange's is the last, and the index of the branch in which each one ends.

    An exchange goes on in its parent's branch, unless another has. Then what its parent saw and wrote is its prompt.
    """
    started: list[_Growing] = []
    ends: list[_Growing] = []
    tips: dict[Exchange, _Growing] = {}
    for exchange in exchanges:
        parent, episode = exchange.parent, exchange.episode
        first, *others = episode.branches
        if not parent or (branch := tips.pop(parent, None)) is None:
            started.append(branch := _Growing([joined(parent.context)] if parent else []))
        branch.segments += first.segments
        for other in others:
            started.append(branch := _Growing(list(other.segments)))
        if not branch.messages:
            branch.given_messages, branch.tools = len(exchange.messages) - len(episode.messages), episode.tools
        branch.messages = exchange.messages
        tips[exchange] = branch
        ends.append(branch)
    started.sort(key=lambda branch: branch is ends[-1])
    places = {branch: index for index, branch in enumerate(started)}
    branches = [Branch().model_copy(update=vars(one) | {"segments": tuple(one.segments)}) for one in started]
    return branches, [places[branch] for branch in ends]
