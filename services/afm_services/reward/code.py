"""Runs a program against its tests in the sandbox. It passes on what it gives back, never on how it exits."""

import asyncio
import inspect
import json
import math
from typing import Any

from afm.errors import InvalidInput
from afm.fences import python_blocks
from afm.ports.reward import ScoreRequest
from afm.ports.sandbox import (
    MAX_CODE_CHARACTERS,
    MAX_OUTPUT_BYTES,
    ExecuteRequest,
    ExecuteResponse,
    ExecutionStatus,
    Sandbox,
)
from afm_services.reward import examiner
from afm_services.reward.code_tests import AssertTests, CallTests, StreamTests, read_tests
from afm_services.reward.outcome import Outcome

CPU_SECONDS_FOR_A_TEST = 6

_TOLERANCE = 1e-6
_SPARE_OUTPUT_BYTES = 2**20
_EXAMINER = inspect.getsource(examiner)


class CodeVerifier:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox

    async def __call__(self, request: ScoreRequest) -> Outcome:
        alternatives = await asyncio.to_thread(lambda: [read_tests(answer) for answer in request.answers])
        program = python_blocks(request.prediction)[-1]
        if len(program) > MAX_CODE_CHARACTERS or not program.strip():
            return Outcome(score=0, reason=f"The program is empty, or longer than {MAX_CODE_CHARACTERS:,} characters.")
        for tests in alternatives:
            if isinstance(tests, StreamTests):
                failure = await self._first_failed_stream(program, tests, request)
            else:
                failure = await self._examine(program, tests, request)
            if not failure:
                return Outcome(score=1)
        return Outcome(score=0, reason=failure)

    async def _first_failed_stream(self, program: str, tests: StreamTests, request: ScoreRequest) -> str:
        for number, (stdin, expected) in enumerate(zip(tests.inputs, tests.outputs, strict=True), 1):
            room = min(2 * len(expected.encode()) + _SPARE_OUTPUT_BYTES, MAX_OUTPUT_BYTES)
            result = await self._run(
                request, code=program, stdin=stdin, output_bytes=room, cpu_seconds=CPU_SECONDS_FOR_A_TEST
            )
            if result.status is not ExecutionStatus.OK:
                return f"Test {number}: {_ending_of(result)}"
            if not await asyncio.to_thread(_same_output, result.stdout, expected):
                return f"Test {number}: the output is not the expected one."
        return ""

    async def _examine(self, program: str, tests: CallTests | AssertTests, request: ScoreRequest) -> str:
        orders = json.dumps({"program": program, **tests.model_dump(exclude={"outputs"})}, ensure_ascii=False)
        result = await self._run(request, code=_EXAMINER, stdin=orders, output_bytes=MAX_OUTPUT_BYTES)
        if result.status is not ExecutionStatus.OK:
            return f"The tests did not finish: {_ending_of(result)}"
        try:
            report = json.loads(result.stdout)
        except (ValueError, RecursionError):
            return "The tests did not finish."
        if "unusable" in report:
            raise InvalidInput(f"The tests cannot be used: {report['unusable']}")
        if "results" not in report:
            return str(report["failure"]).encode(errors="replace").decode()
        pairs = zip(report["results"], tests.outputs, strict=True) if isinstance(tests, CallTests) else ()
        wrong = (number for number, pair in enumerate(pairs, 1) if not _same_value(*pair))
        return next((f"Test {number}: the result is not the expected one." for number in wrong), "")

    async def _run(self, request: ScoreRequest, **fields: Any) -> ExecuteResponse:
        return await self._sandbox.execute(ExecuteRequest(project=request.project, run=request.run, **fields))


def _ending_of(result: ExecuteResponse) -> str:
    if result.status is not ExecutionStatus.FAILED:
        return f"the program reached its {result.status.replace('_', ' ')}."
    return result.stderr.rstrip().rpartition("\n")[2][:300] or f"the program exited with status {result.exit_code}."


def _same_output(printed: str, expected: str) -> bool:
    """Line by line and word by word. Where a decimal is expected, a close one will do."""
    ours, theirs = ([line.split() for line in text.strip().splitlines()] for text in (printed, expected))
    return ours == theirs or (
        list(map(len, ours)) == list(map(len, theirs)) and all(map(_same_word, printed.split(), expected.split()))
    )


def _same_word(word: str, expected: str) -> bool:
    try:
        return word == expected or ("." in expected and _same_value(float(word), float(expected)))
    except ValueError:
        return False


def _same_value(value: Any, expected: Any) -> bool:
    if isinstance(value, list) and isinstance(expected, list):
        return len(value) == len(expected) and all(map(_same_value, value, expected))
    if isinstance(expected, float) and isinstance(value, int | float) and abs(value) < 1e300:
        return math.isclose(value, expected, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    return bool(value == expected)
