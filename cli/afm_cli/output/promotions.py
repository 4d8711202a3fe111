"""Prints the outcome of a Promotion on a cluster."""

from afm.client.promotion_decisions import EndReason
from afm.client.promotions import PromotionView
from afm.core.exit_codes import ExitCode
from afm_cli.output.exit_codes import GATE_EXIT_CODES
from afm_cli.output.terminal import print_stderr, show, show_json

_EXIT_CODES = {EndReason.INVALID_INPUT: ExitCode.BAD_INPUT, EndReason.GATE_ERROR: ExitCode.FAILED}


def show_outcome(promotion: PromotionView, *, waited: bool, as_json: bool) -> ExitCode:
    name, candidate, status = promotion.name, promotion.candidate, promotion.status
    if as_json:
        outcome = {"decision": status["decision"] if promotion.has_ended else None}
        show_json({"promotion": name, "candidate": candidate, "reason": None, "reasons": [], **status, **outcome})
    elif promotion.has_ended:
        show(f"Promotion {name}: {status['decision']} for {candidate} ({status['reason']}).")
        for reason in status.get("reasons", ()):
            show(f"  {reason}.")
    else:
        show(f"Promotion {name} is under way. The same command with --wait rejoins it.")
    if promotion.has_ended:
        return _EXIT_CODES.get(status["reason"], GATE_EXIT_CODES[status["decision"]])
    if waited:
        print_stderr(f"The time is up. {promotion.progress}")
    return ExitCode.FAILED if waited else ExitCode.DONE
