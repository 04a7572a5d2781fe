"""This module turns Prime's errors into HTTP statuses and responses."""

from starlette.responses import JSONResponse

from prime.agent.spending_limits import OverBudget
from prime.core.errors import Forbidden, InUse, Missing, PrimeError, UsageError
from prime.core.events import Json
from prime.models.base import ModelError, Overflow


class BudgetExhausted(PrimeError):
    """A budget has run out."""


LOG_IS_DOWN = "Prime's log cannot be read. Try again, or tell its operator."
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
_STATUSES: dict[type, int] = {
    Missing: 404,
    Forbidden: 403,
    InUse: 409,
    UsageError: 400,
    Overflow: 400,
    BudgetExhausted: 429,
    OverBudget: 429,
    ModelError: 502,
}


def status_of(error: Exception) -> int:
    if isinstance(error, ModelError) and error.refusal:
        return error.refusal.status
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 503)


def error_body(status: int, message: str) -> Json:
    """Return an error in Anthropic's shape, which OpenAI's clients read too."""
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def failure(status: int, message: str, **headers: str) -> JSONResponse:
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return JSONResponse(
        error_body(status, message.encode(errors="replace").decode()), status, named
    )
