"""How a command ends. The operator reads the same codes from its pods."""

from enum import IntEnum


class ExitCode(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    GATE_FAILED = 3
    GATE_INCONCLUSIVE = 4
    STOPPED = 143
