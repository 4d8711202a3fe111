"""The checks that the soak's results must pass."""

from typing import Any

_FLAT_SHARE = 0.1
_KEPT_LATENCY = 1.25
_QUICK_MS = 100
_SHARE_AT_REST = 0.15


def failed_checks(found: dict[str, Any]) -> list[str]:
    """Of the phases that ran."""
    checks = (_under_kills(found["kills"]) if "kills" in found else {}) | (
        _of_worst_requests(found["worst"]) if "worst" in found else {}
    )
    return [check for check, has_passed in checks.items() if not has_passed]


def _under_kills(found: dict[str, Any]) -> dict[str, bool]:
    load, endings, recoveries = found["overload"], found["endings"].values(), found["serves_again_seconds"].values()
    return {
        "every kind of client gets work done": bool(endings)
        and all(ended.get("done", 0) > sum(ended.values()) / 2 for ended in endings),
        "every request ends in a right answer or a clear status": not (found["faults"] or found["tracebacks"]),
        "each killed part serves again": bool(recoveries) and None not in recoveries,
        "writes of every kind are acknowledged": all(found["acknowledged"].values()),
        "no acknowledged write is lost": not any(found["lost"].values()),
        "memory is flat": all(late <= early * (1 + _FLAT_SHARE) for early, late in found["memory_mib"].values()),
        "the excess is refused quickly": load["refused"]["p99_ms"] <= _QUICK_MS,
        "the rest keep their latency": load["answered_at_ten_times"]["p99_ms"]
        <= _KEPT_LATENCY * load["at_capacity"]["p99_ms"],
    }


def _of_worst_requests(found: dict[str, Any]) -> dict[str, bool]:
    faults = {fault for faults in found["faults"].values() for fault in faults}
    return {
        "every route and RPC has a worst request": not found["not_tried"],
        "each worst request ends as it should": not ("status" in faults or found["tracebacks"]),
        "health answers within a second": "health" not in faults,
        "memory stays under the cap": "memory" not in faults,
        "health checks alone leave the server idle": found["share_at_rest"] <= _SHARE_AT_REST,
        "work stops when its client leaves": "stop" not in faults,
    }
