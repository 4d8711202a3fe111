"""Names that every kind of Kubernetes object accepts."""

import re

from afm.core.records import digest_of

_LONGEST = 52  # Leaves room for what Kubernetes adds to name a pod.


def object_name(*parts: object) -> str:
    """The parts, joined. If they had to be changed or cut, a digest keeps the name apart from others."""
    name = "-".join(str(part) for part in parts if part != "")
    if re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name) and len(name) <= _LONGEST:
        return name
    plain = re.sub(r"^(?![a-z])", "n", re.sub(r"[^a-z0-9]+", "-", name.lower()))
    return f"{plain[: _LONGEST - 9].rstrip('-')}-{digest_of(name)[:8]}"
