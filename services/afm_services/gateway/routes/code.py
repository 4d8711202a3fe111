"""The /code_exec route, which runs snippets in the sandbox."""

from typing import Annotated

from pydantic import Field

from afm.agent.toolbox import CODE_FAILURES
from afm.core.concurrency import map_bounded
from afm.core.records import validated
from afm.ports.sandbox import MAX_CODE_CHARACTERS, ExecuteRequest, ExecuteResponse, ExecutionStatus
from afm.runtime.grpc.contracts import decode_off_loop
from afm.text.code_fences import runnable_code
from afm_services.gateway.endpoints import RequestBody, RouteContext, with_envelope

MAX_SNIPPETS = 256

_AT_ONCE = 10
_READ_BYTES = 2**20
_SHOWN_CHARACTERS = 20_000
_FINAL_ANSWER = "__FINAL_ANSWER__:"
_FINAL_ANSWER_STATUS = 99
# The code is passed as a string, so its indentation, line numbers and `__future__` imports stand.
_WITH_FINAL_ANSWER = f"""\
def final_answer(value):
    import os
    print({_FINAL_ANSWER!r} + str(value), flush=True)
    os._exit({_FINAL_ANSWER_STATUS})
exec(compile({{code!r}}, "<code>", "exec"))
"""


class CodeBody(RequestBody):
    code_str_list: list[Annotated[str, Field(max_length=MAX_CODE_CHARACTERS)]] = Field(max_length=MAX_SNIPPETS)


async def code_exec(body: CodeBody, endpoints: RouteContext) -> object:
    async def run(text: str) -> list[object]:
        code = await decode_off_loop(runnable_code, text)
        code = _WITH_FINAL_ANSWER.format(code=code) if "final_answer" in code else code
        request = validated(ExecuteRequest, {**endpoints.scope, "code": code, "output_bytes": _READ_BYTES})
        return _observation(await endpoints.services.sandbox.execute(request))

    return await with_envelope(map_bounded(run, body.code_str_list, _AT_ONCE))


def _observation(result: ExecuteResponse) -> list[object]:
    """Whether it passed, its output or final answer, and its status with both streams."""
    answered = result.exit_code == _FINAL_ANSWER_STATUS and _FINAL_ANSWER in result.stdout
    passed = answered or result.status is ExecutionStatus.OK
    limit = "" if result.status in (ExecutionStatus.OK, ExecutionStatus.FAILED) else f" {CODE_FAILURES[result.status]}"
    streams = {"STDOUT": result.stdout.strip(), "STDERR": result.stderr.strip()}
    blocks = [f"[{name}:BEGIN]\n{_head_and_tail(text)}\n[{name}:END]" for name, text in streams.items() if text]
    status = f"[{'EXECUTED' if passed else 'FAILED'}] Code exited with status {result.exit_code}"
    output = result.stdout.rpartition(_FINAL_ANSWER)[2] if answered else result.stdout
    return [
        passed,
        _head_and_tail(output.strip()),
        "\n".join([f"{status}{'' if blocks else ' (no output)'}.{limit}", *blocks]),
    ]


def _head_and_tail(text: str) -> str:
    if len(text) <= _SHOWN_CHARACTERS:
        return text
    half = _SHOWN_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are left out here.]\n{text[-half:]}"
