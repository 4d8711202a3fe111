"""Classifies a chat server's errors. Only one that is known to be about the question may count against the model."""

import json
import re
from http import HTTPStatus

from afm.core.errors import Refused
from afm.core.records import without_lone_surrogates
from afm.runtime.http.errors import PROVIDER_REFUSED, ProviderError, ProviderRejection

_MAX_MESSAGE_CHARACTERS = 600
_MAX_NESTING = 6
_ABOUT_THE_REQUEST = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
_ABOUT_THE_KEY = re.compile(r"api.?key|bearer|access token", re.IGNORECASE)
_OUT_OF_CREDIT = re.compile(r"insufficient.(quota|balance)|credit balance|api usage limits", re.IGNORECASE)
_ABOUT_THE_ACCOUNT = re.compile(
    r"\b(account|organi[sz]ation|billing|credits?|quota|rate.limit\w*|per (min|minute|day))\b", re.IGNORECASE
)
_TOO_LONG = re.compile(
    r"context.(length|window|size).exceeded|exceed\w*.{0,30}context.(length|window|size|limit)"
    r"|max(imum)? (context|prompt|input|model) (length|size)|longer than the model's context"
    r"|(prompt|input|request|message)s?( is| are)? too long|string too long|reduce the length of the messages"
    r"|(input|prompt) (token|length).{0,40}exceed|range of input length|exceeded model token limit"
    r"|`inputs` (tokens \+ `max_new_tokens` must be|must have less than)",
    re.IGNORECASE,
)
_STORED_REFUSAL = re.compile(r"\(HTTP (\d{3})(?:: (.*))?\)$", re.DOTALL)
_FILTERED = re.compile(
    r"content.(management.)?(policy|filter)|(input|prompt|content|request|message) (was|is|has been) flagged"
    r"|content exists risk|content violates|(inappropriate|prohibited).content|considered high risk",
    re.IGNORECASE,
)


class TooLong(Refused):
    """The messages and the cap on the reply do not fit the model's context together."""


class BadRequest(ProviderRejection):
    """The server does not take something in the request's body."""


class KeyRejection(ProviderRejection):
    """The key is refused, or out of credit."""


class RateLimit(ProviderError):
    """The key is over its rate."""


def content_filter_refusal() -> Refused:
    return Refused("The model's server refused the request (its content filter)")


def failure_of(status: int, body: bytes, key: str, wait: float = 0) -> Exception:
    """Refused if the question is the cause, ProviderRejection if a retry cannot help, and else ProviderError."""
    error = _error_in(body)
    words = _words_in(error)
    status = _status_in(error) if status == HTTPStatus.OK else status
    said = str(without_lone_surrogates(words.replace(key, "…") if key else words))[:_MAX_MESSAGE_CHARACTERS]
    if status == HTTPStatus.OK:
        return ProviderError(said or "the reply is not in the documented form")
    cause = ": ".join(filter(None, [f"HTTP {status}", said]))
    signs = f"{said} {error.get('code')} {error.get('type')}" if isinstance(error, dict) else said
    is_refusal = status in (*_ABOUT_THE_REQUEST, HTTPStatus.FORBIDDEN)

    if status == HTTPStatus.PAYMENT_REQUIRED or _OUT_OF_CREDIT.search(signs):
        return KeyRejection(f"{PROVIDER_REFUSED} ({cause})")
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return RateLimit(cause, wait)
    if status == HTTPStatus.REQUEST_TIMEOUT or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return ProviderError(cause, wait)
    if is_refusal and not _ABOUT_THE_ACCOUNT.search(signs):
        if _FILTERED.search(signs):
            return content_filter_refusal()
        if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE or _TOO_LONG.search(signs):
            return TooLong(f"The model's server refused the request ({cause})")
    if status == HTTPStatus.UNAUTHORIZED or (is_refusal and _ABOUT_THE_KEY.search(said)):
        return KeyRejection(f"{PROVIDER_REFUSED} (HTTP {status}, the key is refused)")  # Servers quote parts of it.
    kind = KeyRejection if status == HTTPStatus.FORBIDDEN else BadRequest if is_refusal else ProviderRejection
    return kind(f"{PROVIDER_REFUSED} ({cause})")


def was_no_fault_of_the_question(detail: str) -> bool:
    """Of an episode that is stored as refused. Older versions stored every bad request so, with the server's words."""
    found = _STORED_REFUSAL.search(detail)
    return bool(found and not isinstance(failure_of(int(found[1]), json.dumps(found[2]).encode(), ""), Refused))


def _error_in(body: bytes) -> object:
    try:
        error = json.loads(body)
    except (ValueError, RecursionError):
        return None
    error = error[0] if isinstance(error, list) and error else error  # Gemini's comes in a list.
    return error["error"] if isinstance(error, dict) and isinstance(error.get("error"), dict) else error


def _status_in(error: object) -> int:
    """A server that has begun its reply can give the status only in the error."""
    code = str(error.get("code")) if isinstance(error, dict) else ""
    return int(code) if re.fullmatch(r"[45][0-9][0-9]", code) else HTTPStatus.OK


def _words_in(error: object, depth: int = 0) -> str:
    """Leaves out the input that a validation error repeats, since a question may say anything."""
    if isinstance(error, str):
        return error
    if isinstance(error, list) and depth < _MAX_NESTING:
        return "; ".join(filter(None, (_words_in(part, depth + 1) for part in error)))
    if isinstance(error, dict) and depth < _MAX_NESTING:
        if isinstance(place := error.get("loc"), list):
            return f"{'.'.join(map(str, place))}: {error.get('msg')}"
        said = _words_in(error.get("message") or error.get("error") or error.get("detail"), depth + 1)
        passed_on = more.get("raw") if isinstance(more := error.get("metadata"), dict) else None  # By OpenRouter.
        return f"{said}: {passed_on}" if isinstance(passed_on, str) else said
    return ""
