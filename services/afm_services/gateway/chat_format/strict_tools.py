"""A function marked `strict` is never handed arguments that do not fit its parameters."""

import json

from afm.core.concurrency import until_cancelled
from afm.core.errors import InvalidInput
from afm.core.trajectory import StopReason
from afm.ports.agent import AskRequest, AskResponse
from afm.text.json_grammar import fits, grammar_of
from afm_services.gateway.chat_format.requests import ChatBody


def strict_grammars(body: ChatBody, request: AskRequest) -> dict[str, str]:
    """By the tool's name."""
    grammars = {}
    for given, tool in until_cancelled(zip(body.tools or (), request.caller_tools, strict=True)):
        if given.get("function", given).get("strict"):
            try:
                grammars[tool.name] = grammar_of(_with_sorted_keys(tool.parameters_json))
            except InvalidInput as error:
                reason = str(error).removeprefix("json_schema: ")
                raise InvalidInput(f"tools: The schema of {tool.name} is strict, and {reason}") from None
    return grammars


def held_to(grammars: dict[str, str], result: AskResponse) -> AskResponse:
    """The result, or a failure in its place if one of its calls does not fit."""
    for call in until_cancelled(result.trajectory.pending_calls):
        if call.name in grammars and not fits(grammars[call.name], _with_sorted_keys(call.arguments_json)):
            failure = {"answer": "", "stop_reason": StopReason.BAD_FORMAT}
            detail = f"The model's arguments for {call.name} do not fit its strict schema."
            trajectory = result.trajectory.model_copy(update={**failure, "stop_detail": detail})
            return result.model_copy(update={**failure, "trajectory": trajectory})
    return result


def _with_sorted_keys(json_text: str) -> str:
    """A grammar takes an object's keys only in the order of its schema."""
    return json.dumps(json.loads(json_text), ensure_ascii=False, sort_keys=True)
