"""The options and exit codes that commands share."""

from enum import IntEnum
from pathlib import Path
from typing import Annotated

import typer


class ExitCode(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    GATE_FAILED = 3
    GATE_INCONCLUSIVE = 4


GATE_EXIT_CODES = {"pass": ExitCode.DONE, "fail": ExitCode.GATE_FAILED, "inconclusive": ExitCode.GATE_INCONCLUSIVE}

Home = Annotated[Path | None, typer.Option("--home", help="Where state lives. Default: AFM_HOME, or else ./.afm.")]
Project = Annotated[str, typer.Option("--project", help="The project whose records are meant.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
