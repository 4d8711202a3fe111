"""The exit code for each decision of a gate."""

from afm.core.exit_codes import ExitCode

GATE_EXIT_CODES = {"pass": ExitCode.DONE, "fail": ExitCode.GATE_FAILED, "inconclusive": ExitCode.GATE_INCONCLUSIVE}
