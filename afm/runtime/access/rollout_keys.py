"""A rollout's key. It names the process that has the rollout, and is signed, so that no one can name another."""

import hmac
import re
import secrets
from typing import NamedTuple

from pydantic import SecretStr

ROLLOUT_KEY_PREFIX = "afm_rollout_"
NO_SUCH_ROLLOUT = "This key opens no rollout. A rollout's key works only at its own URL, and only until it ends"

_KEY = re.compile(
    rf"({ROLLOUT_KEY_PREFIX}([0-9a-f]{{32}})_[0-9a-f]{{32}}_((?:[2-7][0-9a-f]){{1,64}}))_([0-9a-f]{{32}})"
)


class RolloutKey(NamedTuple):
    rollout: str
    """Its id, which is no secret."""
    address: str


def new_rollout_key(key: RolloutKey, service_key: SecretStr | None) -> str:
    signed = f"{ROLLOUT_KEY_PREFIX}{key.rollout}_{secrets.token_hex(16)}_{key.address.encode().hex()}"
    return f"{signed}_{_signature(signed, service_key)}"


def rollout_named_by(secret: str) -> str:
    """Blank if it is no rollout's key. The signature is not checked."""
    return match[2] if (match := _KEY.fullmatch(secret)) else ""


def read_rollout_key(secret: str, service_key: SecretStr | None) -> RolloutKey | None:
    """None unless these services made it."""
    match = _KEY.fullmatch(secret)
    if match and hmac.compare_digest(match[4], _signature(match[1], service_key)):
        return RolloutKey(match[2], bytes.fromhex(match[3]).decode())
    return None


def _signature(text: str, service_key: SecretStr | None) -> str:
    secret = service_key.get_secret_value() if service_key else ""
    return hmac.digest(secret.encode(), text.encode(), "sha256")[:16].hex()
