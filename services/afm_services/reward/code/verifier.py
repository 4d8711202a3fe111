"""Runs a program against its tests in the sandbox. It passes on what it gives back, never on how it exits."""

import inspect
import json
from typing import Any

from afm.agent.sandbox_queue import execute_queued
from afm.core.errors import InvalidInput
from afm.ports.reward import ScoreRequest
from afm.ports.sandbox import (
    MAX_CODE_CHARACTERS,
    MAX_OUTPUT_BYTES,
    ExecuteRequest,
    ExecuteResponse,
    ExecutionStatus,
    Sandbox,
)
from afm.runtime.processes.pool import ProcessPool, ResourceLimitExceeded
from afm.text.code_fences import final_program
from afm_services.reward.code import harness, prelude
from afm_services.reward.code.results import read_report, same_output
from afm_services.reward.code.test_formats import PackedTests, pack_tests
from afm_services.reward.offload import Offload
from afm_services.reward.verifier import VerifierScore

CPU_SECONDS_FOR_A_TEST = 6

_CPU_SECONDS_TO_READ = 30
_SPARE_OUTPUT_BYTES = 2**20
_PRELUDE = f"prelude = type(__import__('sys'))('prelude')\nexec({inspect.getsource(prelude)!r}, vars(prelude))\n"
_HARNESS = inspect.getsource(harness).replace("from afm_services.reward.code import prelude\n", _PRELUDE)


class CodeVerifier:
    def __init__(self, sandbox: Sandbox, workers: ProcessPool) -> None:
        self._sandbox = sandbox
        self._offload = Offload(workers, _CPU_SECONDS_TO_READ)

    async def __call__(self, request: ScoreRequest) -> VerifierScore:
        alternatives = [await self._read(answer) for answer in request.answers]
        program = await self._offload(final_program, request.prediction, characters=len(request.prediction))
        script = f"{_PRELUDE}prelude.run_script({program!r})"
        if len(script) > MAX_CODE_CHARACTERS or not program.strip():
            return VerifierScore(
                score=0, reason=f"The program is empty, or near {MAX_CODE_CHARACTERS:,} characters or more."
            )
        for tests in alternatives:
            if "streams" in tests:
                failure = await self._first_failed_stream(script, tests, request)
            else:
                failure = await self._run_tests(program, tests, request)
            if not failure:
                return VerifierScore(score=1)
        return VerifierScore(score=0, reason=failure)

    async def _read(self, answer: str) -> PackedTests:
        try:
            tests = await self._offload(pack_tests, answer, characters=len(answer))
        except ResourceLimitExceeded as reason:
            raise InvalidInput(f"The tests cannot be used: reading them {reason}") from None
        if "error" in tests:
            raise InvalidInput(tests["error"])
        return tests

    async def _first_failed_stream(self, script: str, tests: PackedTests, request: ScoreRequest) -> str:
        for number, (stdin, expected) in enumerate(tests["streams"], 1):
            room = min(2 * len(expected.encode()) + _SPARE_OUTPUT_BYTES, MAX_OUTPUT_BYTES)
            result = await self._run(
                request, code=script, stdin=stdin, output_bytes=room, cpu_seconds=CPU_SECONDS_FOR_A_TEST
            )
            if result.status is not ExecutionStatus.OK:
                return f"Test {number}: {_failure_of(result)}"
            size = len(result.stdout) + len(expected)
            if result.stdout != expected and not await self._offload(
                same_output, result.stdout, expected, characters=size
            ):
                return f"Test {number}: the output is not the expected one."
        return ""

    async def _run_tests(self, program: str, tests: PackedTests, request: ScoreRequest) -> str:
        harness_input = f"[{json.dumps(program)}, {tests['harness_input_json']}]"
        result = await self._run(request, code=_HARNESS, stdin=harness_input, output_bytes=MAX_OUTPUT_BYTES)
        if result.status is not ExecutionStatus.OK:
            return f"The tests did not finish: {_failure_of(result)}"
        size = len(result.stdout) + len(tests["outputs_json"])
        report = await self._offload(read_report, result.stdout, tests["outputs_json"], characters=size)
        if "unusable" in report:
            raise InvalidInput(f"The tests cannot be used: {report['unusable']}")
        return report.get("failure", "")

    async def _run(self, request: ScoreRequest, **fields: Any) -> ExecuteResponse:
        return await execute_queued(self._sandbox, ExecuteRequest(project=request.project, run=request.run, **fields))


def _failure_of(result: ExecuteResponse) -> str:
    if result.status is not ExecutionStatus.FAILED:
        return f"the program reached its {result.status.replace('_', ' ')}."
    return result.stderr.rstrip().rpartition("\n")[2][:300] or f"the program exited with status {result.exit_code}."
