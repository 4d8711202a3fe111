"""A chat model whose calls are a run's external calls: they are budgeted, recorded and replayed."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from afm.agent.context_shortening import size_of
from afm.agent.recording.exchanges import WrappedPolicy
from afm.agent.toolbox import Toolbox
from afm.client.recordings import recorded
from afm.core.cost import Prices
from afm.core.errors import Exhausted
from afm.core.trajectory import Author
from afm.core.upstream import Spending
from afm.ports.model import GenerateResponse
from afm.ports.policy import ChatReply, Policy, TurnRequest
from afm.ports.store import GetSpendingRequest


def metered(policy: Policy, tools: Toolbox, prices: Prices, charge: Callable[[Spending], None]) -> Policy:
    """The run and its terms are those of the toolbox. A call is charged once it has ended."""
    store, terms = tools.services.store, tools.upstream

    async def require_budget() -> None:
        if terms.max_calls is None and terms.max_dollars is None:
            return
        spent = await store.get_spending(GetSpendingRequest(project=tools.project, run=tools.run))
        if terms.max_calls is not None and spent.calls >= terms.max_calls:
            raise Exhausted(f"The run {tools.run!r} has used its budget of {terms.max_calls:,} external calls")
        if terms.max_dollars is not None and spent.dollars >= terms.max_dollars:
            raise Exhausted(f"The run {tools.run!r} has used its budget of ${terms.max_dollars:g} for external calls")

    async def paid_turn(request: TurnRequest) -> ChatReply:
        await require_budget()
        reply = await charged_turn(policy, request, prices, lambda dollars: charge(Spending(calls=1, dollars=dollars)))
        assert isinstance(reply, ChatReply)
        return reply

    async def write_turn(request: TurnRequest) -> ChatReply:
        if not (terms.record or terms.replay):
            return await paid_turn(request)
        shown = request.conversation.model_dump() if request.conversation else [one.text for one in request.context]
        asked = (request.sampling.model_dump(), request.stop, request.seed, request.json_schema, request.tool_choice)
        call = ("chat", policy.name, shown, asked)
        return await recorded(store, tools.project, terms, ChatReply, call, partial(paid_turn, request))

    return WrappedPolicy(policy, write_turn)


async def charged_turn(
    policy: Policy, request: TurnRequest, prices: Prices, charge: Callable[[float], None]
) -> GenerateResponse:
    """Gives `charge` the dollars that a provider would bill. A stream that is cut short costs what it has sent."""
    streamed: list[str] = []

    def on_text(text: str) -> None:
        assert request.on_text is not None
        streamed.append(text)
        request.on_text(text)

    def charge_for(written: int, read: int | None = None) -> None:
        read = read or size_of(request.context)
        charge((read * prices.input_per_thousand + written * prices.output_per_thousand) / 1000)

    try:
        reply = await policy.write_turn(replace(request, on_text=on_text) if request.on_text else request)
    except BaseException:
        if streamed:
            charge_for(policy.segment(Author.MODEL, "".join(streamed)).size)
        raise
    if isinstance(reply, ChatReply):
        charge_for(reply.output_tokens, reply.input_tokens)
    else:
        charge_for(len(reply.token_ids))
    return reply
